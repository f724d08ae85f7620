"""Whether to try again after a failure, and when."""

from dataclasses import dataclass

from outlast.failures.verdicts import FailureClass, Verdict

PROGRESS_WITHOUT_STEPS_S = 600.0
"""How long a script that reports no steps must run for that to count as progress."""

_AMBIGUOUS_IN_A_ROW_TO_STOP = 3
_IMMEDIATE_RECOVERIES = 2
"""One failure, and a second that strikes while the job recovers from it."""
_LONGEST_BACKOFF_S = 120.0


@dataclass(frozen=True)
class FailureHistory:
    in_a_row: int = 0
    """Failures since the job last made progress."""
    ambiguous_in_a_row: int = 0
    """The ambiguous ones among them."""
    ambiguous_for_life: int = 0

    def after_progress(self) -> "FailureHistory":
        return FailureHistory(ambiguous_for_life=self.ambiguous_for_life)


@dataclass(frozen=True)
class Retry:
    delay_s: float


@dataclass(frozen=True)
class Stop:
    reason: str
    """Why the job was not retried, as a sentence."""


def decide(
    history: FailureHistory,
    verdict: Verdict,
    *,
    max_retries: int,
    backoff_s: float,
    reports_steps: bool,
    jitter: float,
) -> tuple[FailureHistory, Retry | Stop]:
    """The history with this failure in it, and what to do. `jitter` is a random number from 0 to 1."""
    is_ambiguous = verdict.failure_class is FailureClass.AMBIGUOUS
    history = FailureHistory(
        history.in_a_row + 1,
        history.ambiguous_in_a_row + is_ambiguous,
        history.ambiguous_for_life + is_ambiguous,
    )
    progress = "a new step" if reports_steps else "ten minutes of running"
    if verdict.failure_class is FailureClass.APPLICATION:
        reason = "The cause is in the job's code or settings, so it would fail the same way again."
    elif is_ambiguous and history.ambiguous_in_a_row >= _AMBIGUOUS_IN_A_ROW_TO_STOP:
        reason = (
            f"It failed {history.ambiguous_in_a_row} times in a row with no clear cause and without "
            f"{progress} in between, which points to the job rather than the machines."
        )
    elif max_retries == 0:
        reason = "retry.max is 0, which allows no retries."
    elif history.in_a_row > max_retries:
        reason = (
            f"It failed {history.in_a_row} times in a row without {progress} in between, "
            f"and retry.max is {max_retries}."
        )
    elif is_ambiguous and not reports_steps and history.ambiguous_for_life > max_retries:
        reason = (
            f"It has failed {history.ambiguous_for_life} times with no clear cause, and retry.max is "
            f"{max_retries}. The script reports no steps, so nothing shows that it gets further each time."
        )
    else:
        return history, Retry(_delay_s(history.in_a_row, backoff_s, jitter))
    return history, Stop(reason)


def _delay_s(in_a_row: int, backoff_s: float, jitter: float) -> float:
    if in_a_row <= _IMMEDIATE_RECOVERIES:
        return 0.0
    return backoff_after(in_a_row - _IMMEDIATE_RECOVERIES - 1, backoff_s, jitter)


def backoff_after(earlier_waits: int, first_s: float, jitter: float) -> float:
    return min(first_s * 2 ** min(earlier_waits, 32), max(first_s, _LONGEST_BACKOFF_S)) * (1 + jitter / 4)
