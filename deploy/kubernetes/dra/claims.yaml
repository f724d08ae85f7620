apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: outlast-rdma
spec:
  selectors:
    - cel: {expression: 'device.driver == "dra.net" && device.attributes["dra.net"].?rdma.orValue(false)'}
---
# Eight pairs, each under one PCIe root. One constraint over all sixteen would ask for a single root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: outlast-gpus-with-nics
spec:
  spec:
    devices:
      requests:
        - {name: gpu-0, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-0, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-1, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-1, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-2, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-2, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-3, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-3, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-4, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-4, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-5, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-5, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-6, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-6, exactly: {deviceClassName: outlast-rdma}}
        - {name: gpu-7, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic-7, exactly: {deviceClassName: outlast-rdma}}
      constraints:
        - {requests: [gpu-0, nic-0], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-1, nic-1], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-2, nic-2], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-3, nic-3], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-4, nic-4], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-5, nic-5], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-6, nic-6], matchAttribute: resource.kubernetes.io/pcieRoot}
        - {requests: [gpu-7, nic-7], matchAttribute: resource.kubernetes.io/pcieRoot}
