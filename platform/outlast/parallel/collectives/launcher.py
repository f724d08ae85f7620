"""Starts collectives strictly in the order given, on communicators that nothing else uses."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from outlast.parallel.collectives.errors import Fault
from outlast.parallel.collectives.handle import Handle

_TRANSFER_TIMEOUT = timedelta(minutes=30)
_DRAIN_S = 2.0

_Key = tuple[Sequence[int], str]


class Launcher:
    """The script's own groups are left alone, since its plain calls on them would interleave with ours."""

    def __init__(self, store: Any, rank: int, on_fault: Callable[[Fault], None]) -> None:
        self._store, self._rank, self._on_fault = store, rank, on_fault
        self._has_nccl = "nccl" in dist.get_backend_config()
        self._backends: dict[_Key, Any] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._due: deque[tuple[Handle, Sequence[int]]] = deque()
        self._connecting = False
        self._fault: Fault | None = None
        self._lock = threading.RLock()

    def start(self, handle: Handle, members: Sequence[int]) -> None:
        with self._lock:
            self._due.append((handle, members))
            self._launch_due()

    def stop(self, fault: Fault) -> None:
        with self._lock:
            self._fault = self._fault or fault
            self._launch_due()

    def _launch_due(self) -> None:
        while self._due and (self._fault or not self._connecting):
            handle, members = self._due[0]
            if self._fault or (operation := handle._operation) is None:
                self._due.popleft()
                handle._decide([], self._fault)
                continue
            key = members, operation.device.type
            if key not in self._backends:
                # Connecting waits for the others, and this thread must stay free to hear that one has died.
                self._connecting = True
                arguments = key, operation.device
                name = "outlast-collectives-connect"
                threading.Thread(target=self._connect, args=arguments, name=name, daemon=True).start()
                return
            try:
                works = self._launch(handle, self._backends[key])
            except Exception as error:
                self._fail(f"start {handle._label}", error)
            else:
                self._due.popleft()
                handle._decide(works)

    def _launch(self, handle: Handle, backend: Any) -> list[dist.Work]:
        operation = handle._operation
        assert operation
        if handle._inputs_ready is None:
            return operation.launch(backend)
        if operation.device not in self._streams:
            self._streams[operation.device] = torch.cuda.Stream(operation.device)
        # The backend follows this thread's stream, and that follows the submitter's as it was then.
        with torch.cuda.stream(stream := self._streams[operation.device]), torch.inference_mode():
            stream.wait_event(handle._inputs_ready)
            return operation.launch(backend)

    def _connect(self, key: _Key, device: torch.device) -> None:
        members = key[0]
        try:
            # A store's client serves one thread at a time, and this waits in it.
            store = dist.PrefixStore(str(key), self._store.clone())
            place = store, members.index(self._rank), len(members)
            if device.type == "cuda" and self._has_nccl:
                torch.cuda.set_device(device)
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _TRANSFER_TIMEOUT
                backend: Any = dist.ProcessGroupNCCL(*place, options)
                backend.eager_connect_single_device(device)
            else:
                backend = dist.ProcessGroupGloo(*place, _TRANSFER_TIMEOUT)
        except Exception as error:
            with self._lock:
                self._connecting = False
                self._fail("connect to its group", error)
            return
        with self._lock:
            self._backends[key], self._connecting = backend, False
            self._launch_due()

    def _fail(self, what: str, error: Exception) -> None:
        if self._fault is None:
            self._fault = Fault("broken", f"Rank {self._rank} could not {what}: {error}")
            self._on_fault(self._fault)
        self._launch_due()

    def close(self, handles: Sequence[Handle], has_lost_peer: bool) -> None:
        """Give what has started a moment to finish, since the other members are in it too."""
        deadline = time.monotonic() + _DRAIN_S
        while (is_busy := any(each._is_running() for each in handles)) or self._connecting:
            if time.monotonic() > deadline:
                break
            time.sleep(0.002)
        with self._lock:
            backends, self._backends = list(self._backends.values()), {}
        for backend in backends:
            if backend.name() == "nccl":
                backend.abort() if is_busy or has_lost_peer else backend.shutdown()
            elif is_busy:
                # Gloo's destructor would wait for the transfer, even as the interpreter exits.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
