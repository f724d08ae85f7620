"""The copy into shared memory, which is all of a save that the training loop waits for."""

import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from outlast_checkpoint.errors import CheckpointError
from outlast_checkpoint.layout import Layout
from outlast_checkpoint.memory import SharedMemory
from outlast_checkpoint.tree.encoding import Encoder
from outlast_checkpoint.tree.objects import local_part


class Slot:
    """Memory for one snapshot of this rank's share, used again and again."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.snapshot = ""
        self.memory: SharedMemory | None = None
        self._layout: Layout | None = None
        self._views: list[torch.Tensor] = []
        self._unpin: Any = None
        self._allocating = threading.Lock()
        self._closed = False

    def suits(self, size: int) -> bool:
        return self.memory is not None and self.memory.suits(size)

    def allocate_ahead(self, size: int) -> None:
        """Claiming pages takes several times longer than filling them."""

        def allocate() -> None:
            with self._allocating, suppress(CheckpointError):  # the save that needs it will say so
                if self.memory is None:
                    self.memory = SharedMemory.allocate(size, lambda: not self._closed)

        if self.memory is None:
            threading.Thread(target=allocate, name="checkpoint-allocate", daemon=True).start()

    def fill(self, layout: Layout, tensors: Mapping[str, torch.Tensor], steady: set[int]) -> "DeviceCopy":
        """Tensors on a GPU whose storage is in `steady` are copied beside whatever it runs next."""
        with torch.inference_mode(False), torch.no_grad():
            self._arrange(layout)
            sources = [
                local_part(tensors[name]) if rows is None else local_part(tensors[name])[rows]
                for name, _, _, rows in layout.entries
            ]
            on_gpu = torch.cuda.is_initialized() and any(source.is_cuda for source in sources)
            if on_gpu:
                self._pin()
                return DeviceCopy(self._views, sources, steady)
            if sources:
                torch._foreach_copy_(self._views, sources)
            return DeviceCopy([], [], steady)

    def close(self) -> None:
        self._closed = True
        with self._allocating:
            self._free()

    def _free(self) -> None:
        if self._unpin:
            self._unpin()
        self.memory, self._layout, self._views, self._unpin = None, None, [], None

    def _arrange(self, layout: Layout) -> None:
        if layout is self._layout:
            return
        with self._allocating:
            if not self.suits(layout.size):
                self._free()
                self.memory = SharedMemory.allocate(layout.size)
        assert self.memory
        self._layout = None
        self.memory.view[: len(layout.header)] = layout.header
        self._views = [
            torch.frombuffer(self.memory.view, dtype=dtype, count=box.volume, offset=offset).view(box.shape)
            for (_, dtype, box, _), offset in zip(layout.entries, layout.offsets, strict=True)
        ]
        self._layout = layout

    def _pin(self) -> None:
        if self._unpin or not self.memory:
            return
        runtime: Any = torch.cuda.cudart()
        address = torch.frombuffer(self.memory.view, dtype=torch.uint8).data_ptr()
        portable = 1  # pinned for every device of this process
        if code := int(runtime.cudaHostRegister(address, self.memory.size, portable)):
            raise CheckpointError(f"Could not pin {self.memory.size / 1e6:,.0f} MB: CUDA error {code}")
        # Holds the memory, so that it is never unmapped while still registered.
        self._unpin = weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), self.memory)
        self._unpin.atexit = False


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
        value for owner in encoder.optimizers for slots in owner.state.values() for value in slots.values()
    ]
    return {
        local_part(tensor).untyped_storage().data_ptr()
        for tensor in tensors
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda and not tensor.is_sparse
    }
