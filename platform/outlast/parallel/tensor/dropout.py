"""Dropout on split activations, with the mask that the unsharded model would have drawn.

Left alone, every rank would draw the same mask for different heads, and ranks with unequal parts would
leave their generators in different states. So a part is padded to the whole, and cut out again afterwards.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from outlast.parallel.tensor.styles import PlanError

if TYPE_CHECKING:
    from outlast.parallel.tensor.layers import LiveStretch

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS = -3


class _WholeMasks(TorchFunctionMode):
    def follow(self, stretch: "LiveStretch") -> None:
        self.stretch, self._checkpoint = stretch, _enclosing_checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return self._dropout(args[0], kwargs["p"], kwargs["inplace"])
        if func is F.scaled_dot_product_attention:
            named = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
            if named.get("dropout_p"):
                return self._attention(func, named)
        return func(*args, **kwargs)

    def _dropout(self, part: torch.Tensor, chance: float, inplace: bool) -> torch.Tensor:
        dim = 1 if self.stretch.is_attention and part.dim() > 3 else -1
        scale = self._cut_out(F.dropout(self._padded(torch.ones_like(part), dim), chance), dim)
        return part.mul_(scale) if inplace else part * scale

    def _attention(self, attend: Callable[..., torch.Tensor], named: dict[str, Any]) -> torch.Tensor:
        padded = {name: self._padded(named[name], _HEADS) for name in ("query", "key", "value")}
        if (mask := named.get("attn_mask")) is not None and mask.dim() > 2 and mask.shape[_HEADS] > 1:
            padded["attn_mask"] = self._padded(mask, _HEADS, mask.dtype is torch.bool)
        return self._cut_out(attend(**named | padded), _HEADS)

    def _padded(self, part: torch.Tensor, dim: int, value: float = 0) -> torch.Tensor:
        stretch = self.stretch
        stretch.has_dropout = True
        if _enclosing_checkpoint() not in (None, self._checkpoint):
            # Its recomputation would pass no column layer, and so draw a mask for the part alone.
            raise PlanError(
                f"Dropout between {stretch.name} is under activation checkpointing, but those layers are "
                "not, so the backward pass would drop other places. Checkpoint the whole module, or set that "
                "dropout to 0"
            )
        step = part.shape[dim] // len(stretch.computed)
        ends = (stretch.computed.start * step, (stretch.units - stretch.computed.stop) * step)
        return F.pad(part, (*[0, 0] * (part.dim() - 1 - dim % part.dim()), *ends), value=value)

    def _cut_out(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        step, run = whole.shape[dim] // self.stretch.units, self.stretch.computed
        return whole.narrow(dim, run.start * step, len(run) * step).contiguous()


def _enclosing_checkpoint() -> object:
    """The innermost call of torch.utils.checkpoint that will run the present code again, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint":
        return hooks[0]
    # The re-entrant kind is an autograd Function, and only those turn forward-mode gradients off.
    return None if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() else "re-entrant"


def watch(stretch: "LiveStretch") -> None:
    """From a column to its row, which no `with` can span."""
    if not isinstance(mode := _get_current_function_mode(), _WholeMasks):
        mode = _WholeMasks().__enter__()
    mode.follow(stretch)


def unwatch() -> None:
    if isinstance(mode := _get_current_function_mode(), _WholeMasks):
        mode.__exit__(None, None, None)
