"""A training state as a JSON skeleton plus named tensors, and the way back. Nothing is pickled."""

from outlast_checkpoint.tree.decoding import Plan, load
from outlast_checkpoint.tree.encoding import flatten

__all__ = ["Plan", "flatten", "load"]
