"""Membership through any history of faults: no step twice, none skipped, never two live groups."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.simulation import World

FAULTS = ["kill", "notice", "lose node", "cut off node", "drain", "add node", "resize"]
PLANNED = ["notice", "drain", "add node", "resize"]
# A shorter history is not a simpler one here, since any change reorders every message.
SEEDED = settings(derandomize=True, deadline=None, database=None, phases=[Phase.generate])

worlds = st.integers(1, 4).flatmap(
    lambda nodes: st.fixed_dictionaries(
        {
            "seed": st.integers(0, 2**32),
            "nodes": st.just(nodes),
            "fewest": st.integers(1, nodes),
            "spares": st.integers(0, 1),
            "can_lead": st.booleans(),
            "obstacle": st.sampled_from(["", "", "it runs a collective before the loop"]),
        }
    )
)


def histories(faults):
    return st.lists(st.tuples(st.integers(0, 60), st.sampled_from(faults)), min_size=1, max_size=8)


def live_through(settings, history):
    world = World(**settings)
    world.run(15)
    for ticks, fault in history:
        world.run(ticks)
        world.disturb(fault)
    world.restore_capacity()
    world.run(30_000)
    assert world.is_over, world.journal.events
    assert world.coordinator.outcome == "SUCCEEDED", world.journal.progress.failure
    assert world.stored == list(range(world.steps))
    return world


@settings(SEEDED, max_examples=1500)
@given(worlds, histories(FAULTS))
def test_any_history_ends_with_every_step_applied_once(settings, history):
    world = live_through(settings, history)
    spent = world.journal.as_of(world.now).time_spent
    assert abs(spent.total - world.now) < 1e-6


@settings(SEEDED, max_examples=500)
@given(worlds, histories(PLANNED))
def test_planned_changes_lose_no_step_and_are_no_failure(settings, history):
    world = live_through(settings, history)
    assert (world.steps_lost, world.journal.progress.restarts) == (0, 0), world.journal.events


def test_a_node_that_keeps_coming_and_going_causes_no_storm_of_restarts():
    world = World(seed=0, nodes=3, fewest=1, steps=10**6, obstacle="its state is sharded")
    for _ in range(30):
        began = world.now
        while world.now < began + 5:
            world.run(10)
        flapping = world.nodes.pop()
        world.lost_nodes.append(flapping)
        for process in world.processes.values():
            process.alive &= process.trainer.slot.node != flapping
        world.disturb("add node")
    launches = len(
        {process.trainer.id for process in world.processes.values() if process.trainer.slot.node == "node 0"}
    )
    assert launches <= 5


def test_a_group_that_can_never_connect_is_restarted_and_then_given_up():
    world = World(seed=0, nodes=3, fewest=1, steps=10**6)
    world.run(200)
    world.is_partitioned = True
    world.run(30_000)
    assert world.coordinator.outcome == "FAILED"
    assert (world.journal.progress.failure.kind, len(world.processes)) == ("peer_lost", 6)
