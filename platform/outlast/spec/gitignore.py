"""Git's ignore rules, applied to one entry at a time on the way down a tree."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.CASE | glob.FORCEUNIX


@dataclass(frozen=True)
class Rule:
    origin: str
    """The pattern with its file and line, for messages."""
    matches: Callable[[str], bool]
    folder_length: int | None
    """How much of a path leads to the rule's folder; None if the rule looks only at the last name."""
    keeps: bool
    folders_only: bool


def rules_in(folder: Path, file: Path | None = None) -> list[Rule]:
    """The rules of the folder's .gitignore, or of another file that applies from there."""
    file = file or folder / ".gitignore"
    if not file.is_file():
        return []
    rules = []
    for number, line in enumerate(file.read_text("utf-8-sig", "surrogateescape").split("\n"), 1):
        typed = re.sub(r"(\\.)| +$", r"\1", line)
        pattern = typed.removeprefix("!").removesuffix("/")
        escapes_nothing = pattern.replace("\\\\", "").endswith("\\")
        if not pattern.strip("/") or typed.startswith("#") or escapes_nothing:
            continue
        with suppress(re.error):  # Git passes over a pattern that it cannot read.
            rules.append(
                Rule(
                    origin=f"`{typed}` ({file}, line {number})",
                    matches=glob.compile(pattern.removeprefix("/"), flags=_FLAGS).match,
                    folder_length=len(str(folder).rstrip("/")) + 1 if "/" in pattern else None,
                    keeps=typed.startswith("!"),
                    folders_only=typed.endswith("/"),
                )
            )
    return rules


def rules_above(folder: Path) -> list[Rule]:
    """The rules that a folder inherits from its repository, weakest first. Outside a repository, none."""
    chain = [folder, *folder.parents]
    top = next((at for at, candidate in enumerate(chain) if (candidate / ".git").exists()), None)
    if top is None:
        return []
    rules = rules_in(chain[top], chain[top] / ".git/info/exclude")
    for parent in chain[top:0:-1]:
        rules += rules_in(parent)
    return rules


def ignoring_rule(rules: list[Rule], path: str, *, is_folder: bool) -> Rule | None:
    """The rule that ignores an absolute path whose parents are not ignored. The last match decides."""
    name = path.rpartition("/")[2]
    for rule in reversed(rules):
        subject = name if rule.folder_length is None else path[rule.folder_length :]
        if (is_folder or not rule.folders_only) and rule.matches(subject):
            return None if rule.keeps else rule
    return None
