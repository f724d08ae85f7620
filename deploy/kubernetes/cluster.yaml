apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: outlast
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: outlast-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
    volumeMounts:
      - &kubernetes-account {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        annotations:
          # Every running job's supervisor is here.
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: outlast-head
        # Only the controller and the autoscaler use it.
        automountServiceAccountToken: false
        # A Ray driver, as the controller is, finds its node by looking for the raylet's process.
        shareProcessNamespace: true
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        initContainers:
          # A sidecar, because KubeRay lets no ordinary container of an autoscaled cluster restart.
          - name: controller
            image: outlast
            restartPolicy: Always
            command:
              - sh
              - -c
              - >-
                ln -sf /etc/outlast/* "$PLATFORM_HOME" &&
                exec platform up --foreground --ray "$POD_IP:6379" --host 0.0.0.0 --port 8400
                --checkpoints "${CHECKPOINTS:?is missing from the secret outlast-storage}"
            env:
              - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN_PATH, value: /etc/outlast/token}
            envFrom: &storage
              - secretRef: {name: outlast-storage}
            ports:
              - {name: api, containerPort: 8400}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 2Gi}
            securityContext: *unprivileged
            volumeMounts:
              - {name: state, mountPath: /var/lib/outlast}
              - {name: settings, mountPath: /etc/outlast, readOnly: true}
              # A Ray driver talks to its node through the sockets here.
              - &ray-sockets {name: ray-logs, mountPath: /tmp/ray}
              - *kubernetes-account
        containers:
          - name: ray-head
            image: outlast
            envFrom: *storage
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
            securityContext: *unprivileged
            volumeMounts:
              - *ray-sockets
        volumes:
          - {name: ray-logs, emptyDir: {}}   # the name that KubeRay also mounts in the autoscaler
          - {name: state, persistentVolumeClaim: {claimName: outlast-state}}
          - name: settings
            projected:
              defaultMode: 0440
              sources:
                - configMap: {name: outlast}
                - secret: {name: outlast-token, items: [{key: auth_token, path: token}]}
          - name: account
            projected:
              defaultMode: 0440
              sources:
                - serviceAccountToken: {path: token}
                - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
                - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
  workerGroupSpecs:
    # One pod is one whole machine: health is judged, and repairs are made, by the machine.
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {num-cpus: "96", num-gpus: "8"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          terminationGracePeriodSeconds: 150
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: outlast
              env:
                - {name: OUTLAST_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                # A deleted pod drains for this long, so that its workers leave at the end of a step.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
              envFrom: *storage
              resources:
                requests: {cpu: "96", memory: 1024Gi}
                limits: {memory: 1024Gi, nvidia.com/gpu: 8}
              securityContext: *unprivileged
