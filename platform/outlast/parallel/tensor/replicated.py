"""Modules that are whole but are given only a rank's own heads, so that their gradients are partial."""

from functools import partial
from typing import Any

import torch
from torch import nn

from outlast.parallel.tensor.replica import Replica, sample
from outlast.parallel.tensor.styles import PlanError

_SAMPLES = 256
_SAME = 1e-3


class _Summing:
    """A forward pre-hook, because a parameter's own hooks do not outlast its being copied or replaced."""

    def __init__(self, name: str, replica: Replica) -> None:
        self._name, self._replica = name, replica
        self._known_partial: set[str] = set()

    @torch.compiler.disable
    def __call__(self, module: nn.Module, inputs: Any) -> None:
        for name, parameter in module.named_parameters():
            hooks = (parameter._backward_hooks or {}).values()
            if parameter.requires_grad and not any(isinstance(each, _SumHook) for each in hooks):
                parameter.register_hook(_SumHook(self._sum, f"{self._name}.{name}"))

    def _sum(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        if name not in self._known_partial:
            self._refuse_if_whole(name, gradient)
        return self._replica.sum_(gradient.clone(memory_format=torch.contiguous_format))

    def _refuse_if_whole(self, name: str, gradient: torch.Tensor) -> None:
        rows = self._replica.compare(sample(gradient, _SAMPLES), "a comparison of gradients")
        if not (rows.any() and rows.isfinite().all()):
            return
        if (rows - rows[0]).norm() <= _SAME * rows.norm():
            raise PlanError(
                f"Every rank computes the whole gradient of {name}, and ReplicatedParallel() would add those "
                "up. It is for a module between a column layer and its row. Leave this one out of the plan"
            )
        self._known_partial.add(name)


class _SumHook(partial[torch.Tensor]):
    """A type of its own, so that a parameter which two modules share is summed once."""


def sum_gradients(name: str, module: nn.Module, replica: Replica) -> None:
    if replica.degree > 1:
        module.register_forward_pre_hook(summing := _Summing(name, replica))
        summing(module, None)  # The model may use its parameters without calling it.
