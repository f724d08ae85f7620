"""The platform's presence inside the process that runs the user's script. It imports no Ray or torch."""

from outlast.trainer.link import attended

__all__ = ["attended"]
