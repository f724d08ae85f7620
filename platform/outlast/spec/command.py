"""Turns a spec's `run` into the command of one rank."""

import re
import textwrap
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import PurePosixPath

from outlast.spec.environment import why_reserved
from outlast.spec.launchers import Launch, find_launch
from outlast.spec.shell import ShellLine, line_of_words, split_line

MAX_COMMAND_CHARACTERS = 100_000
"""Linux passes a program no single argument over 128 KiB, and a shell line is one argument."""

SHELLS = ("bash", "sh", "zsh", "dash")
# Without these, `python train.py | tee log` and a failing first line of several would count as success.
_STRICT_SHELL = "set -eo pipefail; "
_BUILTINS = {
    ".",
    ":",
    "!",
    "[",
    "[[",
    "cd",
    "eval",
    "exec",
    "exit",
    "export",
    "set",
    "source",
    "time",
    "ulimit",
}
_TYPOGRAPHIC = re.compile(r"^[\u2013\u2014]\w|^(?:[\w.-]+=)?[\u2018\u201c]")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]
    """From leading `VAR=value` words. Kept apart so that a Python script can still be forked warm."""
    first_program: list[str]
    """The words of the first thing to run, which in a shell line come before any operator or expansion."""
    torchrun: Launch | None = None


def parse_command(run: str | list[str]) -> Command:
    """Raises ValueError, with the fix, for a command that would not do what it was meant to."""
    line = _read_line(run)
    words = line.commands[0]
    assignments = list(takewhile(lambda word: word.is_assignment, words))
    program = words[len(assignments) :]
    env = dict(word.value.split("=", 1) for word in assignments if not word.expands)
    for name, value in env.items():
        if reason := why_reserved(name, value):
            raise ValueError(f"{name} {reason}")

    is_builtin = bool(program) and program[0].typed in _BUILTINS
    if line.has_operators or len(line.commands) > 1 or is_builtin or any(word.expands for word in words):
        refuse_launchers(line)
        literal = [] if is_builtin else takewhile(lambda word: not word.expands, program)
        return Command(["bash", "-c", _STRICT_SHELL + line.text], {}, [word.value for word in literal])
    if not program:
        raise ValueError("sets variables but runs nothing. Add the command, such as `python train.py`.")

    if launch := find_launch(program):
        if launch.words[0] is not program[0] or not launch.is_torchrun:
            refuse_launchers(line)
        if unknown := launch.unknown_options:
            raise ValueError(f"torchrun has no option --{unknown[0]}. {_write_instead(line, launch)}")
        if not launch.script:
            raise ValueError("torchrun is given no script. Name one, as in `run: python train.py`.")
        argv = [*launch.interpreter, *(word.value for word in launch.script)]
        return Command(argv, env, argv, launch)

    argv = [word.value for word in program]
    if PurePosixPath(argv[0]).name in SHELLS:
        for flag, script in pairwise(argv):
            if re.fullmatch(r"-[a-z]*c", flag):
                refuse_launchers(split_line(script))
    return Command(argv, env, argv)


def _read_line(run: str | list[str]) -> ShellLine:
    typed = run if isinstance(run, str) else " ".join(run)
    if len(typed) > MAX_COMMAND_CHARACTERS:
        raise ValueError(f"is over {MAX_COMMAND_CHARACTERS:,} characters long. Move it into a script.")
    if "\0" in typed:
        raise ValueError("holds a NUL character, which no command can. Remove it.")
    line = split_line(run) if isinstance(run, str) else line_of_words(run)
    if not line.commands or not line.commands[0][0].value:
        raise ValueError("is empty. Write the command of one worker, such as `run: python train.py`.")
    if line.has_open_quote and "<<" not in line.text:  # The text of a here-document is not quoted.
        raise ValueError("has a quote that is never closed. Close it, or put a backslash before it.")
    if any(_TYPOGRAPHIC.search(word.typed) for word in line.commands[0]):
        raise ValueError(
            'has typographic dashes or quotes, as a word processor makes. Retype them as -- and ".'
        )
    if re.match(r"[\w.-]+ ", line.commands[0][0].value):
        raise ValueError(
            "has the program and its arguments as one word. Write it without the brackets or quotes."
        )
    return line


def refuse_launchers(line: ShellLine, file: str | None = None) -> None:
    """Refuses a launcher anywhere in `run`, or in the shell script `file` that it names."""
    for command in line.commands:
        if launch := find_launch(command):
            raise ValueError(
                f"`{launch.launcher}` {f'in {file}' if file else 'here'} would start ranks of its own inside "
                f"every worker. {_write_instead(line, launch, file)}"
            )


def _write_instead(line: ShellLine, launch: Launch, file: str | None = None) -> str:
    script = line.text[launch.script[0].start : launch.script[-1].end] if launch.script else "train.py"
    text = " ".join([*launch.interpreter, script])
    if file:
        lines = [f"{text}  # in {file}"]
    else:
        end = (launch.script or launch.words)[-1].end
        text = line.text[: launch.words[0].start] + text + line.text[end:]
        needs_block = re.search(r"\n|: | #|:$|^[^\w./$]", text)
        lines = ["run: |", textwrap.indent(text, "  ")] if needs_block else [f"run: {text}"]
    if launch.workers and launch.workers != (1, 1):
        lines.append(f"workers: {format_workers(*launch.workers)}")
    advice = "Outlast starts one rank for each of `workers`, with torchrun's variables. Write instead:\n"
    advice += textwrap.indent("\n".join(lines), "    ")
    if launch.launcher == "torch.distributed.launch" and not launch.is_torchrun:
        advice += "\nand read os.environ['LOCAL_RANK'] in place of the --local-rank argument."
    return advice


def format_workers(fewest: int, most: int) -> str:
    return str(most) if fewest == most else f"{{min: {fewest}, max: {most}}}"
