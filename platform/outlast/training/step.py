"""One step as the script sees it."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat, get_args

import torch

from outlast.training.errors import LoopUsageError
from outlast.training.tally import Reduce

if TYPE_CHECKING:
    from outlast.training.gradients import Gradients


class Step:
    """Iterate over it for this rank's micro-batches. When that ends, the gradients are the whole batch's."""

    def __init__(self, index: int, epoch: int, ends_epoch: bool, gradients: "Gradients") -> None:
        self._index, self._gradients = index, gradients
        self.epoch = epoch
        self.ends_epoch = ends_epoch
        self._started = False
        self._outcome: tuple[float, Mapping[str, float]] | None = None
        self._reported: dict[str, SupportsFloat] = {}

    @property
    def index(self) -> int:
        """Counts from 0."""
        return self._index

    @property
    def loss(self) -> float:
        """The weighted mean over the global batch."""
        return self._finished("loss")[0]

    @property
    def metrics(self) -> Mapping[str, float]:
        """What `metric` was given, over the global batch."""
        return self._finished("metrics")[1]

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise LoopUsageError("A step can be iterated over only once")
        self._started = True
        self._outcome = yield from self._gradients.compute()

    def backward(self, loss: torch.Tensor, weight: SupportsFloat | None = None) -> None:
        """Take this micro-batch's unscaled mean loss. `weight` is what it averages over, or its samples."""
        self._gradients.current("backward").backward(loss, weight)

    def metric(self, name: str, value: SupportsFloat, reduce: Reduce = "mean") -> None:
        """Add to a figure for the global batch. A micro-batch that is run again counts once."""
        if reduce not in get_args(Reduce):
            raise ValueError(f"reduce must be 'mean' or 'sum', not {reduce!r}")
        self._gradients.current("metric").metrics.append(((name, reduce), _detached(value)))

    def report(self, **values: SupportsFloat) -> None:
        """Show rank 0's values in the job's progress, beside the loss and the metrics."""
        for name, value in values.items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"step.report() takes numbers, and {name} is a {type(value).__name__}")
            self._reported[name] = _detached(value)

    def _finished(self, name: str) -> tuple[float, Mapping[str, float]]:
        if self._outcome is None:
            raise LoopUsageError(f"step.{name} is known only after `for ... in step` has ended")
        return self._outcome

    def _figures(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            **self.metrics,
            **{name: float(each) for name, each in self._reported.items()},
        }


def _detached(value: SupportsFloat) -> SupportsFloat:
    """Read later, so that a GPU is not made to wait."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
