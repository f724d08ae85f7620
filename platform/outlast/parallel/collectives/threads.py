"""Whether any thread of this process could still submit a collective, judged from where each one stands."""

import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), "<frozen")
_OUR_PACKAGES = ("outlast", "outlast_checkpoint")
_NEVER_WAKE_THE_SCRIPT = ("outlast-collectives", "outlast-link")


def are_all_stuck(waiting: Collection[int], submitters: Collection[int]) -> bool:
    """`waiting` are the threads in `wait()`. In doubt the answer is no, since yes can stop the job."""
    frames = sys._current_frames()
    is_parked = is_serving = False
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if thread.ident in waiting or thread.name.startswith(_NEVER_WAKE_THE_SCRIPT):
            continue
        if frame is None:
            if thread.daemon:  # One of torch's, which has once called into Python.
                continue
            return False
        if _is_idle_in_pool(frame):
            continue
        may_submit = not thread.daemon or thread.ident in submitters or _runs_script(frame)
        if _waits_for_another_thread(frame):
            is_parked |= may_submit
        elif may_submit:
            return False
        else:
            is_serving = True
    # A library's background thread submits nothing, but may wake a thread that does.
    return not (is_parked and is_serving)


def _is_idle_in_pool(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == "concurrent.futures.thread" and frame.f_code.co_name == "_worker"
    )


def _waits_for_another_thread(frame: FrameType) -> bool:
    return (
        frame.f_code.co_filename == threading.__file__
        and frame.f_code.co_name in ("wait", "join", "_wait_for_tstate_lock")
        and frame.f_locals.get("timeout") in (None, -1)
    )


def _runs_script(innermost: FrameType) -> bool:
    return any(
        not frame.f_code.co_filename.startswith(_LIBRARIES)
        and "site-packages" not in Path(frame.f_code.co_filename).parts
        and frame.f_globals.get("__name__", "").partition(".")[0] not in _OUR_PACKAGES
        for frame, _ in traceback.walk_stack(innermost)
    )
