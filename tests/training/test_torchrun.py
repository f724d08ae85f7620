"""The same file, with no cluster."""

import pytest

from outlast_checkpoint import list_checkpoints
from support.training import Trial


@pytest.mark.parametrize(
    ("ranks", "plan"),
    [(4, {"sharded": True, "replicas": 2}), (3, {"exact": True, "dtype": "float32", "autocast": True})],
    ids=["hybrid sharded", "exact"],
)
def test_torchrun_gives_the_model_of_one_process(tmp_path, ranks, plan):
    trial = Trial(tmp_path, **plan)
    trial.run_alone(ranks, env={"OUTLAST_CHECKPOINT_PATH": str(tmp_path / "checkpoints")})
    trial.assert_undisturbed()
    assert [each.step for each in list_checkpoints(tmp_path / "checkpoints")] == [18]
    epochs = [
        sorted(
            each
            for record in trial.trace("step")
            if (record["rank"], record["step"] // 6) == (0, epoch)
            for each in record["samples"]
        )
        for epoch in range(3)
    ]
    assert epochs == [list(range(134))] * 3
