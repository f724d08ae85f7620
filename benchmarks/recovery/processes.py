"""Signals for whole families of the processes that the benchmark started."""

import contextlib
import signal

import psutil


def family(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def signal_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_family(pid: int) -> None:
    # Frozen first, so that none of them can start another.
    signal_all(family(pid), signal.SIGSTOP)
    signal_all(family(pid), signal.SIGKILL)
