"""Linear and Embedding layers that hold one rank's part of their weights, as ordinary parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, ClassVar
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import nn

from outlast.parallel.tensor import dropout
from outlast.parallel.tensor.cuts import Cut
from outlast.parallel.tensor.planning import Layer, Stretch
from outlast.parallel.tensor.replica import Replica, sample
from outlast.parallel.tensor.styles import PlanError
from outlast_checkpoint.parts import Part, mark, part_of

_REHEARSAL_SAMPLES = 4096
_START_SAMPLES = 8
_sightings = count()


class _Enter(torch.autograd.Function):
    """Every rank uses this tensor for its own units, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, replica: Replica) -> torch.Tensor:
        ctx.replica = replica
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, ctx.replica), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, replica: Replica) -> torch.Tensor:
        ctx.replica = replica
        # A copy, because selective activation checkpointing may have kept the original.
        return replica.sum_(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Enter.apply(gradient, ctx.replica), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, replica: Replica, cut: Cut) -> torch.Tensor:
        ctx.arguments = replica, cut
        return replica.gather(part, cut)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Take.apply(gradient, *ctx.arguments), None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, replica: Replica, cut: Cut) -> torch.Tensor:
        ctx.arguments = replica, cut
        return cut.take(whole, replica.held(cut.units))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Gather.apply(gradient, *ctx.arguments), None, None


class LiveStretch:
    """What the layers of one stretch share while the model runs."""

    everywhere: ClassVar[WeakSet["LiveStretch"]] = WeakSet()
    """Those of a copy of the model too."""

    def __init__(self, planned: Stretch, replica: Replica) -> None:
        self.name, self.units, self.is_attention = planned.name, planned.units, planned.is_attention
        self.replica, self.held = replica, replica.held(planned.units)
        self.is_whole = self._is_alone = len(planned.layers) == 1
        """Whether activations are gathered after each column, and cut again before the row."""
        self.has_dropout = False
        self.seen: list[torch.Tensor] | None = None
        """During a rehearsal, some of what the row was given."""
        self.seen_at = 0
        self._counts = planned.counts
        self._entered: tuple[torch.Tensor, torch.Tensor] | None = None
        self._set_counts()

    @property
    def computed(self) -> range:
        """Few models can reshape a tensor with no heads, so a rank without any computes one of zeros."""
        return self.held or range(1)

    @contextmanager
    def rehearsing(self, whole: bool) -> Iterator[None]:
        self.is_whole, self.seen = whole or self._is_alone, []
        self._set_counts()
        try:
            yield
        finally:
            self.is_whole, self.seen, self._entered = self._is_alone, None, None
            self._set_counts()

    def _set_counts(self) -> None:
        for owner, name, per_unit in self._counts:
            setattr(owner, name, per_unit * (self.units if self.is_whole else len(self.computed)))

    def enter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queries, keys and values come from one input, whose gradient then takes one sum and not three."""
        has_gradient = tensor.requires_grad and torch.is_grad_enabled()
        if self._entered and self._entered[0] is tensor and self._entered[1].requires_grad == has_gradient:
            return self._entered[1]
        self.replica.check_input(tensor)
        entered = _Enter.apply(tensor, self.replica)
        self._entered = None if self._is_alone else (tensor, entered)
        return entered

    def after_column(self, part: torch.Tensor, cut: Cut, training: bool, compiled: bool) -> torch.Tensor:
        if self.is_whole:
            return _Gather.apply(part, self.replica, cut.along(-1))
        if training and not compiled:
            dropout.watch(self)
        elif training and self.has_dropout:
            raise PlanError(
                f"There is dropout between {self.name}. Under torch.compile every rank would drop the same "
                "places of its own part. Set that dropout to 0, or do not compile this module"
            )
        return part if self.held else F.pad(part, (0, cut.unit_width))

    def before_row(self, tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
        dropout.unwatch()
        expected = cut.width if self.is_whole else len(self.computed) * cut.unit_width
        if tensor.shape[-1] != expected:
            raise PlanError(
                f"Between {self.name} this rank should have {expected} features, but it has "
                f"{tensor.shape[-1]}. Is every layer that feeds the last of these in the plan?"
            )
        if self._is_alone:
            self.replica.check_input(tensor)
        if self.is_whole:
            tensor = _Take.apply(tensor, self.replica, cut.along(-1))
        elif not self.held:
            tensor = tensor[..., :0]
        if self.seen == []:
            self.seen.append(sample(tensor, _REHEARSAL_SAMPLES))
            self.seen_at = next(_sightings)
        return tensor

    def leave(self, partial: torch.Tensor) -> torch.Tensor:
        self._entered = None
        return _Sum.apply(partial, self.replica)


class SplitLayer(nn.Module):
    stretch: LiveStretch
    cuts: dict[str, Cut]
    parts: dict[str, Part]
    is_column: bool
    is_all_here: bool
    given_start: list[float]
    """Its start when it was last cut from whole weights, or restored."""

    def start(self) -> list[float]:
        """The first few of this rank's weights."""
        weight = self.get_parameter("weight").detach()
        return [] if weight.is_meta else weight.reshape(-1)[:_START_SAMPLES].tolist()

    def mark_parameters(self) -> None:
        """A mark does not outlast a parameter's being copied or replaced."""
        LiveStretch.everywhere.add(self.stretch)
        for name, part in self.parts.items():
            mark(getattr(self, name), part)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_parameters()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self.mark_parameters()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, part in self.parts.items():
            mark(destination[prefix + name], part)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """Takes an unsharded model's weights too."""
        for name, cut in self.cuts.items():
            if (given := state.get(prefix + name)) is not None and given.shape == self.parts[name].shape:
                state[prefix + name] = cut.take(given, self.stretch.held)
        super()._load_from_state_dict(state, prefix, *arguments)
        self.mark_parameters()
        self.given_start = self.start()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, here {list(self.get_parameter('weight').shape)}"


