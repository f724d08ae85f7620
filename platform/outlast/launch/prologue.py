"""What a script does before its work begins, as far as its source shows."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder

from outlast.launch.command import PythonCommand


@dataclass(frozen=True)
class Assignment:
    """A change to the environment. None stands for whatever only running the script would tell."""

    name: str | None = None
    value: str | None = None
    only_if_unset: bool = False

    def changes(self, environment: Mapping[str, str]) -> bool:
        if self.name is None:
            return True
        if self.only_if_unset:
            return self.name not in environment
        return self.value is None or environment.get(self.name) != self.value


@dataclass(frozen=True)
class Prologue:
    imports: list[str]
    """Statements that import installed packages, and that nothing of the script's own could influence."""
    before_torch: list[Assignment]
    """Changes to the environment that may come before torch is first imported."""


def read_prologue(command: PythonCommand) -> Prologue:
    """Follows imports into the job's own modules. `sys.path` must already be the script's."""
    imports: list[str] = []
    assignments: list[Assignment] = []
    leading, before_torch = True, True
    for statement in _SourceWalk(command).statements():
        if isinstance(statement, ast.Import | ast.ImportFrom):
            before_torch &= not any(name.partition(".")[0] == "torch" for name in _imported_names(statement))
            if leading:
                imports.append(ast.unparse(statement))
        else:
            leading &= _is_inert(statement)
            if before_torch:
                assignments += _assignments(statement)
    return Prologue(list(dict.fromkeys(imports)), assignments)


class _SourceWalk:
    def __init__(self, command: PythonCommand) -> None:
        self._command = command
        self._own_folders = (os.getcwd() + os.sep, command.import_root + os.sep)
        self._seen: set[str] = set()

    def statements(self) -> Iterator[ast.stmt]:
        """Top-level statements in running order, with each import of the job's own code opened up."""
        if not self._command.is_module:
            return self._file(self._command.target, "")
        return self._module(f"{self._command.target}.__main__")

    def _module(self, name: str) -> Iterator[ast.stmt]:
        for spec in _specs_leading_to(name):
            if spec.origin and spec.origin.endswith(".py"):
                yield from self._file(spec.origin, spec.parent or "")

    def _file(self, path: str, package: str) -> Iterator[ast.stmt]:
        if path in self._seen:
            return
        self._seen.add(path)
        for statement in _parse(path):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self._import(ast.Import([alias]), package)
            elif isinstance(statement, ast.ImportFrom):
                yield from self._import(statement, package)
            else:
                yield statement

    def _import(self, statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[ast.stmt]:
        names = _imported_names(statement)
        if isinstance(statement, ast.ImportFrom) and statement.level:
            base = package.rsplit(".", statement.level - 1)[0]
            names = [f"{base}.{name}" for name in names]
        elif not self._is_own(names[0]):
            yield statement
            return
        for name in names:
            yield from self._module(name)

    def _is_own(self, name: str) -> bool:
        spec = PathFinder.find_spec(name.partition(".")[0])
        if spec is None:
            return False
        location = spec.origin or next(iter(spec.submodule_search_locations or [""]))
        is_installed = location.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep))
        return location.startswith(self._own_folders) and not (is_installed and "site-packages" in location)


def _specs_leading_to(name: str) -> Iterator[ModuleSpec]:
    """Those of `a`, `a.b` and `a.b.c`, for as long as they exist, without importing any."""
    folders: Sequence[str] = sys.path
    parts = name.split(".")
    for length, part in enumerate(parts, start=1):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        spec.name = ".".join(parts[:length])
        yield spec


def _parse(path: str) -> list[ast.stmt]:
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []  # Running the script reports it properly.


def _imported_names(statement: ast.Import | ast.ImportFrom) -> list[str]:
    prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) and statement.module else ""
    return [prefix + alias.name for alias in statement.names]


def _is_inert(statement: ast.stmt) -> bool:
    """Whether a later import would go the same way without this statement."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()):
            return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return False


def _assignments(statement: ast.stmt) -> Iterator[Assignment]:
    for node in ast.walk(statement):
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    if isinstance(target, ast.Subscript) and _is_environ(target.value):
                        yield Assignment(_literal(target.slice), _literal(value))
            case ast.AugAssign(target=ast.Subscript(owner, key)) | ast.Delete([ast.Subscript(owner, key)]):
                if _is_environ(owner):
                    yield Assignment(_literal(key))
            case ast.AugAssign(target=target) if _is_environ(target):
                yield Assignment()
            case ast.Call(ast.Attribute(owner, method), arguments) if _is_environ(owner):
                if method in ("setdefault", "pop") and arguments:
                    yield Assignment(_literal(arguments[0]), only_if_unset=method == "setdefault")
                elif method in ("update", "clear"):
                    yield from _updates(node)
            case ast.Call(ast.Name(function) | ast.Attribute(attr=function)):
                if function in ("load_dotenv", "putenv", "unsetenv"):
                    yield Assignment()


def _updates(call: ast.Call) -> list[Assignment]:
    by_keyword = [Assignment(keyword.arg, _literal(keyword.value)) for keyword in call.keywords]
    match call.args:
        case [ast.Dict(keys, values)]:
            pairs = zip(keys, values, strict=True)
            return by_keyword + [Assignment(_literal(key), _literal(value)) for key, value in pairs]
        case [] if by_keyword:
            return by_keyword
    return [Assignment()]


def _is_environ(node: ast.expr) -> bool:
    match node:
        case ast.Name("environ") | ast.Attribute(attr="environ"):
            return True
    return False


def _literal(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
