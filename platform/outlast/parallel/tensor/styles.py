"""How a plan says that a layer is split: with torch's styles, Hugging Face's names, or these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

HOW_TO_FIT = (
    "From a column layer to its row layer, a model must treat each head or feature by itself, and take their "
    "number from the tensor, as in view(batch, length, -1, head_dim). Say what a fused layer holds with "
    "outlast.parallel.ColwiseParallel(head_dim=..., fused=...). Or keep the activations whole, with "
    "output_layouts=Replicate() on the columns and input_layouts=Replicate() on the row"
)


class PlanError(ValueError):
    """The plan does not fit the model, or the split model would compute something else."""


@dataclass(frozen=True, kw_only=True)
class ColwiseParallel:
    """torch's style, with room for what the model's attributes do not tell.

    head_dim  features are split in runs of whole heads of this size
    fused     the widths of the projections that lie side by side in this layer, or how many equal ones
    """

    head_dim: int | None = None
    fused: int | Sequence[int] | None = None
    input_layouts: Any = None
    output_layouts: Any = None
    use_local_output: bool = True


@dataclass(frozen=True, kw_only=True)
class RowwiseParallel:
    """The same as torch's style, without the second that it takes to import."""

    input_layouts: Any = None
    output_layouts: Any = None
    use_local_output: bool = True


@dataclass(frozen=True)
class ReplicatedParallel:
    """A module that stays whole but sees only each rank's own heads, as a norm of queries or keys does."""


class Style(NamedTuple):
    kind: Literal["column", "row", "replicated"]
    alone: bool = False
    """Whether its input and output are both whole, so that it needs no partner."""
    head_dim: int | None = None
    fused: int | Sequence[int] | None = None


_NAMED = {
    "colwise": Style("column"),
    "packed_colwise": Style("column", fused=2),
    "colwise_gather_output": Style("column", alone=True),
    "colwise_rep": Style("column", alone=True),
    "rowwise": Style("row"),
    "rowwise_split_input": Style("row", alone=True),
    "rowwise_rep": Style("row", alone=True),
    "embedding_rowwise": Style("row", alone=True),
    "replicated_with_grad_allreduce": Style("replicated"),
}


def understand(style: Any, path: str) -> Style:
    if isinstance(style, str):
        if style not in _NAMED:
            raise PlanError(f"{path}: the style {style!r} is not one of {', '.join(_NAMED)}")
        return _NAMED[style]
    if isinstance(style, type):
        raise PlanError(f"{path}: write {style.__name__}(), with the parentheses")
    if isinstance(style, ReplicatedParallel):
        return Style("replicated")
    # By name, so that torch.distributed.tensor is imported only by scripts that use it.
    name, home = type(style).__name__, type(style).__module__
    if name not in ("ColwiseParallel", "RowwiseParallel") or not home.startswith(("torch.", __name__)):
        raise PlanError(
            f"{path}: {name} is not supported. A plan takes ColwiseParallel, RowwiseParallel and "
            "ReplicatedParallel. What it leaves out stays whole on every rank"
        )
    if not style.use_local_output:
        raise PlanError(f"{path}: layers give plain tensors, not DTensors. Remove use_local_output=False")
    takes, gives = _layout(style.input_layouts, path), _layout(style.output_layouts, path)
    if name == "ColwiseParallel" and takes != "split":
        head_dim, fused = getattr(style, "head_dim", None), getattr(style, "fused", None)
        return Style("column", gives == "whole", head_dim, fused)
    if name == "RowwiseParallel" and gives != "split":
        return Style("row", takes == "whole")
    raise PlanError(f"{path}: ColwiseParallel takes a whole input, and RowwiseParallel gives a whole output")


def _layout(layouts: Any, path: str) -> Literal["whole", "split"] | None:
    placement = layouts[0] if isinstance(layouts, tuple) else layouts
    if placement is None:
        return None
    if type(placement).__name__ == "Replicate":
        return "whole"
    if type(placement).__name__ == "Shard" and placement.dim == -1:
        return "split"
    raise PlanError(
        f"{path}: the layout {placement!r} is not supported, and nor is sequence parallelism. "
        "Use Replicate() or Shard(-1)"
    )
