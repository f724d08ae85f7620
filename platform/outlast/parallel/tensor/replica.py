"""The ranks that hold one copy of the model between them, and their collectives.

These run inside the script's own code, so a change of members does not interrupt them. If a rank of this
replica is lost, the others have no use for their parts and wait to be restarted.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from outlast.parallel.tensor.cuts import Cut, units_of
from outlast.training.channel import Channel
from outlast.training.errors import LoopUsageError
from outlast.training.team import Team

_INPUT_SAMPLES = 64
_INPUT_TOLERANCE = 0.02


class Replica:
    def __init__(self, team: Team, device: torch.device) -> None:
        self._team = team
        index = team.replica
        ranks = team.layout.ranks[index]
        self.place, self.degree, self._first_rank = team.rank - ranks.start, len(ranks), ranks.start
        with team.unrecoverable():
            self._channel = team.channel.among(f"replica {index}", ranks, device, lasting=True)
            self._meetings = team.channel.among(f"meetings of replica {index}", ranks, lasting=True)
        self._is_in_step = False

    def __deepcopy__(self, memo: Any) -> "Replica":
        return self

    def degrees(self) -> Sequence[int]:
        """Of all replicas, as of now."""
        return self._team.layout.degrees

    def held(self, units: int) -> range:
        return units_of(units, self.degree, self.place)

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._team.unrecoverable():
            self._channel.join("a tensor-parallel sum", self._channel.all_reduce(tensor.view(-1)))
        return tensor

    def gather(self, part: torch.Tensor, cut: Cut) -> torch.Tensor:
        shape = list(part.shape)
        shape[cut.dim] = len(units_of(cut.units, self.degree, 0)) * cut.unit_width
        padded = part.new_empty(shape)
        padded.narrow(cut.dim, 0, part.shape[cut.dim]).copy_(part)
        return cut.join(self._stack(self._channel, padded, "a tensor-parallel gather").unbind())

    def compare(self, figures: torch.Tensor, occasion: str) -> torch.Tensor:
        """Every rank's figures, a row each."""
        return self._stack(self._meetings, figures.to("cpu", torch.float64), occasion)

    def _stack(self, channel: Channel, mine: torch.Tensor, operation: str) -> torch.Tensor:
        rows = mine.new_empty(self.degree, *mine.shape)
        with self._team.unrecoverable():
            pending = channel.all_gather(rows.view(-1), mine.reshape(-1))
            channel.join(operation, pending)
        return rows

    def meet(self, occasion: str, value: Any = None) -> list[Any]:
        """Every rank's JSON value. Ranks that have come for different reasons raise, rather than hang."""
        if self.degree == 1:
            return [value]
        with self._team.unrecoverable():
            arrivals = self._meetings.exchange([occasion, value], "a meeting of its replica")
        for place, (theirs, _) in enumerate(arrivals):
            if theirs != arrivals[0][0]:
                raise LoopUsageError(
                    f"Rank {self._first_rank} has come to {arrivals[0][0]}, and rank "
                    f"{self._first_rank + place} to {theirs}. Each holds only a part of the model, so "
                    "whatever runs the model or measures its gradients must run on every rank, not under "
                    "`if run.rank == 0`"
                )
        return [theirs for _, theirs in arrivals]

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """While the loop itself gives all ranks the same batch."""
        outer, self._is_in_step = self._is_in_step, True
        try:
            yield
        finally:
            self._is_in_step = outer

    def check_input(self, tensor: torch.Tensor) -> None:
        if self._is_in_step:
            return
        mine = sample(tensor, _INPUT_SAMPLES).double()
        shapes = self.meet("a forward pass", list(tensor.shape))
        if any(shape != shapes[0] for shape in shapes) or not _are_alike(
            self.compare(mine, "a forward pass")
        ):
            raise LoopUsageError(
                "The ranks of one replica gave the model different inputs. They compute one forward pass "
                "together, so give all ranks the same, or use run.evaluate() to share a dataset out"
            )


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Elements from all over. The stride is odd, so that they are not all of one column."""
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // most | 1].clone()


def _are_alike(rows: torch.Tensor) -> bool:
    return not ((rows - rows[0]).abs() > _INPUT_TOLERANCE * rows[0].abs().mean()).any()
