"""What is wrong with a spec, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Problem:
    key: str
    """Dotted, as in `workers.min`; empty when it concerns the whole file."""
    message: str
    """What is wrong and how to fix it."""
    line: int | None = None


class SpecError(ValueError):
    """A job cannot be submitted as written. For each problem the message gives file, line, key and fix."""

    def __init__(self, problems: Iterable[Problem], file: Path | None = None) -> None:
        self.problems = sorted(problems, key=lambda problem: problem.line or 0)
        self.file = file
        super().__init__(self.problems, file)

    def __str__(self) -> str:
        return "\n".join(self._describe(problem) for problem in self.problems)

    def _describe(self, problem: Problem) -> str:
        place = f"{self.file}, line {problem.line}" if self.file and problem.line else self.file
        return ": ".join(str(part) for part in (place, problem.key, problem.message) if part)


class InvalidKey(ValueError):
    """Raised while validating a mapping, to blame one of its keys rather than all of it."""

    def __init__(self, key: str, reason: str, shown_as: str | None = None) -> None:
        self.key, self.reason = key, reason
        self.shown_as = key if shown_as is None else shown_as
        super().__init__(f"{self.shown_as}: {reason}")
