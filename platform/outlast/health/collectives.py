"""Real collectives with checked values, and a short training run, in the default process group."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from outlast.health.loads import Stopwatch, seconds_waited, wrong
from outlast.health.records import Check, Figure, Status

_PERIOD = 61
_TRAINING_STEPS = 6


def _piece(device: torch.device) -> torch.Tensor:
    """One rank's part of a buffer. Its small whole numbers add up exactly."""
    buffer_bytes = 256 * 2**20 if device.type == "cuda" else 2**19
    return (
        torch.arange(max(_PERIOD, buffer_bytes // 4 // dist.get_world_size()), device=device) % _PERIOD
    ).float()


def _measure(
    name: str,
    call: Callable[[torch.Tensor], object],
    start: torch.Tensor,
    expected: torch.Tensor,
    passes: int,
) -> Check:
    """`call` turns a copy of `start` into `expected`. Its bytes go round the ring `passes` times."""
    device, ranks = start.device, dist.get_world_size()
    warm_ups, repeats = (3, 10) if device.type == "cuda" else (1, 3)
    watch, mistakes = Stopwatch(device), 0
    # Every rank makes every call, whatever it has seen, or the others would wait for it.
    for number in range(warm_ups + repeats):
        if number == warm_ups - 1:
            # A rank that waits for a CPU between two calls stops its own watch, but not the others'.
            waited_before = seconds_waited()
        buffer = start.clone()
        with watch if number >= warm_ups else Stopwatch(device):
            call(buffer)
        mistakes += not torch.equal(buffer, expected)
    if mistakes:
        return wrong(name, device, f"{name} among {ranks} ranks gave wrong values {mistakes} times.")
    gigabytes = repeats * start.nbytes * passes * (ranks - 1) / ranks / 1e9
    waited = max(0.0, seconds_waited() - waited_before)
    rate = Figure(gigabytes / watch.seconds, min(1.0, waited / watch.seconds))
    message = f"Right among {ranks} ranks, at a bus bandwidth of {rate.value:.3g} GB/s."
    return Check(name, Status.PASS, message, {f"{name}_gbps": rate})


def all_reduce(device: torch.device) -> Check:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = _piece(device).repeat(ranks)
    return _measure("all_reduce", dist.all_reduce, whole + rank, whole * ranks + sum(range(ranks)), passes=2)


def all_gather(device: torch.device) -> Check:
    piece, ranks = _piece(device), dist.get_world_size()
    mine, expected = piece + dist.get_rank(), torch.cat([piece + rank for rank in range(ranks)])

    def gather(into: torch.Tensor) -> None:
        dist.all_gather(list(into.chunk(ranks)), mine)

    return _measure("all_gather", gather, torch.zeros_like(expected), expected, passes=1)


def all_to_all(device: torch.device) -> Check:
    piece, rank, ranks = _piece(device), dist.get_rank(), dist.get_world_size()
    sent = torch.cat([piece + 2 * rank + 3 * to for to in range(ranks)])
    expected = torch.cat([piece + 2 * sender + 3 * rank for sender in range(ranks)])

    def exchange(into: torch.Tensor) -> None:
        dist.all_to_all_single(into, sent)

    return _measure("all_to_all", exchange, torch.zeros_like(sent), expected, passes=1)


def training(device: torch.device) -> Check:
    ranks, width = (
        (dist.get_world_size() if dist.is_initialized() else 1),
        2048 if device.type == "cuda" else 32,
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, 1)).to(
        device
    )
    parameters, inputs = list(model.parameters()), torch.randn(width, width).to(device)
    losses = []
    for _ in range(_TRAINING_STEPS):
        loss = (model(inputs) - inputs[:, :1] - 1).square().mean()
        gradient = torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters))
        if ranks > 1:
            dist.all_reduce(gradient)
        weights = torch.nn.utils.parameters_to_vector(parameters).detach() - gradient / ranks / width
        torch.nn.utils.vector_to_parameters(weights, parameters)
        losses.append(loss.item())
    extremes = torch.cat([weights, -weights])
    if ranks > 1:
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not losses[-1] < losses[0]:
        return wrong(
            "training", device, f"The loss went from {losses[0]:.3g} to {losses[-1]:.3g} on {device}."
        )
    if not torch.allclose(extremes, torch.cat([weights, -weights]), atol=1e-5):
        return wrong("training", device, "The replicas' weights differ after training.")
    return Check("training", Status.PASS, f"The loss fell over {_TRAINING_STEPS} steps.")
