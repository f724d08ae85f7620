"""Git's ignore rules, applied to one entry at a time on the way down a tree."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.CASE | glob.FORCEUNIX


@dataclass(frozen=True)
class _Rule:
    origin: str
    regex: str
    is_anchored: bool
    """Whether it is matched against the path from its folder, rather than the last name alone."""
    keeps: bool
    folders_only: bool

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.regex)


class IgnoreFile:
    """The rules of one file, which apply from `folder` down."""

    def __init__(self, folder: Path, file: Path) -> None:
        self._prefix_length = len(str(folder).rstrip("/")) + 1
        lines = file.read_text("utf-8-sig", "surrogateescape").split("\n")
        rules = (_read_rule(line, f"{file}, line {number}") for number, line in enumerate(lines, 1))
        self._rules = [rule for rule in rules if rule]
        # Most paths match no rule, which these two find out at once.
        self._any_name, self._any_path = (
            re.compile("|".join(rule.regex for rule in self._rules if rule.is_anchored == anchored) or "(?!)")
            for anchored in (False, True)
        )

    def last_match(self, path: str, is_folder: bool) -> _Rule | None:
        name, relative = path.rpartition("/")[2], path[self._prefix_length :]
        if self._any_name.match(name) or self._any_path.match(relative):
            for rule in reversed(self._rules):
                subject = relative if rule.is_anchored else name
                if (is_folder or not rule.folders_only) and rule.pattern.match(subject):
                    return rule
        return None


def _read_rule(line: str, place: str) -> _Rule | None:
    typed = re.sub(r"(\\.)| +$", r"\1", line)
    pattern = typed.removeprefix("!").removesuffix("/")
    escapes_nothing = pattern.replace("\\\\", "").endswith("\\")
    if not pattern.strip("/") or typed.startswith("#") or escapes_nothing:
        return None
    (regex,), _ = glob.translate(pattern.removeprefix("/"), flags=_FLAGS)
    return _Rule(f"`{typed}` ({place})", regex, "/" in pattern, typed.startswith("!"), typed.endswith("/"))


def ignore_file_in(folder: Path, name: str = ".gitignore") -> list[IgnoreFile]:
    return [IgnoreFile(folder, folder / name)] if (folder / name).is_file() else []


def ignore_files_above(folder: Path) -> list[IgnoreFile]:
    """What a folder inherits from its repository, weakest first. Outside a repository, nothing."""
    chain = [folder, *folder.parents]
    top = next((at for at, candidate in enumerate(chain) if (candidate / ".git").exists()), None)
    if top is None:
        return []
    files = ignore_file_in(chain[top], ".git/info/exclude")
    for parent in chain[top:0:-1]:
        files += ignore_file_in(parent)
    return files


def ignoring_rule(files: list[IgnoreFile], path: str, *, is_folder: bool) -> str | None:
    """The pattern, with its file and line, that ignores an absolute path whose parents are not ignored."""
    for file in reversed(files):
        if rule := file.last_match(path, is_folder):
            return None if rule.keeps else rule.origin
    return None