class SplitLinear(SplitLayer, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.is_all_here:
            return F.linear(input, self.weight, self.bias)
        return self._together(input, torch.compiler.is_compiling())

    @torch.compiler.disable
    def _together(self, input: torch.Tensor, compiled: bool) -> torch.Tensor:
        stretch, cut = self.stretch, self.cuts["weight"]
        if self.is_column:
            part = F.linear(stretch.enter(input), self.weight, self.bias)
            return stretch.after_column(part, cut, self.training, compiled)
        output = stretch.leave(F.linear(stretch.before_row(input, cut), self.weight))
        return output if self.bias is None else output + self.bias.to(output.dtype)


class SplitEmbedding(SplitLayer, nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.is_all_here:
            return F.embedding(input, self.weight, self.padding_idx)
        return self._together(input, torch.compiler.is_compiling())

    @torch.compiler.disable
    def _together(self, input: torch.Tensor, compiled: bool) -> torch.Tensor:
        stretch, cut = self.stretch, self.cuts["weight"]
        tokens = stretch.enter(input)
        if self.is_column:
            part = F.embedding(tokens, self.weight, self.padding_idx)
            return stretch.after_column(part, cut, self.training, compiled)
        (rows,) = cut.spans(stretch.held)
        is_here = self.padding_idx is not None and self.padding_idx in rows
        padding = (self.padding_idx or 0) - rows.start if is_here else None
        # A token outside the vocabulary is looked up as it is, and fails as it would have.
        is_elsewhere = (tokens >= 0) & (tokens < cut.width) & ((tokens < rows.start) | (tokens >= rows.stop))
        weight = self.weight if rows else F.pad(self.weight, (0, 0, 0, 1))
        found = F.embedding((tokens - rows.start).masked_fill(is_elsewhere, 0), weight, padding)
        return stretch.leave(found.masked_fill(is_elsewhere.unsqueeze(-1), 0))


def split(layer: Layer, cut: Cut, stretch: LiveStretch) -> None:
    """In place, so that ties, hooks and an optimizer that has been made already all stay as they are."""
    module, is_column = layer.module, layer.style.kind == "column"
    module.__class__ = SplitLinear if isinstance(module, nn.Linear) else SplitEmbedding
    module.stretch, module.is_column, module.cuts, module.parts = stretch, is_column, {"weight": cut}, {}
    if is_column and getattr(module, "bias", None) is not None:
        module.cuts["bias"] = cut
    spans = cut.spans(stretch.held) if stretch.replica.degree > 1 else [range(cut.width)]
    for name in module.cuts:
        parameter = getattr(module, name)
        if (part := part_of(parameter)) is None:
            part = Part(tuple(parameter.shape), cut.dim, tuple(spans), stretch.replica.degrees)
            parameter.data, parameter.grad = cut.take(parameter.data, stretch.held), None
        module.parts[name] = part
    module.mark_parameters()
    module.is_all_here, module.given_start = stretch.replica.degree == 1, module.start()
