import pytest
import torch

from outlast.client import Refused
from outlast_checkpoint import Checkpointer


def save(folder, step):
    with Checkpointer(str(folder)) as checkpoints:
        checkpoints.save(step, {"weights": torch.ones(2)})


def test_a_new_run_starts_afresh_and_says_that_earlier_ones_lie_there(served, tmp_path):
    checkpoint = {"path": tmp_path / "runs"}
    first = served.submit(checkpoint=checkpoint).status()
    assert first.notices == []
    save(first.checkpoint_path, 1)

    second = served.submit(checkpoint=checkpoint)
    assert "resume: latest" in second.status().notices[0]
    assert served.supervisor(second.id).assignment.resume_from is None


def test_latest_is_the_run_that_saved_last(served, tmp_path):
    save(tmp_path / "runs" / "z-older", 900)
    save(tmp_path / "runs" / "m-newer", 5)
    (tmp_path / "runs" / "a-never-saved").mkdir()
    job = served.submit(checkpoint={"path": tmp_path / "runs", "resume": "latest"})
    assert served.supervisor(job.id).assignment.resume_from == str(tmp_path / "runs" / "m-newer")


def test_latest_with_no_earlier_run_starts_afresh(served):
    job = served.submit(checkpoint={"resume": "latest"})
    assert served.supervisor(job.id).assignment.resume_from is None
    assert "afresh" in job.status().notices[0]


def test_storage_that_cannot_be_read_is_not_taken_for_empty(served, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="cannot be read"):
        served.submit(checkpoint={"path": f"zip://runs::file://{tmp_path}/file", "resume": "latest"})
    assert served.client.jobs() == []
