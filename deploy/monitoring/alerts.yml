# A single failure raises nothing: recovering from it is the platform's ordinary work.
groups:
  - name: outlast-controller
    rules:
      - alert: OutlastControllerDown
        expr: up{job="outlast"} == 0 or absent(up{job="outlast"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The controller cannot be scraped.
          description: Running jobs train on, but none starts or grows. See state/cluster.log in its PLATFORM_HOME.
      - alert: OutlastQueueWaitIsLong
        expr: outlast_queue_longest_wait_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job has been queued for {{ $value | humanizeDuration }}.
          description: "`platform status` says why each job waits."

  - name: outlast-jobs
    rules:
      - alert: OutlastJobFailed
        expr: outlast_job_state{state="FAILED"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has failed."
          description: "`platform status {{ $labels.run }}` gives the cause and what to do."
      - alert: OutlastJobIsNotBack
        expr: max without (state) (outlast_job_state{state=~"RECOVERING|WAITING_TO_RETRY"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has not trained for 15 minutes."
          description: "`platform status {{ $labels.run }}` says what it waits for."
      - alert: OutlastJobMakesNoSteps
        expr: changes(outlast_job_step[5m]) == 0 and ignoring (state) outlast_job_state{state="RUNNING"}
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is running, but has completed no step for half an hour."
          description: Unless it is evaluating, read `platform logs {{ $labels.run }}`.
      - alert: OutlastJobRecoversOften
        expr: increase(outlast_job_recoveries_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has recovered more than five times in an hour."
          description: "`platform events {{ $labels.run }}` shows whether the failures share a node or a kind."
      - alert: OutlastGoodputIsLow
        expr: >-
          sum without (use) (delta(outlast_job_time_spent_seconds{use=~"detecting|recovering|redone|checkpoint_stall"}[1h]))
          > 0.1 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} lost {{ $value | humanizeDuration }} of the last hour to failures and checkpoints."
          description: "`platform status {{ $labels.run }}` shows where the time went."
      - alert: OutlastCheckpointIsOld
        expr: outlast_job_checkpoint_age_seconds > 2 * 3600 and ignoring (state) outlast_job_state{state="RUNNING"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has stored no checkpoint for {{ $value | humanizeDuration }}."
          description: Look for checkpoint_failed in `platform events {{ $labels.run }}`, and at `checkpoint.every`.
      - alert: OutlastRankIsSlow
        expr: outlast_job_slowest_rank_ratio > 1.5 and ignoring (state) outlast_job_state{state="RUNNING"}
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A rank of {{ $labels.run }} computes {{ $value | printf "%.1f" }} times as long as the median.
          description: "`platform dashboard {{ $labels.run }}` shows which, and its node."

  - name: outlast-fleet
    rules:
      - alert: OutlastNodeQuarantined
        expr: outlast_node_out_of_service{state="QUARANTINED"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} ({{ $labels.node }}) is quarantined."
          description: "`platform nodes` gives the fault, and the repair that it needs."
      - alert: OutlastFleetIsDegraded
        # Lost nodes are left out: they include every node that an autoscaler has removed.
        expr: >-
          sum without (state) (outlast_nodes{state=~"DRAINING|CORDONED|QUARANTINED"})
          / sum without (state) (outlast_nodes{state!="LOST"}) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the nodes are out of service."
          description: "`platform nodes` says why."
