"""What the kernel says of a process or its machine, which holds even when the process can say nothing."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

_WORKING_SHARE = 0.05
"""Of one core. Idle threads, ours included, stay well below."""
_ACTIVITY_EVERY_S = 2.0


class StopWatch:
    """Times how long a process has been stopped by a signal. One that a debugger holds does not count."""

    def __init__(self, pid: int) -> None:
        self._stat = Path(f"/proc/{pid}/stat")
        self._last_seen = b""
        self._since = time.monotonic()

    def seconds(self) -> float:
        try:
            state, *counters = self._stat.read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return 0.0
        # CPU time shows a process that ran between two looks, as a throttled one does.
        seen = b" ".join([state, *counters[10:12]])
        if state != b"T" or seen != self._last_seen:
            self._since = time.monotonic()
        self._last_seen = seen
        return time.monotonic() - self._since


class Activity:
    """Whether a process or any of its descendants computes, wants to, or waits for a disk."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._looked_at = self._cpu_s = 0.0
        self._working = True

    def is_working(self) -> bool:
        now = time.monotonic()
        if now - self._looked_at >= _ACTIVITY_EVERY_S:
            cpu_s, runnable = 0.0, False
            with suppress(psutil.Error):
                root = psutil.Process(self._pid)
                for process in (root, *root.children(recursive=True)):
                    cpu_s += sum(process.cpu_times()[:4])
                    runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            self._working = runnable or abs(cpu_s - self._cpu_s) > _WORKING_SHARE * (now - self._looked_at)
            self._looked_at, self._cpu_s = now, cpu_s
        return self._working


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, addresses in interfaces if any(each.address == address for each in addresses)), None
    )


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted."""
    counter = Path("/proc/vmstat").read_bytes().partition(b"\noom_kill ")[2]
    return int(counter.partition(b"\n")[0] or 0)
