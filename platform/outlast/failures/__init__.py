"""Whose fault a failure is, and whether to try again. Uses only the standard library."""

from outlast.failures.capturing import ExceptionRecord, capture
from outlast.failures.errors import ApplicationError, InfrastructureError
from outlast.failures.judging import Diagnosis, RankExit, judge
from outlast.failures.logs import explain, explain_file
from outlast.failures.retry import PROGRESS_WITHOUT_STEPS_S, FailureHistory, Retry, Stop, decide
from outlast.failures.verdicts import FailureClass, Verdict, verdict_for

__all__ = [
    "PROGRESS_WITHOUT_STEPS_S",
    "ApplicationError",
    "Diagnosis",
    "ExceptionRecord",
    "FailureClass",
    "FailureHistory",
    "InfrastructureError",
    "RankExit",
    "Retry",
    "Stop",
    "Verdict",
    "capture",
    "decide",
    "explain",
    "explain_file",
    "judge",
    "verdict_for",
]
