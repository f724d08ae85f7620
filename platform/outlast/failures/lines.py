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
FRAME = re.compile(r'\s*+File "[^"]*+", line \d')
CHAINED = re.compile(r"\s*+(?:The above exception was the direct (cause)|During handling of the above exception)")
NOT_FATAL = re.compile(r"Exception ignored (?:in|on)|--- Logging error ---")
_ERROR_NAME = r"(?:[A-Z]\w*)?(?:Error|Exception)|KeyboardInterrupt|StopIteration"
NAMED_EXCEPTION = re.compile(rf"(?<![\w./'\"])(?:\w++\.)*+({_ERROR_NAME})(?:\((\w++)\))?(?:: ?(.*)|$)")
ANY_EXCEPTION = re.compile(r"\s*+(?:[\w<>]++\.)*+([A-Za-z_]\w*+)(?:\((\w++)\))?(?:: ?(.*)|$)")
CODE = re.compile(
    r"""\s*+(?:[│╭╰❱]|frame[ ]\#\d|Exception[ ]raised[ ]from|\#[ ]|[\^~]++\s*+$|-+>[ ]\d)
    | \s++(?:(?:raise|assert|return|if|elif|with|for|while|def|except|await|yield|import|from)[ ]
            |[\w.\[\], ]+?[ ][-+]?=[ ]|[\w.]++\()""",
    re.VERBOSE,
)
# These three read lower-case text.
PROGRESS = re.compile(
    r"\b(?:step|iter|iteration|epoch|batch|global_step)\b['\"]?[ :=\[]++\d|\bloss['\"]?[ :=]++\d|\d%\||it/s\b|s/it\b"
)
TROUBLE = re.compile(r"error|fail|exception|fatal|kill|signal|sig[a-z]{3}|time[d ]*out|abort|nan\b|preempt|memory")
CARRIES_ON = re.compile(
    r"retrying|will retry|retry(?: attempt)? (?:in|#?\d)|trying again|skipping|falling back|fall back|ignoring"
    r"|\bcontinuing|recovered|succeeded|non-?fatal|backing off|reconnect"
)
ASIDE = re.compile(r"[a-z]Warning: |\b(?:WARNING|INFO|DEBUG)\b|\b[Ww]arning:|(?<!NCCL )\bWARN\b|^\[?[WI]\d{3,4} ")


def read_lines(stream: TextIO) -> Iterator[str]:
    """Lines of bounded length. Of a longer one the two ends are kept, since an error follows a run of dots."""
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
