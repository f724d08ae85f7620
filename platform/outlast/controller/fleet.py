"""What is known of each worker node, and the state that follows from it."""

from dataclasses import dataclass, field

from outlast.controller.grants import Amount, Capacity
from outlast.controller.messages import NodeState

SILENCE_SECONDS = 4.0
SUSPECT_SILENCE_SECONDS = 1.0
"""For a node on which a job has also lost contact with a worker."""
FIRST_ANSWER_SECONDS = 120.0


@dataclass(frozen=True)
class RayNode:
    """A node as Ray describes it."""

    id: str
    name: str
    address: str
    total: Amount
    used: Amount = field(default_factory=Amount)
    death: str | None = None
    draining: bool = False


@dataclass
class Node:
    ray: RayNode
    raylet_pid: int | None = None
    """Known once the agent has answered."""
    ready: bool = False
    silence: float = 0.0
    """Seconds spent waiting for the agent, not counting any in which the controller itself stood still."""
    suspect: bool = False
    agent_error: str = ""

    def heard(self, raylet_pid: int, ready: bool) -> None:
        self.raylet_pid, self.ready = raylet_pid, ready
        self.silence, self.suspect, self.agent_error = 0.0, False, ""


def judge(node: Node) -> tuple[NodeState, str]:
    if node.ray.death is not None:
        return NodeState.LOST, node.ray.death
    if node.agent_error:
        return NodeState.LOST, f"Its agent cannot start: {node.agent_error}"
    if node.raylet_pid is None:
        patience = FIRST_ANSWER_SECONDS
    else:
        patience = SUSPECT_SILENCE_SECONDS if node.suspect else SILENCE_SECONDS
    if node.silence >= patience:
        return NodeState.LOST, "Its agent has stopped answering."
    if node.ray.draining:
        return NodeState.DRAINING, "Ray is draining it."
    if not node.ready:
        return NodeState.CHECKING, "Its agent is starting."
    return NodeState.HEALTHY, ""


def capacity(node: Node) -> Capacity | None:
    """None for a node that jobs must leave."""
    state, _ = judge(node)
    if state in (NodeState.LOST, NodeState.DRAINING):
        return None
    return Capacity(node.ray.total, node.ray.used, open=state is NodeState.HEALTHY and not node.suspect)
