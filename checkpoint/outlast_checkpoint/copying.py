"""Copying many tensors into shared memory, from the CPU or from GPUs."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from outlast_checkpoint.tree.encoding import Encoder
from outlast_checkpoint.tree.objects import is_plain, local_part

PARALLEL_ELEMENTS = 32768
"""torch copies a tensor of more elements than this on several threads."""
BYTES_PER_THREAD = 8 << 20
MAX_THREADS = 8
SMALL_PER_TASK = 512


def copy_on_cpu(views: list[torch.Tensor], sources: list[torch.Tensor], size: int) -> None:
    """Each thread takes whole tasks. torch's own threads would meet after every tensor, and on a busy
    machine each meeting waits for the scheduler."""
    threads = max(1, min(torch.get_num_threads(), MAX_THREADS, size // BYTES_PER_THREAD))
    most = size // threads + 1  # as large as can be: above some size memmove bypasses the cache
    tasks: list[Callable[[], Any]] = []
    small_views, small_sources = [], []
    for view, source in zip(views, sources, strict=True):
        if view.numel() <= PARALLEL_ELEMENTS:
            small_views.append(view)
            small_sources.append(source)
        elif is_plain(source) and source.shape == view.shape:
            tasks += [
                partial(
                    ctypes.memmove, view.data_ptr() + at, source.data_ptr() + at, min(most, view.nbytes - at)
                )
                for at in range(0, view.nbytes, most)
            ]
        else:
            view.copy_(source)
    for first in range(0, len(small_views), SMALL_PER_TASK):
        batch = slice(first, first + SMALL_PER_TASK)
        tasks.append(partial(torch._foreach_copy_, small_views[batch], small_sources[batch]))

    def work() -> None:
        for task in remaining:
            task()

    remaining = iter(tasks)
    with ThreadPoolExecutor(threads) as pool:
        try:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
        except RuntimeError:  # a last save from an atexit handler, when pools take no more work
            helpers = []
        work()
    for helper in helpers:
        helper.result()


class DeviceCopy:
    """Copies from GPUs that have been queued and may not have finished."""

    def __init__(self, views: list[torch.Tensor], sources: list[torch.Tensor], steady: set[int]) -> None:
        self.events: list[tuple[torch.device, torch.cuda.Event]] = []
        self._sources = sources  # their memory must not be reused before the copy ends
        later: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for view, source in zip(views, sources, strict=True):
            if not source.is_cuda:
                view.copy_(source)
            elif source.untyped_storage().data_ptr() in steady:
                later.setdefault(source.device, []).append((view, source))
            else:
                later.setdefault(source.device, [])
                view.copy_(source, non_blocking=True)  # on the current stream: ahead of what may change it
        for device, copies in later.items():
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for view, source in copies:
                    view.copy_(source, non_blocking=True)
            self.events.append((device, stream.record_event(torch.cuda.Event(blocking=True))))

    def hold_back_devices(self) -> None:
        """Work queued from now on starts after the copy. The CPU does not wait."""
        for device, event in self.events:
            torch.cuda.current_stream(device).wait_event(event)

    def wait(self) -> None:
        for _, event in self.events:
            event.synchronize()
        self._sources = []


def steady_storages(encoder: Encoder) -> set[int]:
    """Parameters and optimizer state, which only an optimizer step changes, unlike buffers."""
    tensors: list[Any] = [parameter for module in encoder.modules for parameter in module.parameters()]
    tensors += [
        value
        for owner in encoder.optimizers.values()
        for slots in owner.state.values()
        for value in (slots or {}).values()
    ]
    return {
        local_part(tensor).untyped_storage().data_ptr()
        for tensor in tensors
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda and not tensor.is_sparse
    }
