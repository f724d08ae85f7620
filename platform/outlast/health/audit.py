"""Settings of the host that make training slow without making it fail, as this process sees them."""

import os
import platform
import resource
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from xml.etree import ElementTree

from outlast.health import kernel_log, network
from outlast.health.machine import Machine, number_list
from outlast.health.numa import BINDING_VARIABLE, local_cpus
from outlast.health.records import Check, Status

_LEAST_SHARED_MEMORY = 2**30
_SHALLOW_STATES = ("POLL", "C0", "C1", "C1E", "C1_ACPI")
_HYPERVISORS = ("QEMU", "KVM", "Google", "Microsoft", "VMware", "Xen", "Amazon EC2", "OpenStack")


@dataclass(frozen=True)
class Host:
    machine: Machine
    env: Mapping[str, str]
    gpu_addresses: Sequence[str]
    architecture: str = platform.machine()
    locked_memory: int = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]

    @cached_property
    def ports(self) -> list[network.Port]:
        return [port for port in network.read_ports(self.machine).values() if port.up]

    @cached_property
    def nccl(self) -> dict[str, str]:
        """NCCL's settings: the environment outranks the user's file, and that the system's."""
        settings: dict[str, str] = {}
        for file in (
            "/etc/nccl.conf",
            self.env.get("NCCL_CONF_FILE") or f"{self.env.get('HOME')}/.nccl.conf",
        ):
            pairs = (line.partition("=") for line in self.machine.text(file).splitlines())
            settings |= {name.strip(): value.strip() for name, _, value in pairs}
        return {name: value for name, value in {**settings, **self.env}.items() if name.startswith("NCCL_")}


def audit(host: Host) -> list[Check]:
    rules = (_smmu, _cpu_power, _numa, _queue_pairs, _topology_file, _locked_memory, _shared_memory)
    return [rule(host) for rule in rules]


def _smmu(host: Host) -> Check:
    name, machine = "smmu_cmdqv", host.machine
    maker = f"{machine.text('/sys/class/dmi/id/sys_vendor')} {machine.text('/sys/class/dmi/id/product_name')}"
    is_guest = any(word in maker for word in _HYPERVISORS) and "metal" not in maker
    if host.architecture != "aarch64" or not is_guest or not machine.glob("/sys/class/iommu/smmu3.*"):
        return Check(name, Status.SKIPPED, "This is not an Arm virtual machine with an SMMU.")
    fell_back = any(
        "Falling back to standard SMMU CMDQ" in line for line in kernel_log.messages_since_boot(machine) or []
    )
    disabled = fell_back or "disable_cmdqv" in machine.text("/proc/cmdline")
    if machine.glob("/sys/bus/acpi/devices/NVDA200C:*") and not disabled:
        return Check(name, Status.PASS, "The SMMU has its virtual command queues.")
    return Check(
        name,
        Status.WARN,
        "This virtual machine's SMMU runs without CMDQV, so every IOMMU command traps to the hypervisor.",
        cost="NVIDIA measured steps 12-14% longer on Grace for mixtures of experts, 3% for dense models.",
        fix="Use a kernel with CONFIG_TEGRA241_CMDQV, and turn on the hypervisor's `cmdqv` option.",
    )


def _cpu_power(host: Host) -> Check:
    name, machine, cpus = "cpu_power", host.machine, "/sys/devices/system/cpu"
    states = machine.glob(f"{cpus}/cpu0/cpuidle/state*")
    enabled = [machine.text(state / "name") for state in states if machine.text(state / "disable") != "1"]
    governor = machine.text(f"{cpus}/cpu0/cpufreq/scaling_governor")
    if not governor and (not states or any("haltpoll" in state for state in enabled)):
        return Check(name, Status.SKIPPED, "The CPU's power states are hidden, as in most virtual machines.")
    # With these drivers `powersave` still lets a busy core speed up.
    self_scaling = machine.text(f"{cpus}/cpu0/cpufreq/scaling_driver") in ("intel_pstate", "amd-pstate-epp")
    limits = {"idle=poll", *(f"{by}.max_cstate={n}" for by in ("processor", "intel_idle") for n in (0, 1))}
    problems = {
        "idle cores cannot sleep deeper than C1, which leaves busy ones no power to speed up": (
            (states and all(state in _SHALLOW_STATES for state in enabled))
            or limits.intersection(machine.text("/proc/cmdline").split())
        ),
        "turbo is off": machine.text(f"{cpus}/intel_pstate/no_turbo") == "1"
        or machine.text(f"{cpus}/cpufreq/boost") == "0",
        "the governor holds the lowest frequency": governor == "powersave" and not self_scaling,
    }
    if not (found := [problem for problem, is_so in problems.items() if is_so]):
        return Check(name, Status.PASS, "Busy cores can reach their highest frequency.")
    return Check(
        name,
        Status.WARN,
        f"The CPU is held back: {'; '.join(found)}.",
        cost="Kernels are launched and data is loaded more slowly. NVIDIA measured 4% on H100 nodes.",
        fix="Allow C6 and turbo in the BIOS and the kernel's options, and use the `performance` governor.",
    )


