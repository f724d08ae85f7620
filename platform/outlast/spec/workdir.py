"""Decides which files of a job's workdir travel to its workers."""

import heapq
import os
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from outlast.spec.errors import Problem, SpecError
from outlast.spec.gitignore import IgnoreFile, ignore_file_in, ignore_files_above, ignoring_rule
from outlast.spec.models import JobSpec
from outlast.spec.quantities import format_size

MAX_WORKDIR_BYTES = 256 * 2**20
MAX_WORKDIR_ENTRIES = 50_000

_HOW_TO_SHRINK = (
    "List data and outputs in .gitignore and read them from shared storage, or name a smaller folder."
)


@dataclass(frozen=True)
class Entry:
    name: str
    """Relative to the workdir."""
    mode: int
    size: int = 0
    link_target: str = ""


@dataclass
class Selection:
    root: Path
    entries: list[Entry] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, for each name at which the walk turned back."""


def select_files(spec: JobSpec) -> Selection:
    """What to ship. Reads no file's content, so a workdir far over the limits is refused at once."""
    selection = Selection(spec.workdir.resolve())
    try:
        for entry in _walk(selection, _output_folders(spec)):
            selection.entries.append(entry)
            if len(selection.entries) > MAX_WORKDIR_ENTRIES:
                raise _refusal(_too_many(selection))
    except OSError as error:
        raise unreadable(error) from None
    if sum(entry.size for entry in selection.entries) > MAX_WORKDIR_BYTES:
        raise _refusal(_too_large(selection))
    return selection


def unreadable(error: OSError) -> SpecError:
    return _refusal(f"cannot read {error.filename}: {error.strerror}. Fix that, or list it in .gitignore.")


def _output_folders(spec: JobSpec) -> dict[str, str]:
    home = os.path.expanduser(os.environ.get("PLATFORM_HOME") or "~/.outlast")
    folders = {
        os.path.abspath(home): "it is PLATFORM_HOME",
        spec.checkpoint.path: "it is the checkpoint folder",
        spec.checkpoint.resume: "it is the checkpoint to resume from",
        spec.checkpoint.load: "it is the checkpoint to load",
    }
    # `latest` and the name of a job are no paths.
    return {os.path.realpath(path): why for path, why in folders.items() if path and os.path.isabs(path)}


def _walk(selection: Selection, output_folders: dict[str, str]) -> Iterator[Entry]:
    root = selection.root
    # Each folder comes with the rules above it and the real folders that lead to it, which reveal a cycle.
    pending: list[tuple[Path, list[IgnoreFile], tuple[Path, ...]]] = [
        (root, ignore_files_above(root), (root,))
    ]
    while pending:
        folder, rules, trail = pending.pop()
        rules = rules + ignore_file_in(folder)
        prefix = "" if folder == root else f"{folder.relative_to(root)}/"
        with os.scandir(folder) as children:
            for child in children:
                name = prefix + child.name
                real = os.path.join(trail[-1], child.name)
                real = os.path.realpath(real) if child.is_symlink() else real
                is_folder = os.path.isdir(real) if child.is_symlink() else child.is_dir()
                if why := output_folders.get(real) or _why_left_out(child, rules, is_folder):
                    selection.left_out[name] = why
                elif not _is_utf8(name):
                    raise _refusal(f"the name {name!a} is not UTF-8. Rename it, or list it in .gitignore.")
                elif child.is_symlink() and (target := _kept_link(child, Path(real), root, trail)):
                    yield Entry(name, stat.S_IFLNK | 0o777, link_target=target)
                elif is_folder:
                    pending.append((Path(child.path), rules, (*trail, Path(real))))
                    yield Entry(name, stat.S_IFDIR | 0o755)
                elif child.is_file():
                    status = child.stat()
                    permissions = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
                    yield Entry(name, stat.S_IFREG | permissions, status.st_size)
                else:
                    selection.left_out[name] = "it is not a regular file"


def _why_left_out(child: os.DirEntry[str], rules: list[IgnoreFile], is_folder: bool) -> str | None:
    if child.name in (".git", "__pycache__"):
        return f"{child.name} is never shipped"
    if rule := ignoring_rule(rules, child.path, is_folder=is_folder):
        return f"it is ignored by {rule}"
    if is_folder and any(os.path.exists(f"{child.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
        return "it is a virtual environment"
    return None


def _kept_link(link: os.DirEntry[str], real: Path, root: Path, trail: tuple[Path, ...]) -> str | None:
    """Where a link should point on the workers, or None to ship what it points to in its place.

    A relative link out of the workdir is code shared with a neighbour. An absolute one is a mount or a
    dataset, which the nodes are expected to have.
    """
    if real.is_relative_to(root):
        return os.path.relpath(real, os.path.dirname(link.path))
    is_cycle = any(folder.is_relative_to(real) for folder in trail)
    return str(real) if os.path.isabs(os.readlink(link.path)) or is_cycle or not real.exists() else None


def _is_utf8(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)


def _too_many(selection: Selection) -> str:
    counts = Counter(entry.name.split("/")[0] if "/" in entry.name else "." for entry in selection.entries)
    fullest = ", ".join(f"{folder}/ ({count:,} so far)" for folder, count in counts.most_common(3))
    return (
        f"{selection.root} holds more than the limit of {MAX_WORKDIR_ENTRIES:,} files. "
        f"The fullest folders: {fullest}. {_HOW_TO_SHRINK}"
    )


def _too_large(selection: Selection) -> str:
    total = sum(entry.size for entry in selection.entries)
    largest = heapq.nlargest(5, selection.entries, key=lambda entry: entry.size)
    listed = ", ".join(f"{entry.name} ({format_size(entry.size)})" for entry in largest if entry.size)
    return (
        f"{selection.root} holds {format_size(total)}, over the limit of {format_size(MAX_WORKDIR_BYTES)}. "
        f"The largest files: {listed}. {_HOW_TO_SHRINK}"
    )


def _refusal(message: str) -> SpecError:
    return SpecError([Problem("workdir", message)])
