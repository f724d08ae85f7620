"""Tells a log's lines apart: who wrote each, and whether it can be evidence at all."""

import re
from collections.abc import Iterator
from typing import TextIO

LONGEST_LINE = 4_000

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b]*+(?:\x07|\x1b\\)?)|[\x00\x08\ufeff]")
_PREFIX = re.compile(
    r"""
    \[(?:rank|default|worker|trainer)[ _]?(\d+)\]:?[ ]?   # torch, torchrun --tee
    | \[\d+,(\d+)\]<std\w+>:                              # mpirun --tag-output
    | \((?:[\w.:-]+[ ])?pid=(\d+)[^)]*+\)[ ]?             # Ray
    | [ ]{0,4}(\d{1,5}):(?:[ ]|$)                         # srun --label
    | ([a-z][\w.-]*\d|\d+(?:\.\d+){3}):(?:[ ]|$)          # pdsh
    | ([a-z][\w.-]*\d)[ ]+\|[ ]?                          # docker compose
    | \[pod/([^\]]++)\][ ]                                # kubectl logs --prefix
    | \d{4}-\d\d-\d\dT[\d:.]++(?:Z|[+-][\d:]{4,5})[ ](?:std\w+[ ][FP][ ])?   # a container's timestamps
    | [ ]++[|+][ ]                                        # an exception group's margin
    """,
    re.VERBOSE,
)
TRACEBACK_START = re.compile(r"Traceback \(most recent call last\)")
FRAME = re.compile(r'\s*+File "([^"]*+)", line \d')
CHAINED = re.compile(r"The above exception was the direct (cause)|During handling of the above exception")
NOT_FATAL = re.compile(r"Exception ignored (?:in|on)|--- Logging error ---")
_ERROR_NAME = r"[A-Z]\w*?(?:Error|Exception)|KeyboardInterrupt|StopIteration|Exception(?=: )"
_NAMED_EXCEPTION = re.compile(rf"(?<![\w./'\"])(?:\w++\.)*+({_ERROR_NAME})(?:\((\w++)\))?(?:: ?(.*)|$)")
_ANY_EXCEPTION = re.compile(r"(?:[\w<>]++\.)*+([A-Za-z_]\w*+)(?:\((\w++)\))?(?:: ?(.*)|$)")
CODE = re.compile(
    r"""\s*+(?:[│╭╰❱]|frame[ ]\#\d|Exception[ ]raised[ ]from|\#[ ]|[\^~]++\s*+$|-++>[ ]\d)
    | \s++(?:(?:raise|assert|return|if|elif|with|for|while|def|except|await|yield|import|from)[ ]
            |[\w.\[\], ]{1,100}?[ ][-+]?=[ ]|[\w.]++\()""",
    re.VERBOSE,
)
CARRIES_ON = re.compile(
    r"retrying|will retry|retry loop|retry(?: attempt)? (?:in|#?\d)|trying again|skipping|falling back"
    r"|fall back|ignoring|continuing|resuming|recovered|succeeded|non-?fatal|backing off|reconnecting"
)
ASIDE = re.compile(r"[Ww]arning:|(?<![=\w])(?:WARNING|INFO|DEBUG|(?<!NCCL )WARN)\b|^\[?[WI]\d{3,4} ")
_COUNTER = re.compile(
    r"\b(?:global_step|step|iter|iteration|epoch|batch|loss)\b['\"]?[ :=\[]++(\d[\d.]*+)|\| *+(\d++)/\d++ \["
)
_NOT_A_NEW_STEP = re.compile(r" (?:error|fail|fatal|exception|wandb:|last |sav|checkpoint|resum|at step)")


def counters_in(lowered: str) -> list[tuple[str, str]]:
    """The numbers by which a line reports progress; none if it is another sort of line."""
    counters = _COUNTER.findall(lowered)
    return [] if counters and _NOT_A_NEW_STEP.search(" " + lowered.replace("[", " ")) else counters


def find_exception(text: str) -> re.Match[str] | None:
    """An exception anywhere in a line: its class, the class that it wraps as in Ray's, and its message."""
    may_hold_one = "Error" in text or "Exception" in text or "Interrupt" in text or "StopIteration" in text
    return _NAMED_EXCEPTION.search(text) if may_hold_one else None


def exception_ending_traceback(text: str) -> re.Match[str] | None:
    if CODE.match(text):
        return None
    if named := _NAMED_EXCEPTION.match(text.lstrip()):
        return named
    # Any class can be raised, but other output can cut in, so the name must look like a class.
    other = _ANY_EXCEPTION.match(text)
    is_class = other and (re.match(r"[A-Z]++[a-z]++[A-Z]", other[1]) or "." in text[: other.start(1)])
    return other if is_class else None


def read_lines(stream: TextIO) -> Iterator[str]:
    """Lines of bounded length. A longer one keeps both ends, since an error may follow a run of dots."""
    while line := stream.readline(LONGEST_LINE):
        yield line.rstrip("\n")
        rest, tail = line, ""
        while rest and not rest.endswith("\n"):
            rest = stream.readline(2**20)
            tail = (tail + rest)[-LONGEST_LINE:]
        if tail.strip():
            yield tail.rstrip("\n")


def split_writer(line: str) -> tuple[str, str]:
    """Who wrote a line (empty if it does not say), and its text without colours or prefixes."""
    if not line.isprintable():
        line = _ESCAPES.sub("", line)
    writer, at = "", 0
    while prefix := _PREFIX.match(line, at):
        writer = prefix[prefix.lastindex] if prefix.lastindex else writer
        at = prefix.end()
    return writer, line[at:].rstrip()
