"""The state that the script has asked to keep, and what the loop needs to find in it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import xxhash
from torch import nn

from outlast.training.errors import LoopUsageError
from outlast_checkpoint import tree
from outlast_checkpoint.parts import part_of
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
        self.has_dtensors = self.tensor_parallel = False
        self.lockstep = False
        """Whether the forward pass has collectives, so that all ranks must run it equally often."""
        self.awaits_update = False
        """Whether a step has ended with gradients that no optimizer has used yet."""

    @property
    def sharded(self) -> bool:
        return self.has_dtensors or self.tensor_parallel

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
        for module in self.modules:
            # After a forward pass, FSDP leaves whole parameters in the place of those that are trained.
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()  # type: ignore[operator]
        self.optimizers = list(self._find(torch.optim.Optimizer))
        loose = [tensor for tensor in self._find(torch.Tensor) if tensor.requires_grad and tensor.is_leaf]
        self.parameters = _once([*(each for root in roots for each in root.parameters()), *loose])
        if any(map(nn.parameter.is_lazy, self.parameters)):
            raise LoopUsageError("This model has lazy layers. Run one batch through it before run.track()")
        self.scaler = next(
            (scaler for scaler in self._find(torch.amp.GradScaler) if scaler.is_enabled()), None
        )
        self.has_dtensors = any(map(is_dtensor, self.parameters))
        self.lockstep = self.has_dtensors or any(
            isinstance(module, nn.SyncBatchNorm) for module in self.modules
        )

    def begin(self) -> None:
        """The script has set everything up, and the loop starts."""
        self.survey()
        if not self.parameters:
            raise LoopUsageError("There is nothing to train. Call run.track(model=..., optimizer=...) first")
        optimized = {id(parameter) for each in self.optimizers for parameter in parameters_of(each)}
        if untracked := optimized - {*map(id, self.parameters)}:
            raise LoopUsageError(
                f"The optimizer updates {len(untracked)} parameter(s) that belong to nothing tracked, so "
                "they would be neither reduced nor saved. Pass their module to run.track() too"
            )
        self._group_count = sum(len(optimizer.param_groups) for optimizer in self.optimizers)
        self._first_trainable = [parameter.requires_grad for parameter in self.parameters]
        for optimizer in self.optimizers:
            optimizer.register_step_post_hook(lambda *_: setattr(self, "awaits_update", False))

    def trainable(self) -> list[torch.Tensor]:
        """As of now: scripts freeze and unfreeze layers as they go."""
        if self._group_count != sum(len(optimizer.param_groups) for optimizer in self.optimizers):
            raise LoopUsageError(
                "A parameter group was added inside the loop, so after a restart the optimizer would not fit "
                "its checkpoint. Add every group before run.steps(), and switch requires_grad instead"
            )
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    @property
    def toggled(self) -> list[int]:
        """The parameters frozen or unfrozen since the script set them up, which no state_dict records."""
        pairs = enumerate(zip(self.parameters, self._first_trainable, strict=True))
        return [index for index, (parameter, at_first) in pairs if parameter.requires_grad != at_first]

    @toggled.setter
    def toggled(self, indices: list[int]) -> None:
        for index in indices:
            self.parameters[index].requires_grad_(not self._first_trainable[index])

    def offer_gradients(self) -> None:
        self.awaits_update = bool(self.optimizers) and self.scaler is None
        for optimizer in self.optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                for parameter in parameters_of(optimizer):
                    parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse(1)

    def refuse_accumulation(self) -> None:
        if self.awaits_update and any(
            each.grad is not None and local_part(each.grad).any() for each in self.parameters
        ):
            raise LoopUsageError(
                "The last step's gradients were neither applied nor cleared, but they do not carry over. "
                "To accumulate, raise batch_size. To skip an update, call optimizer.zero_grad()"
            )

    def parameter_digest(self) -> torch.Tensor:
        return digest(each for each in self.parameters if not is_dtensor(each) and not part_of(each))

    def shard_digest(self) -> torch.Tensor:
        return digest(filter(part_of, self.parameters))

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
