import pytest

from outlast.supervisor.discipline import Discipline
from outlast.supervisor.roster import Roster, Slot, Trainer
from outlast.trainer.messages import Finding


@pytest.mark.parametrize(
    ("outvoted", "last_kind"),
    [
        pytest.param([(0, "a"), (0, "b"), (0, "c")], "rank_dependent_state", id="it follows the rank"),
        pytest.param([(2, "a"), (2, "a"), (2, "a")], "silent_corruption", id="it stays with the machine"),
        pytest.param([(0, "a"), (1, "b"), (0, "c")], "silent_corruption", id="it has no pattern"),
    ],
)
def test_state_that_one_rank_updates_alone_is_a_bug_and_not_bad_hardware(outvoted, last_kind):
    discipline, slots = Discipline(Roster()), {node: Slot(0, node, 0.0) for _, node in outvoted}
    kinds = [
        incident.verdict.kind
        for rank, node in outvoted
        for incident in discipline.incidents(
            Finding(1, "corrupt", [rank], ""), [Trainer(0, slots[node], rank)], 0.0
        )
    ]
    assert kinds == ["silent_corruption", "silent_corruption", last_kind]
