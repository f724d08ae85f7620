"""A node agent's part in MIG: it fences GPUs off from Ray, and has a child process talk to the driver."""

import asyncio
import json
import sys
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


class Slicer:
    def __init__(self, monitors_stopped: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._monitors_stopped = monitors_stopped
        self._fences: Fences | None = None
        self._turn = asyncio.Lock()

    async def arrange(self, declared: int, layouts: Layouts) -> Inventory:
        """Give the marked GPUs these layouts, and make the other marked ones whole."""
        async with self._turn:
            seen = await ask_driver(declared)
            if seen.problem or not any(gpu.is_sliced or gpu.is_marked for gpu in seen.gpus):
                return seen if self._fences is None else await self._settle(seen)
            if self._fences is None:
                from outlast.inference.mig.fences import Fences

                self._fences = await asyncio.to_thread(Fences)
            needed = [id for gpu in seen.gpus if gpu.is_sliced or gpu.uuid in layouts for id in gpu.ray_ids]
            await asyncio.to_thread(self._fences.put_up, needed, declared)

            marked = [gpu for gpu in seen.gpus if gpu.is_marked]
            ours = [gpu for gpu in marked if set(gpu.ray_ids) <= set(self._fences.ids)]
            taken = {gpu.uuid for gpu in marked if gpu not in ours and gpu.uuid in layouts}
            if due := [gpu for gpu in ours if not _has_layout(gpu, layouts)]:
                # A GPU that needs a reset to change its mode gets none while anything has it open.
                switches = any(gpu.is_sliced != (gpu.uuid in layouts) for gpu in due)
                async with self._monitors_stopped() if switches else nullcontext():
                    seen = await ask_driver(declared, {gpu.uuid: layouts.get(gpu.uuid, []) for gpu in due})
            gpus = (replace(gpu, busy=True) if gpu.uuid in taken else gpu for gpu in seen.gpus)
            return await self._settle(replace(seen, gpus=tuple(gpus)))

    async def _settle(self, seen: Inventory) -> Inventory:
        """Gives back the GPUs that are known to be whole."""
        assert self._fences
        whole = {id for gpu in seen.gpus if gpu.uuid and not gpu.is_sliced for id in gpu.ray_ids}
        await asyncio.to_thread(self._fences.take_down_all_but, set(self._fences.ids) - whole)
        return replace(seen, fenced=self._fences.ids)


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
