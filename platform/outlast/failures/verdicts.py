"""Every kind of failure, with its class and what to do about it."""

from dataclasses import dataclass
from enum import StrEnum


class FailureClass(StrEnum):
    INFRASTRUCTURE = "infrastructure"
    APPLICATION = "application"
    AMBIGUOUS = "ambiguous"


@dataclass(frozen=True)
class Verdict:
    failure_class: FailureClass
    kind: str
    evidence: str
    advice: str
    echo: bool = False
    """Only a peer's complaint, such as a closed connection or a watchdog's timeout."""


_ADVICE = {
    FailureClass.INFRASTRUCTURE: {
        "declared_infrastructure": (
            "The script raised InfrastructureError. If it keeps doing so, check what it names."
        ),
        "node_lost": (
            "A machine stopped answering. If it is not replaced, check its power, network and kernel log."
        ),
        "worker_lost": (
            "The process that watched this rank went away. Check the node's memory and Ray's logs."
        ),
        "preempted": (
            "The machine was taken back, or the process was told to stop. Nothing in the job needs changing."
        ),
        "silent_corruption": (
            "This rank computed other results than its replicas. Keep its node out and test it."
        ),
        "straggler": (
            "This rank stayed slower than the rest. Check its node's clocks, cooling and other load."
        ),
        "gpu_ecc": (
            "The GPU's memory failed. Take the node out, reset the GPU, and replace it if this recurs."
        ),
        "gpu_nvlink": (
            "A link between GPUs failed. Take the node out and check `nvidia-smi nvlink --errorcounters`."
        ),
        "gpu_lost": (
            "A GPU stopped answering. Take the node out, look for Xid lines in `dmesg`, and reboot it."
        ),
        "gpu_driver": (
            "The node's GPU driver is not in working order. Check `nvidia-smi` and the fabric manager."
        ),
        "host_hardware": (
            "The machine's memory, processor or disk failed. Take the node out and read `dmesg`."
        ),
        "network_fabric": (
            "A link between nodes failed. Check the adapters, cables and switch ports named in the log."
        ),
        "fabric_timeout": (
            "An RDMA transfer got no answer. If no rank died first, check the links between the nodes."
        ),
        "network": "A service could not be reached. If this lasts, check its address, DNS and the firewall.",
        "service_unavailable": (
            "A server was overloaded or down. If this lasts, cache what the job fetches from it."
        ),
        "storage_transient": (
            "Storage failed for a moment. If this lasts, check its health, mounts and request rate."
        ),
        "port_in_use": (
            "Another process held the port. If the script fixes one, let it use MASTER_PORT or port 0."
        ),
    },
    FailureClass.APPLICATION: {
        "declared_application": "The script raised ApplicationError. Fix what it names and submit again.",
        "exception": "Fix the error at the end of the traceback and submit again.",
        "nonzero_exit": "The command gave up without a traceback. Read the end of its log.",
        "missing_module": (
            "Add the package under `pip:` in the spec, or check that the module is in the workdir."
        ),
        "missing_file": (
            "Check the path. Workers see the workdir, less what .gitignore lists, and shared storage."
        ),
        "permission_denied": "Give the job's user access to this path, or use another.",
        "shape_mismatch": (
            "Check the shapes, types and devices of the tensors at the last line of your code shown."
        ),
        "cuda_oom": (
            "Lower the micro-batch size or sequence length, or use activation checkpointing or sharding."
        ),
        "host_oom": "Use fewer DataLoader workers or hold less data in memory, or raise `resources.memory`.",
        "shared_memory": "Enlarge /dev/shm (docker run --shm-size), or use fewer DataLoader workers.",
        "disk_full": "Free space or raise the quota, or keep fewer checkpoints with `checkpoint.keep`.",
        "resource_limit": "Close what the script leaks, use fewer DataLoader workers, or raise the ulimit.",
        "time_limit": "The scheduler's time limit ran out. Raise it, or resume from a checkpoint.",
        "device_assert": (
            "Usually a label or token id out of range. Run with CUDA_LAUNCH_BLOCKING=1 to see where."
        ),
        "illegal_memory_access": "A kernel went out of bounds. Run with CUDA_LAUNCH_BLOCKING=1 to see which.",
        "incompatible_software": (
            "Install builds of torch and its extensions that match each other and the GPU."
        ),
        "nan_loss": (
            "Lower the learning rate, clip gradients or use bfloat16, and check the data at that step."
        ),
        "rank_dependent_state": "Update tracked state on every rank alike, not under `if run.rank == 0`.",
        "collective_mismatch": (
            "Make every rank call the same collectives in the same order, with the same shapes."
        ),
        "collective_deadlock": (
            "Have every member of a group submit each of its collectives, before it waits for another."
        ),
        "credentials": "Check the token or key that the job is given under `env`, and what it may access.",
        "storage_denied": "Check the credentials that the nodes hold, and the bucket's policy.",
        "checkpoint_mismatch": (
            "The checkpoint is from another model. Restore that model, or do not resume from it."
        ),
        "checkpoint_corrupt": "The file is damaged or cut short. Resume from an earlier checkpoint.",
        "checkpoint_path_not_shared": (
            "Set `checkpoint.path` to a URL, or to a folder that every node mounts."
        ),
        "environment_setup": "The job's packages did not install. Fix the list under `pip:`.",
        "command_not_found": "Fix the command under `run`, or install it on the nodes.",
        "bad_config": "Fix the setting that the message names and submit again.",
    },
    FailureClass.AMBIGUOUS: {
        "killed": "Something sent SIGKILL. Look in the node's `dmesg` for the out-of-memory killer.",
        "crashed": (
            "Native code crashed. If it recurs at one step on other nodes it is a bug: set "
            "PYTHONFAULTHANDLER=1."
        ),
        "signal": "Something outside the job sent this signal. Check the node's system log.",
        "child_died": (
            "A child process ended without a word. Check the node's memory, or try with num_workers=0."
        ),
        "hang": (
            "A rank never arrived. Its stack shows what it waited for; raise `hang_timeout` if it was only "
            "slow."
        ),
        "frozen": (
            "The process stopped running but did not exit. Check its node for swapping or a stuck device."
        ),
        "timeout": "Something did not answer in time. Check what the traceback was waiting for.",
        "replicas_diverged": (
            "The ranks' weights differ. Look for an update that depends on the rank, then at the GPUs."
        ),
        "gpu_error": (
            "Either a kernel's bug or a failing GPU. Look for Xid lines in `dmesg`, and try another node."
        ),
        "gpu_unavailable": (
            "The process found no usable GPU. Check `resources.gpu`, then `nvidia-smi` on the node."
        ),
        "storage_unclear": "Storage refused without a reason. If every attempt fails, check the credentials.",
        "peer_lost": "This rank only saw another one go. Read the log of the rank that stopped first.",
        "collective_timeout": (
            "This rank only waited for another. Find the one that never arrived, and read its log."
        ),
        "collective_error": (
            "The collective library failed without saying why. Run again with NCCL_DEBUG=INFO."
        ),
        "unknown": "The log shows no cause. Give the exit code, or the logs of the other ranks and the node.",
    },
}
KINDS = {
    kind: (failure_class, advice)
    for failure_class, kinds in _ADVICE.items()
    for kind, advice in kinds.items()
}
ECHO_KINDS = frozenset({"peer_lost", "collective_timeout", "collective_error", "fabric_timeout"})
HARDWARE_KINDS = frozenset(
    {"gpu_ecc", "gpu_nvlink", "gpu_lost", "gpu_driver", "host_hardware", "network_fabric"}
)


def verdict_for(kind: str, evidence: str) -> Verdict:
    failure_class, advice = KINDS[kind]
    return Verdict(failure_class, kind, evidence, advice, echo=kind in ECHO_KINDS)
