"""`platform explain`: the verdict on any log. It needs no cluster."""

from pathlib import Path
from typing import Annotated

import typer

from outlast.cli import screens
from outlast.cli.output import EXIT_USAGE, AsJson, complain, print_json, safe, say


def explain(
    logfile: Annotated[Path, typer.Argument(metavar="LOGFILE", help="The output of a failed run.")],
    exit_code: Annotated[int | None, typer.Option(help="The process's exit code, such as 137 or -9.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a log shows a bug or a fault of the machines."""
    from outlast.failures import explain_file

    try:
        verdict = explain_file(logfile, exit_code)
    except OSError as error:
        complain(f"Cannot read {logfile}: {error.strerror}.")
        raise typer.Exit(EXIT_USAGE) from None
    found = {
        "class": verdict.failure_class,
        "kind": verdict.kind,
        "evidence": verdict.evidence,
        "advice": verdict.advice,
    }
    if as_json:
        print_json(found)
    else:
        say(screens.facts({name.capitalize(): safe(text) for name, text in found.items()}))
