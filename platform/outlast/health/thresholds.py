"""Whether a node's figures are good enough, by its peers, its own history and what its GPU should reach."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

from outlast.health.records import SLOW, Check, Figure, Preflight, Remedy, Signal, Status

COUNTS = {
    # Figures without noise, with the kind of fault that a lower one shows.
    "gpu_count": "gpu_lost",
    "pcie_lanes": SLOW,
    "nvlinks": "gpu_nvlink",
    "rdma_ports": "network_fabric",
    "rdma_gigabits": "network_fabric",
}
_TFLOPS_FLOORS = {
    # About a third of the data sheet's dense half-precision rate for the slowest variant.
    "B200": 700,
    "GB200": 700,
    "H200": 280,
    "GH200": 280,
    "H100": 250,
    "A100": 100,
    "L40S": 100,
    "V100": 35,
    "A10G": 23,
    "L4": 25,
    "T4": 12,
}
_LEAST_HISTORY = 3


def passing_share(name: str, *, gpus: bool) -> float:
    """Of a reference rate. The cores of one laptop can differ threefold, and gloo's rates far more."""
    if gpus:
        return 0.75 if name == "matmul_tflops" else 0.5
    return 0.2 if name == "matmul_tflops" else 0.1


@dataclass(frozen=True)
class References:
    peers: Sequence[Mapping[str, Figure]] = ()
    """The newest figures of the other nodes with the same hardware."""
    history: Mapping[str, Sequence[float]] = field(default_factory=dict)
    pinned: Mapping[str, float] = field(default_factory=dict)


def known_floor(hardware: str) -> float:
    if re.search(r"-\d+[ABCQ]$", hardware):
        return 0  # A vGPU, such as `GRID A100-4C`, gets a share of the card's time.
    return next((_TFLOPS_FLOORS[word] for word in re.split(r"[ -]", hardware) if word in _TFLOPS_FLOORS), 0)


def _marks(name: str, figure: Figure, result: Preflight, known: References) -> Iterator[tuple[float, str]]:
    """Each lowest passing value, with where it comes from."""
    if name in known.pinned:
        yield known.pinned[name], f"the pinned floor is {known.pinned[name]:g}"
        return
    peers = [figures[name].value for figures in known.peers if name in figures]
    history = known.history.get(name, [])
    if name in COUNTS:
        if history:
            yield history[-1], f"it had {history[-1]:g}"
        # Two machines with the same CPU need not have been given the same cards.
        if len(peers) >= 2 and (result.gpus or figure.value):
            yield median_low(peers), f"its peers have {median_low(peers):g}"
        return
    share = passing_share(name, gpus=result.gpus > 0)
    if peers:
        yield share * median_low(peers), f"its peers reach {median_low(peers):.3g}"
    # A CPU that has slowed along with all its peers is on a host that is saving power.
    if len(history) >= _LEAST_HISTORY and (result.gpus or not peers):
        yield share * median_low(history), f"it used to reach {median_low(history):.3g}"
    if name == "matmul_tflops" and result.gpus and (floor := known_floor(result.hardware)):
        yield floor, f"the floor for this GPU is {floor:g}"


def judge(result: Preflight, known: References) -> Preflight:
    """`result`, with each check failed whose figure falls short."""

    def judged(check: Check) -> Check:
        for name, figure in check.figures.items() if check.status is not Status.FAIL else ():
            # Collectives among fewer GPUs than usual have other rates.
            if name.startswith("all_") and not result.has_all_gpus:
                continue
            for mark, source in _marks(name, figure, result, known):
                if figure.is_surely_below(mark):
                    message = f"{name} is {figure.value:.4g}, and {source}."
                    if name in COUNTS:
                        certain = COUNTS[name] != SLOW and bool(
                            name in known.pinned or known.history.get(name)
                        )
                        fault = Signal(name, COUNTS[name], Remedy.DRAIN, message, certain=certain)
                    else:
                        fault = Signal(name, SLOW, Remedy.DRAIN, message, certain=False)
                    return replace(check, status=Status.FAIL, message=message, fault=fault)
        return check

    return replace(result, checks=[judged(check) for check in result.checks])
