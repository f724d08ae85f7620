"""Fleet health: check a node, watch it, isolate it, repair it, and check it again.

    reading the machine   machine, kernel_log, gpus, network, audit, numa
    in child processes    probe (inspection, loads, collectives), sampler
    in the node's agent   prober, watch
    deciding, all pure    thresholds, isolation, remediation, drift

`outlast.controller.warden` acts on the decisions. Importing this package loads neither torch nor Ray.
"""

from outlast.health.numa import bind_to_gpus

__all__ = ["bind_to_gpus"]
