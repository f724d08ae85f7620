from dataclasses import replace

import pytest

from outlast.controller import fleet
from outlast.controller.capacity import Amount
from outlast.controller.fleet import Node, RayNode
from outlast.controller.supervision import Action, RayJob, decide

SEEN = RayNode("id", "name", "127.0.0.1", Amount(cpu=1))
HEALTHY = Node(SEEN, raylet_pid=1, ready=True)


@pytest.mark.parametrize(
    ("node", "state", "takes_workers"),
    [
        (HEALTHY, "HEALTHY", True),
        (Node(SEEN), "CHECKING", False),
        (Node(SEEN, silence=30), "CHECKING", False),
        (Node(SEEN, silence=300), "LOST", None),
        (Node(SEEN, agent_error="No module named outlast"), "LOST", None),
        (replace(HEALTHY, ready=False), "CHECKING", False),
        (replace(HEALTHY, silence=2), "HEALTHY", True),
        (replace(HEALTHY, silence=5), "LOST", None),
        (replace(HEALTHY, suspect=True), "HEALTHY", False),
        (replace(HEALTHY, suspect=True, silence=2), "LOST", None),
        (replace(HEALTHY, ray=replace(SEEN, death="gone")), "LOST", None),
        (replace(HEALTHY, ray=replace(SEEN, draining=True)), "DRAINING", None),
    ],
)
def test_the_state_of_a_node(node, state, takes_workers):
    judged, reason = fleet.judge(node)
    assert judged == state
    assert bool(reason) == (state != "HEALTHY")
    room = fleet.capacity(node)
    assert (room and room.open) == takes_workers


def test_a_silent_node_that_answers_again_is_healthy():
    node = replace(HEALTHY, suspect=True, silence=60)
    node.heard(1, True)
    assert fleet.capacity(node).open


@pytest.mark.parametrize(
    ("ray_job", "attached", "silence", "cancelling", "action"),
    [
        (RayJob.RUNNING, True, 5, None, Action.WAIT),
        (RayJob.RUNNING, True, 40, None, Action.REPLACE),
        (RayJob.PENDING, False, 40, None, Action.WAIT),
        (RayJob.PENDING, False, 400, None, Action.REPLACE),
        (RayJob.UNREACHABLE, True, 5, None, Action.WAIT),
        (RayJob.FAILED, True, 1, None, Action.REPLACE),
        (RayJob.SUCCEEDED, True, 1, None, Action.REPLACE),
        (RayJob.STOPPED, True, 1, None, Action.CANCELLED),
        (RayJob.ABSENT, False, 1, None, Action.LAUNCH),
        (RayJob.ABSENT, True, 1, None, Action.REPLACE),
        (RayJob.RUNNING, True, 0, 5, Action.WAIT),
        (RayJob.RUNNING, True, 5, 5, Action.STOP),
        (RayJob.RUNNING, True, 0, 20, Action.STOP),
        (RayJob.FAILED, True, 1, 0, Action.CANCELLED),
        (RayJob.ABSENT, False, 1, 0, Action.CANCELLED),
        (RayJob.UNREACHABLE, True, 60, 60, Action.CANCELLED),
    ],
)
def test_what_is_done_about_a_supervisor(ray_job, attached, silence, cancelling, action):
    assert decide(ray_job, attached=attached, silence=silence, cancelling=cancelling) is action
