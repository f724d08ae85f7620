"""A node agent's part in MIG: it fences GPUs off from Ray, and has a child process talk to the driver."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from outlast.inference.mig.inventory import Gpu, Inventory, Layouts

if TYPE_CHECKING:
    from outlast.inference.mig.fences import Fences

_DRIVER_PATIENCE_S = 120.0
"""A change of mode resets an A100, which takes seconds for each."""
_TAKEN_S = 10.0
_REFUSED_S = 30.0


class Slicer:
    def __init__(self, monitors_stopped: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._monitors_stopped = monitors_stopped
        self._fences: Fences | None = None
        self._turn = asyncio.Lock()
        self._taken_until: dict[str, float] = {}
        self._refusals: dict[str, tuple[float, str]] = {}
        """By a GPU's UUID. Both are remembered for a while, so that the controller tries another GPU."""

    async def arrange(self, declared: int, layouts: Layouts) -> Inventory:
        """Give the marked GPUs these layouts, and make the other marked ones whole."""
        async with self._turn:
            seen = await ask_driver(declared)
            if self._fences is None:
                if not any(gpu.ray_ids and (gpu.is_sliced or gpu.is_marked) for gpu in seen.gpus):
                    return seen
                from outlast.inference.mig.fences import Fences

                self._fences = await asyncio.to_thread(Fences)
            await self._fence(self._fences, seen, declared, layouts)
            fenced = set(self._fences.ids)
            ours = [gpu for gpu in seen.gpus if gpu.is_marked and fenced.issuperset(gpu.ray_ids)]
            if due := [gpu for gpu in ours if not _has_layout(gpu, layouts)]:
                # A GPU that needs a reset to change its mode gets none while anything has it open.
                switches = any(gpu.is_sliced != (gpu.uuid in layouts) for gpu in due)
                async with self._monitors_stopped() if switches else nullcontext():
                    seen = await ask_driver(declared, {gpu.uuid: layouts.get(gpu.uuid, []) for gpu in due})
            whole = {id for gpu in seen.gpus if gpu.uuid and not gpu.is_sliced for id in gpu.ray_ids}
            await asyncio.to_thread(self._fences.take_down_all_but, fenced - whole)
            return replace(seen, gpus=tuple(map(self._recall, seen.gpus)), fenced=self._fences.ids)

    async def _fence(self, fences: "Fences", seen: Inventory, declared: int, layouts: Layouts) -> None:
        now, unfenced = time.monotonic(), [gpu for gpu in seen.gpus if set(gpu.ray_ids) - set(fences.ids)]
        needed = [gpu for gpu in unfenced if gpu.is_sliced or (gpu.is_marked and gpu.uuid in layouts)]
        if any(gpu.uuid in layouts or now >= self._taken_until.get(gpu.uuid, 0.0) for gpu in needed):
            free = await asyncio.to_thread(
                fences.put_up, [id for gpu in needed for id in gpu.ray_ids], declared
            )
            until = time.monotonic() + _TAKEN_S
            self._taken_until = {gpu.uuid: until for gpu in unfenced if not free.issuperset(gpu.ray_ids)}

    def _recall(self, gpu: Gpu) -> Gpu:
        now = time.monotonic()
        if gpu.problem and gpu.uuid:
            self._refusals[gpu.uuid] = (now + _REFUSED_S, gpu.problem)
        until, problem = self._refusals.get(gpu.uuid, (0.0, ""))
        is_taken = gpu.is_marked and now < self._taken_until.get(gpu.uuid, 0.0)
        return replace(gpu, busy=gpu.busy or is_taken, problem=gpu.problem or problem * (now < until))


def _has_layout(gpu: Gpu, layouts: Layouts) -> bool:
    wanted = {(name, start) for name, start in layouts.get(gpu.uuid, [])}
    is_complete = all(piece.uuid for piece in gpu.slices)
    present = {(piece.profile, piece.start) for piece in gpu.slices}
    return gpu.is_sliced == bool(wanted) and is_complete and present == wanted


async def ask_driver(declared: int | None, layouts: Layouts | None = None) -> Inventory:
    command = ["-P", "-m", "outlast.inference.mig.partitioner", json.dumps([declared, layouts or {}])]
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=pipe, stderr=pipe)
    try:
        output, errors = await asyncio.wait_for(child.communicate(), _DRIVER_PATIENCE_S)
    except TimeoutError:
        return Inventory(problem=f"NVML did not answer in {_DRIVER_PATIENCE_S:g} s.")
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if child.returncode:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        return Inventory(problem=f"The process that asks NVML ended with {child.returncode}. {last_words}")
    return TypeAdapter(Inventory).validate_json(output)
