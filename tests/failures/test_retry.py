from outlast.failures import FailureHistory, Retry, Stop, decide, verdict_for

PROGRESS = "progress"


def decisions(events, *, max_retries=20, backoff_s=5.0, reports_steps=True, jitter=0.0):
    """The delay after each failure, or the reason for stopping."""
    history, outcomes = FailureHistory(), []
    settings = {"max_retries": max_retries, "backoff_s": backoff_s, "reports_steps": reports_steps}
    for event in events:
        if event == PROGRESS:
            history = history.after_progress()
            continue
        history, decision = decide(history, verdict_for(event, "seen"), jitter=jitter, **settings)
        assert isinstance(decision, Retry | Stop)
        outcomes.append(decision.delay_s if isinstance(decision, Retry) else decision.reason)
    return outcomes


def test_a_bug_is_never_retried():
    assert "would fail the same way" in decisions(["exception"])[0]


def test_two_recoveries_are_immediate_and_then_the_wait_doubles_up_to_a_cap():
    assert decisions(["node_lost"] * 9) == [0, 0, 5, 10, 20, 40, 80, 120, 120]
    assert decisions(["node_lost"] * 3, jitter=1.0) == [0, 0, 6.25]
    assert decisions(["node_lost"] * 4, backoff_s=600) == [0, 0, 600, 600]
    assert decisions(["node_lost"] * 2000, max_retries=2000)[-1] == 120


def test_retry_max_counts_retries_in_a_row():
    *retries, reason = decisions(["node_lost"] * 3, max_retries=2)
    assert retries == [0, 0] and "retry.max is 2" in reason
    assert "retry.max is 0" in decisions(["preempted"], max_retries=0)[0]


def test_a_job_that_makes_progress_outlasts_any_number_of_failures():
    assert decisions(["node_lost", PROGRESS, "killed", PROGRESS] * 50, max_retries=1) == [0] * 100


def test_the_third_ambiguous_failure_without_progress_stops_the_job():
    *retries, reason = decisions(["killed", "node_lost", "hang", "crashed"])
    assert retries == [0, 0, 5] and "3 times in a row" in reason
    assert decisions(["killed", "killed", PROGRESS, "killed", "killed"]) == [0] * 4


def test_a_script_without_steps_counts_ambiguous_failures_for_life():
    *retries, reason = decisions(["killed", PROGRESS] * 3, max_retries=2, reports_steps=False)
    assert retries == [0, 0] and "reports no steps" in reason
    assert decisions(["preempted", PROGRESS] * 9, max_retries=2, reports_steps=False) == [0] * 9
    assert "ten minutes" in decisions(["killed"] * 3, reports_steps=False)[2]
