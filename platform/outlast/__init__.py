"""Outlast: elastic, fault-tolerant PyTorch training on Ray.

Names are loaded on first use, so that `import outlast` costs neither torch nor Ray.
"""

from typing import TYPE_CHECKING

from outlast.lazy import load_on_first_use

if TYPE_CHECKING:
    from outlast import parallel
    from outlast.client import Client
    from outlast.failures import ApplicationError, InfrastructureError
    from outlast.inference.errors import BadRequest
    from outlast.inference.weights import load_checkpoint
    from outlast.spec import JobSpec, SpecError
    from outlast.training import Run, Step, init

__all__ = [
    "ApplicationError",
    "BadRequest",
    "Client",
    "InfrastructureError",
    "JobSpec",
    "Run",
    "SpecError",
    "Step",
    "init",
    "load_checkpoint",
    "parallel",
]

_HOMES = {
    "ApplicationError": "failures",
    "BadRequest": "inference.errors",
    "Client": "client",
    "InfrastructureError": "failures",
    "JobSpec": "spec",
    "Run": "training",
    "SpecError": "spec",
    "Step": "training",
    "init": "training",
    "load_checkpoint": "inference.weights",
    "parallel": "parallel",
}

__getattr__, __dir__ = load_on_first_use(__name__, _HOMES)
