"""Collectives that can be walked away from.

Nothing interrupts gloo's `wait()` or its constructor, and its destructor blocks on unfinished work. So on
the platform the main thread never calls them: it sleeps on the link's bell, which both finished work and a
new membership ring.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from outlast.trainer.link import Link
from outlast.training.errors import Interrupted

TIMEOUT = timedelta(days=1)
"""The supervisor judges hangs, with more to go on than a clock."""

_CPU = torch.device("cpu")
_GPU_POLL_S = 0.0001
_INLINE_BYTES = 256

Result = TypeVar("Result")
Pending = tuple[dist.Work, bool]
"""A collective under way, and whether it runs on a GPU."""


class Channel:
    """One generation's collectives for one purpose. Separate purposes cannot be matched up by mistake."""

    def __init__(
        self,
        name: str,
        open_store: Callable[[], dist.Store],
        *,
        rank: int,
        size: int,
        generation: int,
        link: Link | None,
        device: torch.device = _CPU,
    ) -> None:
        self.name, self.rank, self.size = name, rank, size
        self._generation, self._link = generation, link
        self._backends: dict[str, Any] = {}
        self._entered = 0
        self.store: dist.Store = self.call("connect", lambda: self._connect(open_store(), device))

    def _connect(self, store: dist.Store, device: torch.device) -> dist.Store:
        if self.size == 1:
            return store
        prefix = f"outlast/{self.name}"
        gloo = dist.ProcessGroupGloo(dist.PrefixStore(f"{prefix}/gloo", store), self.rank, self.size, TIMEOUT)
        self._backends["cpu"] = gloo
        if device.type == "cuda":
            torch.cuda.set_device(device)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            options.config.blocking = False  # Only then can a communicator be aborted while it connects.
            nccl = dist.ProcessGroupNCCL(
                dist.PrefixStore(f"{prefix}/nccl", store), self.rank, self.size, options
            )
            self._backends["cuda"] = nccl
            nccl.eager_connect_single_device(device)
        return store

    def sibling(self, name: str) -> "Channel":
        """The same ranks, for another purpose and small messages only."""
        return Channel(
            name,
            lambda: self.store,
            rank=self.rank,
            size=self.size,
            generation=self._generation,
            link=self._link,
        )

    def abandon(self) -> None:
        """Whatever is unfinished may still write to its tensors, so those must not be used again."""
        if nccl := self._backends.get("cuda"):
            nccl.abort()
        threading.Thread(target=self._backends.clear, name="outlast-abandon", daemon=True).start()
        if self._link:
            self._link.vitals.entered.pop(self.name, None)

    # Each of these starts a collective. `finish` waits for it.

    def all_reduce(self, tensor: torch.Tensor) -> list[Pending]:
        return self._start(tensor, lambda backend: backend.allreduce([tensor]))

    def broadcast(self, tensor: torch.Tensor, source: int) -> list[Pending]:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start(tensor, lambda backend: backend.broadcast([tensor], options))

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> list[Pending]:
        if self.size == 1:
            whole.view_as(part).copy_(part)
        return self._start(part, lambda backend: backend._allgather_base(whole, part))

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, receive_sizes: list[int], send_sizes: list[int]
    ) -> list[Pending]:
        if self.size == 1:
            received.copy_(sent)
        return self._start(
            sent, lambda backend: backend.alltoall_base(received, sent, receive_sizes, send_sizes)
        )

    def _start(self, tensor: torch.Tensor, collective: Callable[[Any], dist.Work]) -> list[Pending]:
        if self.size == 1:
            return []
        with self.as_interruption():
            return [(collective(self._backends[tensor.device.type]), tensor.is_cuda)]

    def finish(self, operation: str, pending: Sequence[Pending]) -> None:
        with self._waiting(operation):
            # The last is usually the last to finish, and then one sleep serves for all.
            for work, on_gpu in reversed(pending):
                if self._link and on_gpu:
                    self.poll(work.is_completed, _GPU_POLL_S)
                elif self._link and not work.is_completed():
                    self._sleep_until(work.get_future())
                work.wait()

    def exchange(self, value: Any, operation: str = "exchange") -> list[Any]:
        """Every rank's JSON value, by rank."""
        text = json.dumps(value).encode()
        rows = self._gather_bytes(len(text).to_bytes(8) + text[:_INLINE_BYTES], 8 + _INLINE_BYTES, operation)
        lengths = [int.from_bytes(row[:8]) for row in rows]
        if max(lengths) > _INLINE_BYTES:
            texts = self._gather_bytes(text, max(lengths), operation)
        else:
            texts = [row[8:] for row in rows]
        return [json.loads(each[:length]) for each, length in zip(texts, lengths, strict=True)]

    def _gather_bytes(self, data: bytes, width: int, operation: str) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data.ljust(width)), dtype=torch.uint8)
        rows = mine.new_empty(self.size * width)
        self.finish(operation, self.all_gather(rows, mine))
        return [row.tobytes() for row in rows.numpy().reshape(self.size, width)]

    def vote(self, word: int, operation: str = "vote") -> int:
        """The bitwise or of every rank's word. Whoever gets an answer knows that all have asked."""
        ballot = torch.tensor([word], device=_CPU)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.BOR  # type: ignore[assignment]
        self.finish(operation, self._start(ballot, lambda backend: backend.allreduce([ballot], options)))
        return int(ballot)

    def call(self, operation: str, function: Callable[[], Result]) -> Result:
        """Run something that blocks on other ranks."""
        if self._link is None:
            return function()
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name=f"outlast-{operation}", daemon=True).start()
        with self._waiting(operation):
            self._sleep_until(future)
            return future.result()

    def await_future(self, future: Future[Result]) -> Result:
        """Wait for work that other ranks share in. Its own errors pass through."""
        if self._link:
            self._sleep_until(future)
        return future.result()

    def check(self) -> None:
        if self._link and self._link.membership and self._link.membership.generation > self._generation:
            raise Interrupted

    def _sleep_until(self, future: Any) -> None:
        assert self._link
        bell = self._link.bell
        future.add_done_callback(lambda _: bell.put(None))
        while not future.done():
            self.check()
            bell.get()

    def poll(self, finished: Callable[[], bool], every_s: float) -> None:
        while not finished():
            self.check()
            time.sleep(every_s)

    @contextmanager
    def _waiting(self, operation: str) -> Iterator[None]:
        if self._link is None:
            yield
            return
        vitals = self._link.vitals
        self._entered += 1
        vitals.entered[self.name] = self._entered
        vitals.waiting = (self.name, operation, time.monotonic())
        try:
            with self.as_interruption():
                yield
        finally:
            vitals.waiting = None
            vitals.advance()

    @contextmanager
    def as_interruption(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Without a supervisor nobody will regroup, and the launcher should see the real error.
            if self._link is None or not _is_about_peers(error):
                raise
            raise Interrupted(str(error)) from error


def _is_about_peers(error: RuntimeError) -> bool:
    """As against this process's own trouble, such as a device assert that a collective brought to light."""
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
