"""A script's split models, and all that the loop asks of them."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outlast.parallel.tensor import checks, gradients
from outlast.parallel.tensor.buckets import Holders, WholeBucket, make_buckets
from outlast.parallel.tensor.cuts import Cut, units_of
from outlast.parallel.tensor.layers import LiveStretch, SplitLayer, split
from outlast.parallel.tensor.planning import Layer, Stretch
from outlast.parallel.tensor.replica import Replica
from outlast.parallel.tensor.replicated import sum_gradients
from outlast.parallel.tensor.styles import PlanError
from outlast.trainer.power import ask_for_power
from outlast.training.buckets import Bucket
from outlast.training.channel import Channel
from outlast.training.errors import LoopUsageError
from outlast.training.replicas import Disagreement
from outlast.training.team import Team
from outlast.training.tracked import Tracked, digest
from outlast_checkpoint.parts import part_of, whole_shape

_STEPS_TO_TRUST = 10
"""Ranks that disagree sooner show a fault in the script. Later it is more likely the hardware's."""


class Sharding:
    def __init__(self, team: Team, tracked: Tracked, device: torch.device) -> None:
        self._team, self._tracked, self._device = team, tracked, device
        self.replica = gradients.ShardGradient.replica = Replica(team, device)
        self._cuts: dict[int, Cut] = {}
        """By the id of each tracked parameter that is split."""
        self._names: dict[int, str] = {}
        self._peers: dict[Holders, Channel] = {}
        self._whole_buckets: list[WholeBucket] = []
        self._in_update: list[torch.Tensor] = []
        self._is_rehearsed = self.replica.degree == 1
        self._agreements = 0
        self._power = ask_for_power(team.full_degree / self.replica.degree)

    def apply(self, model: nn.Module, stretches: Sequence[Stretch], replicated: Sequence[Layer]) -> None:
        self._start_from_rank_0(model)
        for planned in stretches:
            stretch = LiveStretch(planned, self.replica)
            for layer, cut in planned.layers:
                split(layer, cut, stretch)
        for layer in replicated:
            sum_gradients(layer.name, layer.module, self.replica)
        for module in model.modules():
            # Their fast paths for inference go round the layers to the weights, unless there is a hook.
            if isinstance(module, nn.TransformerEncoderLayer):
                module.register_forward_pre_hook(lambda *_: None)
            elif isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False

    def _start_from_rank_0(self, model: nn.Module) -> None:
        """As parallelize_module does. Ranks that built the model from one seed have nothing to send."""
        channel = self._team.channel
        everything = (*model.parameters(), *model.buffers())
        tensors = [each.detach() for each in everything if not each.is_meta and not part_of(each)]
        with self._team.unrecoverable():
            if len(set(channel.exchange(int(digest(tensors)), "run.parallelize"))) == 1:
                return
            for tensor in filter(torch.Tensor.numel, tensors):
                flat = tensor.contiguous().view(-1)
                channel.finish("run.parallelize", channel.broadcast(flat.view(torch.uint8), 0))
                tensor.copy_(flat.view_as(tensor))

    def begin(self) -> None:
        """Everything is tracked, and the loop starts."""
        tracked = self._tracked
        if tracked.lockstep:
            raise LoopUsageError("run.parallelize() cannot be combined with FSDP, DTensors or SyncBatchNorm")
        layers = [each for each in tracked.modules if isinstance(each, SplitLayer)]
        for layer in layers:
            layer.mark_parameters()
            self._cuts |= {id(getattr(layer, name)): cut for name, cut in layer.cuts.items()}
        for module in reversed(tracked.modules):
            self._names |= {id(each): name for name, each in module.named_parameters()}
        if any(part_of(each) and id(each) not in self._cuts for each in tracked.parameters):
            raise LoopUsageError("Pass a split model itself to run.track(), not its parameters")
        if self.replica.degree > 1:
            checks.refuse_equal_shards(self.replica, layers)
            checks.refuse_loose_parts(tracked, self._shards())
        for optimizer in tracked.optimizers:
            self._adopt(optimizer)

    def _adopt(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            if shards := [each for each in group["params"] if id(each) in self._cuts]:
                checks.refuse_unless_elementwise(optimizer, group)
            for parameter in shards:
                for value in optimizer.state.get(parameter, {}).values():
                    if isinstance(value, torch.Tensor) and value.dim() > 0 and value.shape != parameter.shape:
                        raise LoopUsageError(
                            f"{type(optimizer).__name__} has state for the whole of "
                            f"{self._names[id(parameter)]}. Make the optimizer after run.parallelize()"
                        )
        optimizer.register_step_pre_hook(self._before_update)
        optimizer.register_step_post_hook(lambda *_: gradients.make_measurable(self._in_update))

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._in_update = gradients.make_plain(optimizer)

    def _shards(self) -> list[torch.Tensor]:
        return [each for each in self._tracked.parameters if id(each) in self._cuts]

    def costs(self) -> list[float]:
        """Of a micro-batch to each replica: the multiplications of its busiest rank."""
        by_degree = {degree: self._cost(degree) for degree in set(self.replica.degrees())}
        return [by_degree[degree] for degree in self.replica.degrees()]

    def _cost(self, degree: int) -> float:
        weights = {
            id(each): each
            for module in self._tracked.modules
            if not isinstance(module, nn.Embedding)
            for each in module.parameters(recurse=False)
        }
        total = 1.0
        for key, weight in weights.items():
            units = self._cuts[key].units if key in self._cuts else 1
            total += torch.Size(whole_shape(weight)).numel() * len(units_of(units, degree, 0)) / units
        return total

    def rehearse(self, forward: checks.Forward) -> Generator[Any, None, None]:
        if not self._is_rehearsed:
            self._is_rehearsed = True
            yield from checks.rehearse(forward, self.replica)

    def buckets(self, parameters: Sequence[torch.Tensor], channel: Channel) -> list[Bucket]:
        connect = partial(self._connect, channel)
        buckets = make_buckets(parameters, self._cuts, self._team.layout, channel, connect)
        self._whole_buckets = [each for each in buckets if isinstance(each, WholeBucket)]
        return buckets

    def _connect(self, channel: Channel, holders: Holders) -> Channel:
        if holders not in self._peers:
            self._peers[holders] = channel.among(f"holders {holders}", holders, self._device)
        return self._peers[holders]

    def compare_ranks(self, losses: Sequence[torch.Tensor]) -> None:
        """Once this rank has computed its gradients, and before they count."""
        if self.replica.degree == 1:
            return
        norms = [
            (self._names.get(id(parameter), "a tracked tensor"), norm)
            for bucket in self._whole_buckets
            for parameter, norm in zip(bucket.parameters, bucket.norms, strict=True)
        ]
        if not (complaint := checks.find_disagreement(self.replica, losses, norms)):
            self._agreements += 1
        elif self._agreements < _STEPS_TO_TRUST:
            raise PlanError(complaint)
        else:
            ranks = self._team.layout.ranks[self._team.replica]
            self._team.denounce(Disagreement("diverged", list(ranks), complaint))

    def offer_gradients(self) -> None:
        gradients.make_measurable(self._shards())

    def whole_tensors(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        """One at a time, for they need not all fit on one GPU."""
        self.replica.meet("run.full_state_dict()")
        layers = [each for each in model.modules() if isinstance(each, SplitLayer)]
        cuts = {id(part): layer.cuts[name] for layer in layers for name, part in layer.parts.items()}
        for name, value in model.state_dict().items():
            cut = cuts.get(id(part_of(value)))
            yield name, self.replica.gather(value, cut) if cut else value
