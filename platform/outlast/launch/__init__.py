"""Starts training processes in milliseconds, by forking them from one that has already imported torch.

    node template       one per node: imports torch once
      template          one per slot: takes on a job's folder and environment, and its script's imports
        keeper          one per process: outlives it just long enough to remove what it left behind
          process       the user's command, or a membership's TCPStore

Each level watches a socket or pipe held by its owner, so no death leaves anything running. Importing this
package loads neither torch nor Ray.
"""

from outlast.launch.client import NodeTemplate, Process, Template, TemplateLost

__all__ = ["NodeTemplate", "Process", "Template", "TemplateLost"]
