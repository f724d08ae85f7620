"""A trainer's account of its saves: which are in flight, which slot is free, and how many have failed."""

import logging
import threading
from concurrent.futures import Future
from typing import Any

from outlast_checkpoint import errors
from outlast_checkpoint.catalog import session_of
from outlast_checkpoint.errors import CheckpointError, SaveInterruptedError
from outlast_checkpoint.staging import Slot

logger = logging.getLogger("outlast_checkpoint")


class SaveFuture(Future[None]):
    def __init__(self, step: int, durable: bool, snapshot: str) -> None:
        super().__init__()
        self.step, self.durable, self.snapshot = step, durable, snapshot
        self.error: CheckpointError | None = None
        self.was_asked = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


class Ledger:
    def __init__(self) -> None:
        self.slots = [Slot(0), Slot(1)]
        self._in_flight: dict[str, SaveFuture] = {}
        self._order: list[str] = []
        """The snapshots made since the newest complete one, which must not be overwritten."""
        self._newest = self._session = ""
        self._failures: list[SaveFuture] = []
        self._last_durable: SaveFuture | None = None
        self._changed = threading.Condition()

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def free_slot(self) -> Slot | None:
        taken = {self._newest, *self._in_flight}
        free = [slot for slot in self.slots if not slot.snapshot or slot.snapshot not in taken]
        return max(free, key=lambda slot: slot.memory is not None, default=None)

    def wait_for_slot(self) -> Slot:
        with self._changed:
            slot = self._changed.wait_for(self.free_slot)
        assert slot
        return slot

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight)

    def begin(self, save: SaveFuture, slot: Slot) -> None:
        with self._changed:
            slot.snapshot = save.snapshot
            self._in_flight[save.snapshot] = save
            self._order = [
                *(snapshot for snapshot in self._order if snapshot in self._in_flight),
                save.snapshot,
            ]
            if save.durable:
                self._last_durable = save

    def note_restored(self, snapshot: str) -> None:
        with self._changed:
            self._newest, self._order = snapshot, []
            self._changed.notify_all()

    def enter_session(self, session: str) -> None:
        self._session = session

    def _counts(self, save: SaveFuture) -> bool:
        """Having lost a rank is no reason to give up once the group has been formed anew."""
        return session_of(save.snapshot) == self._session or not isinstance(save.error, SaveInterruptedError)

    def raise_if_failing(self, limit: int) -> None:
        with self._changed:
            for durable in (True, False):
                failures = [save for save in self._failures if save.durable == durable and self._counts(save)]
                if len(failures) >= limit and (error := failures[-1].error):
                    self._failures = []
                    for save in failures:
                        save.was_asked = True
                    raise type(error)(
                        f"{len(failures)} saves in a row have failed. The last: {error}"
                    ) from error

    def raise_if_last_was_lost(self) -> None:
        save = self._last_durable
        if save and save.error and not save.was_asked:
            save.was_asked = True
            raise type(save.error)(
                f"The last save, of step {save.step}, failed: {save.error}"
            ) from save.error

    def on_event(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "complete":
                self._complete(event["snapshot"])
            case "failed":
                self._fail(event["snapshot"], errors.from_json(event["error"]))
            case "finished":
                self._finish(event["snapshot"])
            case "warning":
                logger.warning("%s", event["message"])
            case "lost":
                for snapshot in list(self._in_flight):
                    self.abandon(snapshot, event["error"])

    def abandon(self, snapshot: str, error: CheckpointError) -> None:
        for slot in self.slots:
            if slot.snapshot == snapshot:
                slot.forfeit()
        self._fail(snapshot, error)
        self._finish(snapshot)

    def _fail(self, snapshot: str, error: CheckpointError) -> None:
        with self._changed:
            save = self._in_flight.get(snapshot)
            if save is None or save.error:
                return
            save.error = error
            self._failures.append(save)
        logger.error("Step %d was not saved: %s", save.step, error)
        save.set_exception(error)

    def _finish(self, snapshot: str) -> None:
        with self._changed:
            save = self._in_flight.pop(snapshot, None)
            if save and not save.error:
                self._failures = [failed for failed in self._failures if failed.durable and not save.durable]
                save.set_result(None)
            self._changed.notify_all()

    def _complete(self, snapshot: str) -> None:
        with self._changed:
            if snapshot in self._order:
                self._newest, self._order = snapshot, self._order[self._order.index(snapshot) + 1 :]
                self._changed.notify_all()
        # What an earlier trainer left in the keeper has just been freed, which makes room for a second slot.
        for slot, other in zip(self.slots, reversed(self.slots), strict=True):
            if slot.snapshot == snapshot and (memory := slot.memory):
                other.allocate_ahead(memory.size)
