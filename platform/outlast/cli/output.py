"""What every command prints with. Text from users and their scripts passes through `safe`."""

import re
from collections.abc import Sequence
from typing import Annotated

import pydantic_core
import typer

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_STATE_COLOURS = {
    "green": ("RUNNING", "SUCCEEDED", "HEALTHY"),
    "red": ("FAILED", "LOST", "QUARANTINED"),
    "yellow": ("RECOVERING", "WAITING_TO_RETRY", "CORDONED", "DRAINING", "CANCELLED"),
}


def safe(text: str) -> str:
    """Without the control sequences that could move the cursor, retitle the window or fake our own lines."""
    return _CONTROL.sub("", text)


def say(text: str = "", *, err: bool = False) -> None:
    """Styles are dropped unless the stream is a terminal."""
    typer.echo(text, err=err)


def complain(text: str) -> None:
    say(f"{typer.style('error:', fg='red', bold=True)} {safe(text)}", err=True)


def print_json(value: object) -> None:
    typer.echo(pydantic_core.to_json(value, indent=2, inf_nan_mode="null"))


def dim(text: str) -> str:
    return typer.style(text, dim=True)


def coloured(state: str) -> str:
    colour = next((colour for colour, states in _STATE_COLOURS.items() if state in states), "cyan")
    return typer.style(state, fg=colour, bold=True)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Columns aligned by their visible width. The last is not padded, so it may be long."""

    def width(cell: str) -> int:
        return len(_COLOUR.sub("", cell))

    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell + " " * (most - width(cell)) for cell, most in zip(row, widths, strict=True)] for row in rows
    )
    return "\n".join(indent + "  ".join(cells).rstrip() for cells in padded)


def heading(*names: str) -> list[str]:
    return [dim(name) for name in names]


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def short(node: str) -> str:
    return safe(node[:8])
