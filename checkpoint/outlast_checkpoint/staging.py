"""The copy into shared memory, which is all of a save that the training loop waits for."""

import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from outlast_checkpoint.copying import DeviceCopy, copy_on_cpu
from outlast_checkpoint.errors import CheckpointError
from outlast_checkpoint.layout import Layout
from outlast_checkpoint.memory import SharedMemory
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
        self._closed = self._is_forfeited = False

    def suits(self, size: int) -> bool:
        return self.memory is not None and not self._is_forfeited and self.memory.suits(size)

    def forfeit(self) -> None:
        """The next save takes new memory: a keeper that only seemed lost may yet hash and commit this."""
        self._is_forfeited = True

    def allocate_ahead(self, size: int) -> None:
        """Claiming pages takes several times longer than filling them."""

        def allocate() -> None:
            with self._allocating, suppress(CheckpointError):  # the save that needs it will say so
                if self.memory is None:
                    self.memory = SharedMemory.allocate(size, lambda: not self._closed)

        if self.memory is None:
            threading.Thread(target=allocate, name="checkpoint-allocate", daemon=True).start()

    def fill(self, layout: Layout, tensors: Mapping[str, torch.Tensor], steady: set[int]) -> DeviceCopy:
        """Tensors on a GPU whose storage is in `steady` are copied beside whatever it runs next."""
        with torch.inference_mode(False), torch.no_grad():
            self._arrange(layout)
            sources = [
                local_part(tensors[name]) if index is None else local_part(tensors[name])[index]
                for name, _, _, index in layout.entries
            ]
            on_gpu = torch.cuda.is_initialized() and any(source.is_cuda for source in sources)
            if on_gpu:
                self._pin()
                return DeviceCopy(self._views, sources, steady)
            copy_on_cpu(self._views, sources, layout.size)
            return DeviceCopy([], [], steady)

    def close(self) -> None:
        self._closed = True
        with self._allocating:
            self._free()

    def _free(self) -> None:
        if self._unpin:
            self._unpin()
        self.memory, self._layout, self._views, self._unpin = None, None, [], None
        self._is_forfeited = False

    def _arrange(self, layout: Layout) -> None:
        if layout is self._layout and self.suits(layout.size):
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
