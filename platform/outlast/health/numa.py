"""Keeping a worker on the cores that are next to its GPUs."""

import os
from collections.abc import Sequence
from contextlib import suppress

from outlast.health.machine import Machine, number_list

BINDING_VARIABLE = "OUTLAST_NUMA_BINDING"


def local_cpus(machine: Machine, addresses: Sequence[str]) -> set[int]:
    """Empty unless the NUMA node of each of these PCI devices is known."""
    nodes = [machine.number(f"/sys/bus/pci/devices/{address}/numa_node") for address in addresses]
    if any(node is None or node < 0 for node in nodes):
        return set()
    lists = (machine.text(f"/sys/devices/system/node/node{node}/cpulist") for node in nodes)
    return set().union(*map(number_list, lists))


def bind_to_gpus(
    gpus: Sequence[str], *, pid: int = 0, at_least: int = 1, machine: Machine | None = None
) -> set[int]:
    """Confine a process, and whatever it starts from now on, to the NUMA nodes of these GPUs.

    `pid` 0 is the caller. Memory follows, because Linux takes a page from the node that first touches it.
    Returns the CPUs. With fewer than `at_least` both allowed and near, it changes nothing and returns none.
    """
    if not gpus or os.environ.get(BINDING_VARIABLE) == "0":
        return set()
    from outlast.health import gpus as devices

    try:
        with devices.session():
            addresses = [devices.address_of(gpu) for gpu in gpus]
    except (devices.NvmlBroken, devices.nvml.NVMLError):
        return set()  # The watcher reports that. A job runs unbound, which is only slower.
    cpus = local_cpus(machine or Machine(), addresses) & os.sched_getaffinity(pid)
    if len(cpus) < max(1, at_least):
        return set()
    for thread in os.listdir(f"/proc/{pid or os.getpid()}/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    return cpus
