"""Fits Lightning to a job whose ranks, and their places, the platform decides.

Lightning wants `devices` times `num_nodes` to be the world size. A script cannot know them in advance, nodes
may hold different numbers of ranks, and at the defaults each rank with one device or none would train alone.
"""

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
RANK_READERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
"""Modules that read the rank as they are imported, only to keep it in `rank_zero_only.rank`."""


def accommodate() -> None:
    """Call it in a rank's process, before the script."""
    if "GROUP_WORLD_SIZE" not in os.environ:
        return
    for name, variable in RANK_READERS.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = int(os.environ[variable])
    for package in filter(None, map(sys.modules.get, PACKAGES)):
        _fit(package)
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """For a script that imports Lightning too late to have it preloaded."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in PACKAGES else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _fit(module)


def _fit(package: ModuleType) -> None:
    construct = package.Trainer.__init__

    @functools.wraps(construct)
    def construct_for_job(trainer: Any, *arguments: Any, **options: Any) -> None:
        if not _wants_to_be_alone(options):
            options["devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
            options["num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
        construct(trainer, *arguments, **options)

    package.Trainer.__init__ = construct_for_job
    # The two places that take the product for the world size.
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    environments.TorchElasticEnvironment.validate_settings = lambda *_, **__: None
    for strategy in (package.strategies.DDPStrategy, package.strategies.FSDPStrategy):
        strategy.distributed_sampler_kwargs = property(
            lambda self: {"num_replicas": self.world_size, "rank": self.global_rank}
        )


def _wants_to_be_alone(options: dict[str, Any]) -> bool:
    """As Lightning advises for a test after training, which rank 0 runs when the others have left."""
    devices = options.get("devices")
    has_one = len(devices) == 1 if isinstance(devices, list | tuple) else devices in (1, "1")
    return has_one and options.get("num_nodes", 1) == 1 and options.get("strategy", "auto") == "auto"