def _numa(host: Host) -> Check:
    name, machine = "numa_binding", host.machine
    if not host.gpu_addresses or len(machine.glob("/sys/devices/system/node/node[0-9]*")) < 2:
        return Check(name, Status.SKIPPED, "It matters only with GPUs and several NUMA nodes.")
    cpus = number_list(machine.field("/proc/self/status", "Cpus_allowed_list"))
    memory = number_list(machine.field("/proc/self/status", "Mems_allowed_list"))
    cost = "Remote memory and shared cores cost about 5% in NVIDIA's measurement on H100 nodes."
    if host.env.get(BINDING_VARIABLE) == "0":
        message = "Binding workers to their GPU's NUMA node is turned off."
        return Check(name, Status.WARN, message, cost=cost, fix=f"Unset {BINDING_VARIABLE}.")
    for address in host.gpu_addresses:
        if not (near := local_cpus(machine, [address])):
            message = f"The NUMA node of the GPU at {address} is unknown, so its worker is not bound."
            fix = "Have the hypervisor or the BIOS pass on the PCI topology."
            return Check(name, Status.WARN, message, cost=cost, fix=fix)
        if not near & cpus or machine.number(f"/sys/bus/pci/devices/{address}/numa_node") not in memory:
            message = f"This process may not use the cores or the memory next to the GPU at {address}."
            fix = "Widen the container's cpuset, or set the kubelet's topology manager to `single-numa-node`."
            return Check(name, Status.WARN, message, cost=cost, fix=fix)
    return Check(name, Status.PASS, "Each worker can be bound to its GPU's NUMA node.")


def _queue_pairs(host: Host) -> Check:
    name, variable = "nccl_queue_pairs", "NCCL_IB_QPS_PER_CONNECTION"
    if not (fastest := max((port.gigabits for port in host.ports if not port.is_efa), default=0)):
        return Check(name, Status.SKIPPED, "There is no InfiniBand or RoCE port.")
    if variable in host.nccl or fastest < 800:
        return Check(
            name, Status.PASS, f"{variable} is {host.nccl.get(variable, 1)} on {fastest:g} Gb/s ports."
        )
    return Check(
        name,
        Status.WARN,
        f"NCCL uses one queue pair for each connection, which may not fill a {fastest:g} Gb/s port.",
        cost="NVIDIA measured steps 31% longer on 512 GB300 GPUs. On other fabrics more pairs only cost CPU.",
        fix=f"Time your job with {variable} at 1, 2 and 4, and set the best.",
    )


def _topology_file(host: Host) -> Check:
    name = "nccl_topo_file"
    if not (path := host.nccl.get("NCCL_TOPO_FILE")):
        return Check(name, Status.SKIPPED, "NCCL_TOPO_FILE is not set.")
    try:
        file = host.machine.path(os.path.abspath(path))
        if file.exists() and not file.is_file():
            raise OSError(0, "it is not a file")
        ElementTree.parse(file)
    except (OSError, ElementTree.ParseError) as error:
        problem = (
            f"cannot be read: {error.strerror}" if isinstance(error, OSError) else f"is not XML: {error}"
        )
        return Check(
            name,
            Status.FAIL,
            f"NCCL_TOPO_FILE is {path}, which {problem}. NCCL would go on without it, and not say so.",
            cost="NVIDIA measured collectives 2-4 times slower, and steps 13-53% longer, on B200 guests.",
            fix=f"Mount the topology file at {path} in the workers' container, or correct the variable.",
        )
    return Check(name, Status.PASS, f"NCCL_TOPO_FILE is {path}, which can be read.")


def _locked_memory(host: Host) -> Check:
    name = "locked_memory"
    if host.locked_memory == resource.RLIM_INFINITY:
        return Check(name, Status.PASS, "Locked memory is unlimited.")
    limit = f"Locked memory is limited to {host.locked_memory / 2**20:g} MiB"
    if not host.ports:
        return Check(name, Status.SKIPPED, f"{limit}, which matters only with RDMA.")
    return Check(
        name,
        Status.WARN,
        f"{limit}.",
        cost="RDMA cannot register its buffers, so NCCL fails or falls back to TCP.",
        fix="Start Ray after `ulimit -l unlimited`; in Docker, use `--ulimit memlock=-1`.",
    )


def _shared_memory(host: Host) -> Check:
    name, folder = "shared_memory", host.machine.path("/dev/shm")
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    message = f"/dev/shm has {free / 2**30:.2f} GiB free."
    if free >= _LEAST_SHARED_MEMORY:
        return Check(name, Status.PASS, message)
    return Check(
        name,
        Status.WARN,
        message,
        cost="NCCL and DataLoader workers crash when it runs out.",
        fix="Use `docker run --shm-size=16g`; on Kubernetes, mount an emptyDir with `medium: Memory` there.",
    )
