"""Loaded into every Python process of a chaos cluster, through PYTHONPATH, and into no other.

It counts optimizer steps, so that a script which knows nothing of Outlast can be followed, and it plays the
storage that fails. The interpreter may be one without Outlast, so this imports only the standard library.
`outlast.chaos.traces` is the other end.
"""

import atexit
import errno
import json
import os
import sys
import time
from functools import wraps
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

_FOLDER = os.environ.get("OUTLAST_CHAOS_FOLDER", "")
_STORAGE = os.path.join(_FOLDER, "checkpoints", "")
_FILE_EVENTS = frozenset({"open", "os.mkdir", "os.rename", "os.remove", "os.listdir", "os.scandir"})


def _path(job: str, name: str) -> str:
    return os.path.join(_FOLDER, "traces", f"{job}.{name}")


def _guard_storage(event: str, arguments: "tuple[Any, ...]") -> None:
    if event not in _FILE_EVENTS or not isinstance(arguments[0], (str, os.PathLike)):
        return
    path = str(arguments[0])
    if not path.startswith(_STORAGE):
        return
    job = path[len(_STORAGE) :].partition(os.sep)[0]
    if os.path.exists(_path(job, "outage")):
        open(_path(job, "refused"), "w").close()
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
    if event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY and os.path.isfile(path):
        open(_path(job, "read"), "w").close()


class _Recorder:
    def __init__(self) -> None:
        self.pid = 0
        self.optimizers: list[Any] = []
        self.schedulers: dict[int, Any] = {}

    def before_step(self, optimizer: Any, *_: object) -> None:
        if self.pid != os.getpid():
            self._begin(optimizer)
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        if self.jitters:
            for gradient in (_local(each.grad) for each in _parameters(optimizer) if each.grad is not None):
                # Only rounding is changed, and alike on every rank.
                scale = 64 if gradient.element_size() > 2 else 2
                gradient.data.copy_(gradient * (scale + 1) - gradient * scale)

    def _begin(self, optimizer: Any) -> None:
        self.pid, self.job = os.getpid(), os.environ.get("OUTLAST_JOB_ID", "")
        self.jitters = os.path.exists(_path("all", "jitter"))
        self.file = os.open(_path(self.job, f"{self.pid}.steps"), os.O_WRONLY | os.O_CREAT, 0o600)
        self.size = 0
        count = _slots(optimizer).get("step") if optimizer.state else 0
        self.record: dict[str, Any] = {
            "pid": self.pid,
            "steps": 0,
            "first_at": time.time(),
            "first_count": None if count is None else int(count),
            "first_schedulers": self._positions(),
        }
        atexit.register(self._keep_weights)

    def _positions(self) -> "dict[str, int]":
        return {type(each).__name__: int(each.last_epoch) for each in self.schedulers.values()}

    def after_step(self, optimizer: Any, *_: object) -> None:
        rate = optimizer.param_groups[0].get("lr")
        self.record.update(
            rank=int(os.environ.get("RANK", 0)),
            steps=self.record["steps"] + 1,
            last_at=time.time(),
            counts="step" in _slots(optimizer),
            learning_rate=rate if isinstance(rate, float) else None,  # Reading a tensor would stall a GPU.
        )
        self.size = os.pwrite(self.file, json.dumps(self.record).ljust(self.size).encode(), 0)

    def _keep_weights(self) -> None:
        if self.pid != os.getpid() or os.environ.get("RANK", "0") != "0":
            return
        weights = {}
        for number, each in enumerate(p for optimizer in self.optimizers for p in _parameters(optimizer)):
            # A shard can be compared only with one of the same division.
            share = f" (shard 0 of {os.environ.get('WORLD_SIZE')})" if hasattr(each, "to_local") else ""
            weights[f"parameter {number}{share}"] = _local(each.detach()).cpu()
        sys.modules["torch"].save(weights, _path(self.job, f"{self.pid}.weights"))


def _parameters(optimizer: Any) -> "list[Any]":
    return [each for group in optimizer.param_groups for each in group["params"]]


def _slots(optimizer: Any) -> Any:
    return next(iter(optimizer.state.values()), {})


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _watch(optim: Any) -> None:
    recorder, hooks = _Recorder(), sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(recorder.before_step)
    hooks.register_optimizer_step_post_hook(recorder.after_step)
    initialise = optim.lr_scheduler.LRScheduler.__init__

    @wraps(initialise)
    def remember(scheduler: Any, *arguments: Any, **options: Any) -> None:
        initialise(scheduler, *arguments, **options)
        recorder.schedulers[id(scheduler)] = scheduler

    optim.lr_scheduler.LRScheduler.__init__ = remember


class _AfterTorchOptim:
    """Importing torch here would come before the variables that a script sets for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.optim" or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_watch(module: Any) -> None:
            execute(module)
            _watch(module)

        loader.exec_module = execute_and_watch
        return spec


def _run_the_one_we_hide() -> None:
    others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if _FOLDER:
    sys.addaudithook(_guard_storage)
    sys.meta_path.insert(0, _AfterTorchOptim())
_run_the_one_we_hide()
