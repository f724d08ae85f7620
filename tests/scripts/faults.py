"""Faults that a script under test brings on itself, and the trace that it leaves. Plans come in $PLAN."""

import json
import os
import signal
import time
from pathlib import Path

PLAN = json.loads(os.environ.get("PLAN", "{}"))
OUT = Path(PLAN["out"])


def trace(event, **fields):
    with open(OUT / "trace.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields}) + "\n")


def dawdle(step):
    if "pace" in PLAN and not (OUT / "hurry").exists():
        is_slow = (OUT / f"slow-{os.getpid()}").exists()
        time.sleep(PLAN["pace"] * (4 if is_slow else 1) * max(1, (60 / (PLAN["steps"] - step)) ** 1.5))


def due(place, step, rank):
    """The planned faults for this place. Each fires once in the whole job, unless it says `always`."""
    for number, fault in enumerate(PLAN.get("faults", [])):
        if fault["at"] != place or fault.get("step", step) != step or fault.get("rank", rank) != rank:
            continue
        if "after" in fault and not (OUT / f"fired-{fault['after']}").exists():
            continue
        try:
            (OUT / f"fired-{number}").touch(exist_ok=fault.get("always", False))
        except FileExistsError:
            continue
        trace("fault", number=number, step=step, rank=rank)
        yield fault


def strike(place, step, rank, **actions):
    """`actions` are the faults that only the script knows how to cause."""
    for fault in due(place, step, rank):
        what = fault.get("do", "SIGKILL")
        if what in actions:
            actions[what]()
        elif what == "sleep":
            time.sleep(fault["seconds"])
        elif what == "wait":
            while not (OUT / fault["for"]).exists():
                time.sleep(0.01)
        elif what == "bug":
            raise KeyError("a bug in the script")
        else:
            os.kill(os.getpid(), getattr(signal, what))
