"""What is known of each worker node, and the state that follows from it."""

from dataclasses import dataclass, field

from outlast.controller.capacity import Amount, Capacity
from outlast.controller.messages import NodeState
from outlast.controller.slicing import whole_gpus
from outlast.health.records import Preflight
from outlast.inference.mig.inventory import Inventory

SILENCE_SECONDS = 4.0
SUSPECT_SILENCE_SECONDS = 1.0
"""For a node on which a job has also lost contact with a worker."""
FIRST_ANSWER_SECONDS = 120.0
GROUP_LABEL = "ray.io/node-group"
"""Ray sets it on the nodes that its autoscaler or KubeRay has started."""


class AgentAway(Exception):
    """It is restarting, or its node has gone."""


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
    labels: dict[str, str] = field(default_factory=dict)
    retired: bool = False
    """The autoscaler removed it for being idle, which is no loss."""
    declares_slices: bool = False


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
    identity: str = ""
    """Of the machine, which outlasts this Ray node. Known once the agent has answered."""
    standing: tuple[NodeState, str, bool] = (NodeState.HEALTHY, "", False)
    """By its health alone: the state, the reason, and whether its workers must leave."""
    asked: str | None = None
    """`check` or `release`, until the preflight that an operator asked for has ended."""
    measured: Preflight | None = None
    """By a check that may not yet have been judged."""
    helping: bool = False
    """It is a partner in the test of another node."""
    inventory: Inventory | None = None
    surveyed_at: float | None = None
    """When the reading of `inventory` began. None for a node that has no GPU to read."""

    @property
    def awaits_survey(self) -> bool:
        return self.inventory is None and self.surveyed_at is not None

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
    if (not node.ready or node.awaits_survey) and node.standing[0] in (NodeState.HEALTHY, NodeState.CHECKING):
        return NodeState.CHECKING, "Its agent is starting."
    return node.standing[:2]


def is_lost(node: Node) -> bool:
    return judge(node)[0] is NodeState.LOST


def capacity(node: Node) -> Capacity | None:
    """None for a node that jobs must leave."""
    state, _ = judge(node)
    if state in (NodeState.LOST, NodeState.DRAINING) or node.standing[2]:
        return None
    is_busy = node.suspect or (node.helping and node.ray.total.gpu > 0)
    is_open, is_cordoned = state is NodeState.HEALTHY and not is_busy, state is NodeState.CORDONED
    total, used = node.ray.total, node.ray.used
    if node.inventory:
        total, used = whole_gpus(total, used, node.inventory)
    return Capacity(total, used, is_open, is_cordoned, node.ray.labels, node.inventory)
