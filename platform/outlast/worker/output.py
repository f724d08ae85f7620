"""A trainer's output, cut into lines."""

import time
from collections import deque

LONGEST_LINE_BYTES = 1 << 16
_TAIL_LINES = 300
_PROGRESS_BAR_EVERY_S = 5.0


class Lines:
    def __init__(self) -> None:
        self._unfinished = b""
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._bar_shown_at = time.monotonic()

    def feed(self, data: bytes) -> list[str]:
        *finished, self._unfinished = (self._unfinished + data).split(b"\n")
        # A progress bar redraws itself after a carriage return, and may never end its line.
        drawn, redraws, current = self._unfinished.removesuffix(b"\r").rpartition(b"\r")
        if redraws:
            self._unfinished = self._unfinished[len(drawn) + 1 :]
            if drawn and time.monotonic() - self._bar_shown_at > _PROGRESS_BAR_EVERY_S:
                self._bar_shown_at = time.monotonic()
                finished.append(drawn)
        if len(current) > LONGEST_LINE_BYTES:
            finished.append(self._unfinished)
            self._unfinished = b""
        lines = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in finished]
        self._tail.extend(lines)
        return lines

    def flush(self) -> list[str]:
        return self.feed(b"\n") if self._unfinished else []

    @property
    def tail(self) -> str:
        return "\n".join(self._tail)
