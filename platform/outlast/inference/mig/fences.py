"""Keeping Ray from handing out a sliced GPU as a whole one.

Ray counts a node's GPUs once, when it starts, and chooses for itself which one an actor gets. So each GPU
that is sliced, or about to be, sits in a placement group that nothing runs in. That works both ways: a GPU
that Ray has given to anyone cannot be fenced, and so is never partitioned, even before CUDA starts on it.
"""

import secrets
import time
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_PLACING_S = 2.0
_PROBING_S = 60.0


class Fences:
    """Lives in a node's agent, whose placement groups survive its restart. The methods block."""

    def __init__(self) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._prefix = f"outlast-mig-{self._node}-"
        self._groups: dict[str, PlacementGroup] = {}
        earlier = [
            PlacementGroup(ray.PlacementGroupID.from_hex(id))
            for id, group in ray.util.placement_group_table().items()
            if group["name"].startswith(self._prefix) and group["state"] != "REMOVED"
        ]
        self._keep(earlier, None)

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(sorted(self._groups))

    def put_up(self, ids: Collection[str], declared: int) -> set[str]:
        """Ray takes no wish for one GPU, so this takes all that are free, and gives back the others.

        Returns the ids of all that were free.
        """
        return self._keep([self._request() for _ in range(declared - len(self._groups))], ids)

    def take_down_all_but(self, ids: Collection[str]) -> None:
        for id in self._groups.keys() - ids:
            ray.util.remove_placement_group(self._groups.pop(id))

    def _request(self) -> PlacementGroup:
        return ray.util.placement_group(
            [{"GPU": 1}],
            name=self._prefix + secrets.token_hex(4),
            bundle_label_selector=[{"ray.io/node-id": self._node}],
        )

    def _keep(self, groups: list[PlacementGroup], ids: Collection[str] | None) -> set[str]:
        free = set()
        try:
            until = time.monotonic() + _PLACING_S
            placed = [group for group in groups if _is_placed(group, until)]
            for group, probe in [(group, _probe(group)) for group in placed]:
                free.add(id := ray.get(probe, timeout=_PROBING_S))
                if ids is None or id in ids:
                    self._groups[id] = group
        except RayError:
            pass  # What is missing shows in `ids`, and is tried again.
        finally:
            for group in groups:
                if group not in self._groups.values():
                    ray.util.remove_placement_group(group)
        return free


def _is_placed(group: PlacementGroup, until: float) -> bool:
    while ray.util.placement_group_table(group).get("state") != "CREATED":
        if time.monotonic() > until:
            return False
        time.sleep(0.02)
    return True


def _probe(group: PlacementGroup) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group)
    return ray.remote(_own_gpu).options(num_cpus=0, num_gpus=1, scheduling_strategy=strategy).remote()


def _own_gpu() -> str:
    return str(ray.get_gpu_ids()[0])
