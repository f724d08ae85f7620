"""The script's handle on its run."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch

from outlast.trainer.link import connect
from outlast.trainer.messages import (
    CHECKPOINT_VARIABLE,
    MEMBERSHIP_VARIABLE,
    SETTINGS_VARIABLE,
    LoopSettings,
    decode,
)
from outlast.training import default_group
from outlast.training.errors import LoopUsageError
from outlast.training.evaluation import Evaluation, Measure
from outlast.training.feed import Collate, Feed, MicroBatches, count_samples
from outlast.training.loop import Loop
from outlast.training.order import Schedule
from outlast.training.saving import Saver
from outlast.training.step import Step
from outlast.training.team import Standing, Team
from outlast.training.tracked import Tracked

Hook = TypeVar("Hook", bound=Callable[[], object])
Model = TypeVar("Model", bound=torch.nn.Module)


def init(seed: int = 0, *, exact: bool = False) -> "Run":
    """Join the job's other ranks, on the platform or under torchrun, or start alone.

    With `exact`, the model comes out bit-identical for every world size and history of failures.
    """
    return Run(seed, exact)


class Run:
    def __init__(self, seed: int, exact: bool) -> None:
        self._seed, self._exact = seed, exact
        link = connect()
        settings = decode(os.environ[SETTINGS_VARIABLE]) if link else LoopSettings()
        if exact:
            _demand_deterministic_kernels()
        self.device = _choose_device(settings.uses_gpu)
        if link and self.device.type == "cuda":
            # Or else NCCL's watchdog kills the survivors of a failure.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
        self._tracked = Tracked()
        self._saver = Saver(os.environ.get(CHECKPOINT_VARIABLE) or None, settings, self._tracked)
        self._team = Team(link, self._tracked, self._saver, self.device)
        self._loop: Loop | None = None
        self._has_evaluated = False
        membership = os.environ.get(MEMBERSHIP_VARIABLE) if link else None
        self._team.found(decode(membership) if membership else None)
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    @property
    def rank(self) -> int:
        """As of now: it may change from one step to the next."""
        return self._team.rank

    @property
    def world_size(self) -> int:
        """As of now: it may change from one step to the next."""
        return self._team.world_size

    @property
    def replicas(self) -> tuple[int, ...]:
        """How many consecutive ranks each copy of the model is split over: 1 until `parallelize`."""
        return self._team.layout.degrees

    @property
    def degree(self) -> int:
        """Of this rank's replica."""
        return self.replicas[self._team.replica]

    def parallelize(self, model: Model, plan: Any) -> Model:
        """Split `model` in place over the ranks of each replica, as torch's `parallelize_module` would.

        `plan` maps paths of submodules, which may have wildcards, to ColwiseParallel() or RowwiseParallel().
        Call it on every rank, once the model has its first weights and before it is tracked.
        """
        from outlast.parallel.tensor.planning import read_plan

        team, tracked = self._team, self._tracked
        if self._loop or {*map(id, tracked.parameters)} & {*map(id, model.parameters())}:
            raise LoopUsageError("run.parallelize() must come before the model is given to run.track()")
        stretches, replicated = read_plan(model, plan, team.full_degree)
        if team.full_degree == 1:
            return model
        if self._exact:
            raise LoopUsageError(
                "exact=True cannot be combined with tensor parallelism: "
                "a split layer adds in an order that depends on the degree"
            )
        if team.sharding is None:
            from outlast.parallel.tensor.sharding import Sharding

            tracked.tensor_parallel = True
            team.lay_out()
            team.sharding = Sharding(team, tracked, self.device)
        team.sharding.apply(model, stretches, replicated)
        return model

    def full_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The state dict that `model` would have unsharded, copied to the CPU. Call it on every rank."""
        sharding = self._team.sharding
        state = sharding.whole_tensors(model) if sharding else model.state_dict().items()
        return {name: each.to("cpu", copy=True) if torch.is_tensor(each) else each for name, each in state}

    def track(self, **state: Any) -> None:
        """Keep these through failures, and restore them now if the run has a checkpoint.

        Each is an object with `state_dict()`, a tensor, or a dict of tensors and plain values, and is the
        same on every rank. A rank that joins a running job receives them when it reaches `steps()`.
        """
        if self._loop:
            raise LoopUsageError("run.track() must come before run.steps()")
        self._tracked.add(state)
        if self._team.standing is Standing.FOUNDER:
            with self._team.unrecoverable():
                # All of it, because a scheduler made since the last call has changed its optimizer.
                self._saver.restore(self._tracked.state)

    def on_leader(self, hook: Hook) -> Hook:
        """Call `hook` when this process is rank 0: now, or when it takes over from a rank 0 that was lost."""
        self._team.leader_hooks.append(hook)
        if self.rank == 0:
            hook()
        return hook

    def steps(
        self,
        data: Any,
        batch_size: int,
        micro_batch_size: int | None = None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Iterator[Step]:
        """The steps that remain, over a map-style dataset or a stream `fn(step, micro_index) -> batch`.

        `batch_size` is global. Ranks share it out in micro-batches, so their number caps the world size.
        """
        if self._loop:
            raise LoopUsageError("run.steps() can be called once. For phases, branch on step.index")
        micro_batch_size = batch_size if micro_batch_size is None else micro_batch_size
        _check_counts(1, batch_size=batch_size, micro_batch_size=micro_batch_size)
        _check_counts(0, steps=steps, epochs=epochs, num_workers=num_workers)
        schedule = Schedule(count_samples(data), batch_size, micro_batch_size, self._seed, shuffle, drop_last)
        total_steps = _total_steps(schedule, steps, epochs)
        self._tracked.begin()
        if self._team.sharding:
            self._team.sharding.begin()
        if self._exact and self._tracked.lockstep:
            raise LoopUsageError(
                "exact=True needs replicated state and ordinary BatchNorm: "
                "FSDP and SyncBatchNorm add in an order that depends on the world size"
            )
        self._loop = Loop(
            self._team,
            self._tracked,
            self._saver,
            schedule,
            Feed(MicroBatches(data, schedule, collate_fn), num_workers, self.device),
            total_steps=total_steps,
            device=self.device,
            exact=self._exact,
            obstacle=self._obstacle_to_joining(),
        )
        return self._loop.steps()

    def _obstacle_to_joining(self) -> str:
        if self._tracked.tensor_parallel:
            return "its model is split over the ranks of each replica"
        if self._tracked.sharded:
            return "its state is sharded"
        if self._team.inherited_group:
            return "it calls init_process_group itself"
        if self._has_evaluated or default_group.collectives_entered():
            return "it runs a collective before the loop"
        return ""

    def evaluate(
        self, dataset: Any, fn: Measure, batch_size: int, *, collate_fn: Collate | None = None
    ) -> Any:
        """The mean of `fn(batch)` over the dataset, in eval mode and without gradients.

        Call it on every rank. `fn` returns its batch's mean or a dict of means, and so does this.
        """
        _check_counts(1, batch_size=batch_size)
        if not count_samples(dataset):
            raise ValueError("run.evaluate() needs a map-style dataset with at least one sample")
        self._has_evaluated = True
        evaluation = Evaluation(
            self._team,
            self._tracked,
            dataset,
            fn,
            batch_size=batch_size,
            collate=collate_fn,
            device=self.device,
            seed=self._seed,
        )
        return evaluation.run(in_loop=bool(self._loop and self._loop.running))

    def busy(self) -> AbstractContextManager[None]:
        """Mark long work on one rank, so that it is not taken for a hang while the others wait."""
        link = self._team.link
        return link.vitals.excused() if link else nullcontext()


def _choose_device(uses_gpu: bool | None) -> torch.device:
    if not (torch.cuda.is_available() if uses_gpu is None else uses_gpu):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def _demand_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, Integral) or count < least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


def _total_steps(schedule: Schedule, steps: int | None, epochs: int | None) -> int:
    if schedule.steps_per_epoch == 0:
        raise ValueError(f"The dataset's {schedule.samples} samples make no batch of {schedule.batch_size}")
    if steps is not None and epochs is None:
        return steps
    if epochs is None or steps is not None:
        raise ValueError("Give run.steps() either steps= or epochs=")
    if schedule.steps_per_epoch is None:
        raise ValueError("A stream has no epochs. Give run.steps() steps= instead")
    return epochs * schedule.steps_per_epoch
