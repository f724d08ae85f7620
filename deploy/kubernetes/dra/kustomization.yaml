# The GPU group takes its devices from NVIDIA's DRA driver and DRANET. Kubernetes 1.34 or later.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claims.yaml
patches:
  - target: {kind: RayCluster, name: outlast}
    patch: |-
      - {op: test, path: /spec/workerGroupSpecs/0/groupName, value: gpu}
      - op: remove
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/nvidia.com~1gpu
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/claims
        value: [{name: devices}]
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/resourceClaims
        value: [{name: devices, resourceClaimTemplateName: outlast-gpus-with-nics}]
