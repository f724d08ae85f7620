"""One submitted collective, from its submission to its result."""

import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from outlast.parallel.collectives.errors import Fault
from outlast.parallel.collectives.operations import Operation
from outlast.trainer.named_waits import named_waits


class Handle:
    """What a submission returns. The block keeps its tensors alive until it has been waited for."""

    def __init__(self, label: str, operation: Operation | None, result: Any, books: "Books") -> None:
        self._label, self._operation, self._result, self._books = label, operation, result, books
        self._ticket = 0
        self._key: object = None
        self._works: list[dist.Work] = []
        self._fault: Fault | None = None
        self._gate = threading.Lock()
        """Held until it has started or failed. A fifth of the cost of an Event."""
        self._gate.acquire()
        self._is_decided = False
        self._finishing = threading.Lock()
        self._inputs_ready = self._output_ready = None
        if operation and operation.device.type == "cuda":
            self._inputs_ready = torch.cuda.current_stream(operation.device).record_event()

    def __repr__(self) -> str:
        return f"<Handle of {self._label}>"

    def wait(self) -> Any:
        """Return the output once it is complete. On a GPU, it is the current stream that waits for that."""
        thread = threading.get_ident()
        named_waits.waiting[thread] = (self._label, since := time.monotonic())
        self._books.waiting[thread] = (self._ticket, since)
        try:
            with self._gate:
                pass
            with self._finishing:
                self._finish()
        finally:
            del named_waits.waiting[thread], self._books.waiting[thread]
        self._books.claim(self)
        if self._fault:
            self._books.told.add(thread)
            raise self._fault.as_error()
        return self._result

    def is_completed(self) -> bool:
        """Whether the output is complete, without waiting. Raises what `wait` would."""
        if not self._is_decided or self._is_running():
            return False
        self.wait()
        return True

    def _is_running(self) -> bool:
        return not all(work.is_completed() for work in self._works)

    def _decide(self, works: list[dist.Work], fault: Fault | None = None) -> None:
        self._works, self._fault, self._is_decided = works, fault, True
        self._gate.release()

    def _finish(self) -> None:
        operation = self._operation
        if self._output_ready:
            self._output_ready.wait(torch.cuda.current_stream(self._output_ready.device))
        if self._fault or operation is None:
            return
        try:
            for work in self._works:
                work.wait()
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            self._fault = self._books.fault or Fault("lost", f"{self._label} was cut off")
            self._books.claim(self)
            # The backend's own words may name a fault in the hardware.
            raise self._fault.as_error() from error
        if operation.afterwards:
            with torch.inference_mode():  # The one mode in which any tensor may be written.
                while operation.afterwards:
                    operation.afterwards.pop()()
        if self._inputs_ready:
            stream = torch.cuda.current_stream(operation.device)
            for tensor in operation.scratch:
                tensor.record_stream(stream)
            self._output_ready = stream.record_event()
        self._operation, self._works = None, []


class Books:
    """What a session knows of its handles."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.told: set[int] = set()
        """The threads in which the fault has been raised."""
        self.unclaimed: dict[Handle, object] = {}
        """Not yet waited for, oldest first, each with its block."""
        self.senders: dict[object, tuple[Handle, int]] = {}
        """The newest unclaimed handle of each name and group, and the thread that submitted it."""
        self.lock = threading.Lock()
        self.waiting: dict[int, tuple[int, float]] = {}
        """For each thread in `wait`, the ticket and since when."""

    def claim(self, handle: Handle) -> None:
        with self.lock:
            self.unclaimed.pop(handle, None)
            if self.senders.get(handle._key, (None,))[0] is handle:
                del self.senders[handle._key]
