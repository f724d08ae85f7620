"""The verdict on a replica that has ended."""

from dataclasses import replace

from outlast.failures import FailureClass, RankExit, Verdict, judge, verdict_for
from outlast.inference.serving.messages import Ended

_CRASH_MARKS = ("Fatal Python error", "*** SIG")
"""Python's and Ray's handlers print these as native code crashes."""
_LAST_LINES = 80


def diagnose(ended: Ended, hang_s: float) -> tuple[Verdict, str]:
    """With the traceback or the stacks, if there are any."""
    last_lines = "\n".join(ended.log_tail.splitlines()[-_LAST_LINES:])
    if ended.exception:
        diagnosis = judge([RankExit(None, "", 0.0, 1, ended.exception, "")])
        verdict = diagnosis.verdict
        if ended.how == "health":
            verdict = replace(verdict, evidence=f"its health check failed: {verdict.evidence}")
        return verdict, ended.exception["traceback"]
    if ended.how == "frozen":
        return verdict_for("frozen", "its process has been stopped"), ""
    if ended.how == "hung":
        advice = "Its stack shows where it was. If it was only slow, raise `service.request_timeout`."
        evidence = f"one call of the model has run for over {hang_s:g} s"
        return Verdict(FailureClass.AMBIGUOUS, "hang", evidence, advice), _stack_of_the_model(ended.log_tail)
    # The raylet is its parent, and so only the log can tell how it ended.
    if ended.oom_killed:
        return verdict_for("host_oom", "the kernel killed it when memory ran out"), ""
    if any(mark in last_lines for mark in _CRASH_MARKS):
        return verdict_for("crashed", "its process crashed in native code"), last_lines
    return verdict_for("killed", "its process ended without a word"), ""


def _stack_of_the_model(log: str) -> str:
    stacks = log.split("\n\n")
    return next(
        (stack[stack.rfind("hread 0x") - 1 :] for stack in stacks[::-1] if "run_plainly" in stack), ""
    )
