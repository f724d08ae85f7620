"""Which commands can be forked, and how the others are executed."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

NOT_EXECUTABLE = 126
NOT_FOUND = 127


@dataclass(frozen=True)
class PythonCommand:
    """`python FILE ...` or `python -m MODULE ...`."""

    target: str
    is_module: bool
    arguments: Sequence[str]
    flags: str
    original: Sequence[str]

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "PythonCommand | None":
        """None for a command that only a new interpreter, or another program, can run."""
        major, minor = sys.version_info[:2]
        names = ("python", f"python{major}", f"python{major}.{minor}")
        beside_us = (os.path.join(os.path.dirname(sys.executable), name) for name in names)
        if argv[0] not in (sys.executable, *names, *beside_us):
            return None
        flags, rest = "", list(argv[1:])
        while rest and re.fullmatch(r"-[uB]+", rest[0]):
            flags += rest.pop(0)[1:]
        if len(rest) >= 2 and rest[0] == "-m":
            return cls(rest[1], True, rest[2:], flags, argv)
        if rest and not rest[0].startswith("-") and _is_source_file(rest[0]):
            return cls(rest[0], False, rest[1:], flags, argv)
        return None

    @property
    def import_root(self) -> str:
        """What the interpreter puts first on `sys.path`."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))

    @property
    def argv(self) -> list[str]:
        return ["-m" if self.is_module else self.target, *self.arguments]


def _is_source_file(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith((".pyc", ".pyz", ".zip"))


def interpreter_running(module: str, function: str, *arguments: str) -> list[str]:
    """The command for a new interpreter that calls one of our functions, blind to the current folder."""
    # Not -P, which would show in sys.flags and be handed on to multiprocessing's children.
    program = f"import sys; sys.flags.safe_path or sys.path.pop(0); import {module}; {module}.{function}()"
    return [sys.executable, "-c", program, *arguments]


def path_with_interpreter(path: str | None) -> str:
    folder = os.path.dirname(sys.executable)
    folders = (path or os.defpath).split(os.pathsep)
    return os.pathsep.join(folders if folders[0] == folder else [folder, *folders])


def execute(argv: Sequence[str], env: dict[str, str]) -> NoReturn:
    """Become `argv`, or exit as a shell would."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except (FileNotFoundError, NotADirectoryError):
        code, problem = NOT_FOUND, "command not found"
    except OSError as error:
        code, problem = NOT_EXECUTABLE, str(error.strerror)
    os.write(2, os.fsencode(f"{argv[0]}: {problem}\n"))
    os._exit(code)
