"""Outlast: elastic, fault-tolerant PyTorch training on Ray.

Names are loaded on first use, so that `import outlast` costs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.client import Client
    from outlast.failures import ApplicationError, InfrastructureError
    from outlast.spec import JobSpec, SpecError
    from outlast.training import Run, Step, init

__all__ = ["ApplicationError", "Client", "InfrastructureError", "JobSpec", "Run", "SpecError", "Step", "init"]

_HOMES = {
    "ApplicationError": "failures",
    "Client": "client",
    "InfrastructureError": "failures",
    "JobSpec": "spec",
    "Run": "training",
    "SpecError": "spec",
    "Step": "training",
    "init": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'outlast' has no attribute {name!r}")
    return getattr(import_module(f"outlast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
