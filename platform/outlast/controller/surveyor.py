"""Keeps each GPU node's inventory fresh, and has its agent cut the slices that jobs have been granted."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from outlast.controller.capacity import Amount
from outlast.controller.fleet import GROUP_LABEL, AgentAway, Node
from outlast.controller.store import Job
from outlast.inference.mig.inventory import Inventory, Layouts

_TICK_SECONDS = 0.25
_UNSETTLED_SECONDS = 2.0
_SETTLED_SECONDS = 30.0
_RAY_LAG_SECONDS = 3.0
_FRESH_PATIENCE_SECONDS = 5.0

Ask = Callable[..., Awaitable[Any]]


class Surveyor:
    def __init__(self, jobs: Callable[[], Iterable[Job]], on_news: Callable[[], None]) -> None:
        self._jobs, self._on_news = jobs, on_news
        self._tenants: dict[str, list[Job]] = {}
        self._listed_at = self._wanted_at = 0.0
        self._jobs_wait = False
        self._unsure_until: dict[str, tuple[float, Amount]] = {}

    async def look_again(self, nodes: Iterable[Node]) -> None:
        """Returns once these have been read afresh, or after a few seconds."""
        asked_at = self._wanted_at = time.monotonic()
        for node in list(nodes):
            while (
                node.surveyed_at or asked_at
            ) < asked_at and time.monotonic() < asked_at + _FRESH_PATIENCE_SECONDS:
                await asyncio.sleep(0.05)

    def in_flux(self) -> dict[str, Amount]:
        """GPUs that Ray may count as used, only because a fence is going up or has just come down."""
        now = time.monotonic()
        self._unsure_until = {id: each for id, each in self._unsure_until.items() if now < each[0]}
        return {id: amount for id, (_, amount) in self._unsure_until.items()}

    def start(self, node: Node, ask: Ask) -> Coroutine[Any, Any, None]:
        """From this call on, the node takes no worker until its GPUs have been read."""
        node.surveyed_at = time.monotonic()
        return self._keep(node, ask)

    async def _keep(self, node: Node, ask: Ask) -> None:
        asked: object = None
        while node.ray.death is None:
            wanted, read_at, before = self._wanted_of(node), node.surveyed_at or 0.0, node.inventory
            is_stale = read_at < self._wanted_at or time.monotonic() - read_at > self._period(node, *wanted)
            if (wanted != asked or is_stale) and node.ready:
                with suppress(AgentAway):
                    await self._survey(node, wanted[0], ask)
                    asked = wanted
                if node.inventory != before:
                    self._on_news()
            await asyncio.sleep(_TICK_SECONDS)

    async def _survey(self, node: Node, layouts: Layouts, ask: Ask) -> None:
        id, before, began = node.ray.id, node.inventory or Inventory(), time.monotonic()
        all_gpus = Amount(gpu=node.ray.total.gpu)
        if may_fence := layouts.keys() != {
            gpu.uuid for gpu in before.gpus if gpu.is_marked and gpu.is_sliced
        }:
            self._unsure_until[id] = (float("inf"), all_gpus)
        try:
            seen: Inventory = await ask(id, "arrange_slices", int(node.ray.total.gpu), layouts)
        finally:
            if may_fence:
                self._unsure_until[id] = (time.monotonic() + _RAY_LAG_SECONDS, all_gpus)
        # A driver that does not answer says nothing of the slices. Whether the node is ill is for its checks.
        node.inventory = replace(before, problem=seen.problem) if seen.problem else seen
        node.surveyed_at = began

    def _period(self, node: Node, layouts: Layouts, held: set[str]) -> float:
        gpus = node.inventory.gpus if node.inventory else ()
        pieces = [(gpu, piece) for gpu in gpus for piece in gpu.slices]
        made = {
            (gpu.uuid, piece.profile, piece.start) for gpu, piece in pieces if gpu.is_marked and piece.uuid
        }
        is_unsettled = (
            made != {(uuid, *place) for uuid, layout in layouts.items() for place in layout}
            or any(gpu.is_marked and gpu.is_sliced and gpu.uuid not in layouts for gpu in gpus)
            or (self._jobs_wait and any(gpu.busy or gpu.problem for gpu in gpus if gpu.is_marked))
            or (self._jobs_wait and any(piece.busy and piece.uuid not in held for _, piece in pieces))
        )
        if is_unsettled:
            return _UNSETTLED_SECONDS
        # A question would wake the agent of an idle node, and keep the autoscaler from removing it.
        may_rest = GROUP_LABEL in node.ray.labels and not (held or node.ray.used.gpu)
        may_change = any(gpu.is_capable for gpu in gpus) or (node.inventory and node.inventory.problem)
        return _SETTLED_SECONDS if may_change and not may_rest else float("inf")

    def _wanted_of(self, node: Node) -> tuple[Layouts, set[str]]:
        """The layouts of its marked GPUs, and the slices that workers are on."""
        if time.monotonic() - self._listed_at >= _TICK_SECONDS / 2:  # Once for all nodes.
            self._listed_at, self._tenants, self._jobs_wait = time.monotonic(), {}, False
            for job in self._jobs():
                if job.run.uses_slices:
                    self._jobs_wait |= bool(job.run.shortfall)
                    for id in {*job.run.slots, *job.run.held}:
                        self._tenants.setdefault(id, []).append(job)
        runs = [job.run for job in self._tenants.get(node.ray.id, [])]
        places = {
            (berth.gpu, berth.profile, berth.start)
            for run in runs
            for berth in run.berths
            if berth.node == node.ray.id and berth.start is not None
        }
        held = {uuid for run in runs for uuid in run.held_slices}
        for gpu in node.inventory.gpus if node.inventory else ():
            kept = (piece for piece in gpu.slices if gpu.is_marked and piece.uuid in held)
            places |= {(gpu.uuid, piece.profile, piece.start or 0) for piece in kept}
        layouts: Layouts = {}
        for uuid, profile, start in sorted(places):
            layouts.setdefault(uuid, []).append((profile, start))
        return layouts, held
