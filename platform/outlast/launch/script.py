"""Runs the user's script in this process, the way the interpreter would have."""

import builtins
import ctypes
import gc
import importlib
import inspect
import io
import os
import runpy
import sys
import threading
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader
from types import ModuleType, TracebackType

from outlast.launch import lightning
from outlast.launch.command import PythonCommand
from outlast.trainer import attended


def run_cold() -> None:
    """The entry point of a new interpreter, for a script that must do its own imports."""
    command = PythonCommand.parse(sys.argv[1:])
    assert command is not None, f"{sys.argv[1:]} was a Python command a moment ago"
    shadowed = displaced_by(import_path(command))
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
        del sys.modules[name]  # Imported by us, where the script expects its own of that name.
    prepare(command)
    run(command)


def prepare(command: PythonCommand) -> None:
    """Set what the script's imports can see of it."""
    sys.path[:] = import_path(command)
    sys.argv, sys.orig_argv = command.argv, [sys.executable, *command.original[1:]]
    sys.dont_write_bytecode = "B" in command.flags or bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__loader__=BuiltinImporter, __annotations__={}, __builtins__=builtins)
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main


def import_path(command: PythonCommand) -> list[str]:
    return list(sys.path) if sys.flags.safe_path else [command.import_root, *sys.path]


def displaced_by(path: list[str]) -> list[str]:
    """The imported packages that would have come from elsewhere, had `path` been `sys.path`."""

    def origin(name: str, folders: list[str]) -> str | None:
        spec = PathFinder.find_spec(name, folders)
        return spec.origin if spec else None

    def was_searched_for(name: str) -> bool:
        spec = getattr(sys.modules[name], "__spec__", None)
        return spec is not None and spec.name == name and spec.origin not in ("built-in", "frozen")

    if path == sys.path:
        return []
    names = [name for name in list(sys.modules) if "." not in name and was_searched_for(name)]
    return sorted(name for name in {*names, "sitecustomize"} if origin(name, path) != origin(name, sys.path))


def forget_template() -> None:
    """Renew what libraries draw or look up once per process. `random` does so by itself."""
    import multiprocessing.process

    import numpy
    import torch

    numpy.random.seed()
    torch.default_generator.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    importlib.invalidate_caches()
    # The script's globals were frozen along with the imports. Thawed, they are finalized at exit as usual.
    for each in filter(gc.is_tracked, (sys.modules["__main__"], vars(sys.modules["__main__"]))):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(each))


def run(command: PythonCommand) -> None:
    """Leaves as the script does, so that the interpreter's own shutdown follows."""
    _set_buffering(unbuffered="u" in command.flags or bool(os.environ.get("PYTHONUNBUFFERED")))
    lightning.accommodate()
    script_frames: list[TracebackType | None] = []
    try:
        with attended():
            try:
                _run_as_main(command)
            except BaseException as error:
                error.__traceback__ = _without_our_frames(error.__traceback__)
                script_frames.append(error.__traceback__)
                raise
    except BaseException as error:
        if script_frames and not isinstance(error, SystemExit):
            _present_later(error, script_frames.pop())
        raise


def _run_as_main(command: PythonCommand) -> None:
    namespace = vars(sys.modules["__main__"])
    if command.is_module:
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), command.target)
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), namespace)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


def _present_later(error: BaseException, traceback: TracebackType | None) -> None:
    """The interpreter picks the exit status and calls the hook, but by then our frames are back."""
    hook = sys.excepthook

    def present(*_: object) -> None:
        sys.excepthook = hook
        if not (getattr(error, "outlast_reported", False) and _only_prints(hook)):
            hook(type(error), error.with_traceback(traceback), traceback)

    sys.excepthook = present


def _only_prints(hook: object) -> bool:
    """True of the default hook, also when `init_process_group` has wrapped it to add the rank."""
    if getattr(hook, "__name__", "") != "_distributed_excepthook":
        return hook is sys.__excepthook__
    return _only_prints(inspect.getclosurevars(hook).nonlocals.get("old_hook"))  # type: ignore[arg-type]


def _set_buffering(unbuffered: bool) -> None:
    for name in ("stdout", "stderr"):
        # Logging handlers made at import hold on to the stream, so it must stay open and prompt.
        stream = getattr(sys, f"__{name}__")
        stream.reconfigure(line_buffering=True)
        if unbuffered and getattr(sys, name) is stream and not isinstance(stream.buffer, io.FileIO):
            raw = io.FileIO(stream.fileno(), "w", closefd=False)
            raw.name = stream.name
            direct = io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)
            direct.mode = "w"  # type: ignore[misc]
            setattr(sys, name, direct)
            setattr(sys, f"__{name}__", direct)
