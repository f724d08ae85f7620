"""The state that the script has asked to keep, and what the loop needs to find in it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import xxhash
from torch import nn

from outlast.training.errors import LoopUsageError
from outlast_checkpoint import tree
from outlast_checkpoint.tree.objects import is_dtensor, local_part, parameters_of

Kind = TypeVar("Kind")


class Tracked:
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self.modules: list[nn.Module] = []
        """Every module and submodule, once."""
        self.optimizers: list[torch.optim.Optimizer] = []
        self.parameters: list[torch.Tensor] = []
        self.scaler: torch.amp.GradScaler | None = None
        self.sharded = False
        self.lockstep = False
        """Whether the forward pass has collectives, so that all ranks must run it equally often."""
        self._optimized = self._untracked = 0

    def add(self, state: Mapping[str, Any]) -> None:
        if repeated := state.keys() & self.state.keys():
            raise LoopUsageError(f"run.track() was already given {', '.join(sorted(repeated))}")
        for name, value in state.items():
            if value is None or isinstance(value, int | float | str | tuple):
                raise TypeError(
                    f"Cannot restore {name}={value!r} in place. Track a dict that holds it: "
                    f'progress = {{"{name}": {value!r}}}; run.track(progress=progress)'
                )
        self.state.update(state)
        self.survey()

    def survey(self) -> None:
        roots = list(self._find(nn.Module))
        self.modules = _once(module for root in roots for module in root.modules())
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in self.modules):
            raise LoopUsageError(
                "This model is wrapped in DistributedDataParallel, but the loop reduces gradients itself. "
                "Remove the wrapper and track the plain model"
            )
        self.optimizers = list(self._find(torch.optim.Optimizer))
        optimized = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        self._optimized = len(optimized)
        loose = [tensor for tensor in self._find(torch.Tensor) if tensor.requires_grad and tensor.is_leaf]
        self.parameters = _once([*(each for root in roots for each in root.parameters()), *loose])
        self._untracked = len({*map(id, optimized)} - {*map(id, self.parameters)})
        self.scaler = next(
            (scaler for scaler in self._find(torch.amp.GradScaler) if scaler.is_enabled()), None
        )
        self.sharded = any(map(is_dtensor, self.parameters))
        self.lockstep = self.sharded or any(isinstance(module, nn.SyncBatchNorm) for module in self.modules)

    def trainable(self) -> list[torch.Tensor]:
        """As of now: scripts freeze and unfreeze layers, and add parameter groups, as they go."""
        if self._optimized != sum(
            len(group["params"]) for each in self.optimizers for group in each.param_groups
        ):
            self.survey()
        if self._untracked:
            raise LoopUsageError(
                f"The optimizer updates {self._untracked} parameter(s) that belong to nothing tracked, so "
                "they would be neither reduced nor saved. Pass their module to run.track() too"
            )
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def parameter_digest(self) -> torch.Tensor:
        return digest(parameter for parameter in self.parameters if not is_dtensor(parameter))

    def replica_digest(self) -> int:
        """Of all that must be equal on every rank: parameters and optimizer state."""
        moments = (
            value
            for optimizer in self.optimizers
            for state in optimizer.state.values()
            for value in state.values()
            if isinstance(value, torch.Tensor) and not is_dtensor(value) and value.layout == torch.strided
        )
        return (int(self.parameter_digest()) + int(digest(moments))) % 2**32

    def fingerprint(self) -> int:
        """Of everything tracked, to tell whether it needs to be sent."""
        skeleton, tensors = tree.flatten(self.state)
        local = map(local_part, tensors.values())
        return xxhash.xxh3_64_intdigest(
            json.dumps([skeleton, [int(digest([each])) for each in local]]).encode()
        )

    def _find(self, kind: type[Kind]) -> Iterator[Kind]:
        unvisited = list(reversed(self.state.values()))
        while unvisited:
            value = unvisited.pop()
            if isinstance(value, kind):
                yield value
            elif isinstance(value, Mapping):
                unvisited += reversed(list(value.values()))
            elif isinstance(value, list | tuple):
                unvisited += reversed(value)


def digest(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The wrapping sum of the tensors' 32-bit words: one pass on their device, and any flipped bit shows."""
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            sums.setdefault(tensor.device, []).append(_words(tensor.detach()).sum(dtype=torch.int32))
    totals = (torch.stack(each).sum(dtype=torch.int32).cpu() for each in sums.values())
    return sum(totals, torch.zeros((), dtype=torch.int32, device="cpu"))


def _words(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 4:
        return tensor.view(torch.int32)
    flat = tensor.contiguous().view(-1)
    if flat.nbytes % 4 or flat.storage_offset() * flat.element_size() % 4:
        flat = flat.view(torch.uint8)
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % 4)])
    return flat.view(torch.int32)


def _once(things: Iterable[Kind]) -> list[Kind]:
    return list({id(thing): thing for thing in things}.values())
