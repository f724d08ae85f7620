"""The training loop: recovery in place, and a result that does not depend on the world size."""

from outlast.training.run import Run, init
from outlast.training.step import Step

__all__ = ["Run", "Step", "init"]
