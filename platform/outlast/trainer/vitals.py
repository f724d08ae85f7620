"""Where a trainer stands, read from beside its main thread: the evidence from which hangs are judged."""

import json
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from outlast.trainer.messages import Pulse, Wait
from outlast.trainer.named_waits import named_waits

_COMPILERS = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/utils/cpp_extension.py",
)
_WARM_AFTER_COLLECTIVES = 20
_STALL_WORTH_A_LOOK_S = 0.9


class Vitals:
    """The loop writes the public fields. For any other script, its collectives are the only sign of life."""

    def __init__(self) -> None:
        self.advanced_at = time.monotonic()
        self.entered: dict[str, int] = {}
        self.waiting: tuple[str, str, float] | None = None
        """The loop's group and operation, and since when."""
        self._excuses = 0
        self.steps_done: int | None = None
        self._own_entered: dict[str, int] = {}

    def advance(self) -> None:
        self.advanced_at = time.monotonic()

    @contextmanager
    def excused(self) -> Iterator[None]:
        self._excuses += 1
        try:
            yield
        finally:
            self.advance()
            self._excuses -= 1

    def read(self) -> Pulse:
        own_entered = own_collectives_entered()
        if own_entered != self._own_entered:
            self._own_entered = own_entered
            self.advance()
        if self.steps_done is None:
            warmed_up = sum(own_entered.values()) > _WARM_AFTER_COLLECTIVES
        else:
            warmed_up = self.steps_done >= 2
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        excused = self._excuses > 0 or _is_compiling(frame)
        if excused:
            self.advance()
        now = time.monotonic()
        pulse = Pulse(
            stalled_s=now - self.advanced_at,
            entered={**own_entered, **self.entered},
            excused=excused,
            warmed_up=warmed_up,
        )
        if pulse.stalled_s < _STALL_WORTH_A_LOOK_S:
            return pulse
        pulse.stack = _format_stack(frame)
        if waiting := self.waiting:
            group, operation, since = waiting
            pulse.wait = Wait(group, pulse.entered.get(group, 0), operation, now - since)
        else:
            pulse.wait = _oldest_own_collective() or named_waits.oldest()
            pulse.in_own_collective = pulse.wait is not None
        return pulse


def own_collectives_entered() -> dict[str, int]:
    """How many collectives the script has started in each of torch's process groups."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    entered = {"named": named_waits.submitted} if named_waits.submitted else {}
    for group, name in list(world.pg_names.items()) if world else []:
        try:
            backends = {each.name(): each for each in map(group._get_backend, group._device_types)}
            entered[name] = sum(backend._get_sequence_number_for_group() for backend in backends.values())
        except RuntimeError:  # Only gloo, NCCL and UCC count.
            continue
    return entered


def _oldest_own_collective() -> Wait | None:
    c10d = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    unfinished: list[dict[str, Any]] = []
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(c10d, recorder, None):
            entries = json.loads(dump(includeCollectives=True, onlyActive=True)).get("entries", [])
            # The loop's own groups have no name in torch.
            unfinished += [entry for entry in entries if not entry["retired"] and entry["process_group"][0]]
    if not unfinished:
        return None
    oldest = min(unfinished, key=lambda entry: entry["time_created_ns"])
    return Wait(
        group="point-to-point" if oldest["is_p2p"] else oldest["process_group"][0],
        sequence=oldest["collective_seq_id"],
        operation=oldest["profiling_name"].partition(":")[2],
        seconds=time.time() - oldest["time_created_ns"] / 1e9,
    )


def _is_compiling(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.endswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None


def _format_stack(frame: FrameType | None) -> str:
    """The script's own frames and what they called, without the platform's above and below."""
    frames = list(traceback.extract_stack(frame)) if frame else []
    ours = __file__.removesuffix("trainer/vitals.py")
    shown = [entry for entry in frames if not entry.filename.startswith((ours, "<"))]
    return "".join(traceback.format_list(shown[-20:]))
