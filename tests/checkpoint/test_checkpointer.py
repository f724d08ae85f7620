"""One process saving and restoring."""

import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from outlast_checkpoint import (
    CheckpointCorruptError,
    Checkpointer,
    CheckpointError,
    CheckpointNotFoundError,
    StorageDeniedError,
    list_checkpoints,
    manifest,
    restoring,
    verify,
)
from support.checkpoints import (
    MIB,
    assert_restores,
    assert_same,
    assert_stored,
    flip_bit,
    folder_of,
    snapshots_in,
    state_of,
    steps_in,
    store,
)
from support.waiting import wait_until


def test_an_empty_place_has_nothing_to_restore(url):
    with Checkpointer(url) as checkpoints:
        assert checkpoints.restore(state_of(0)) is None
        with pytest.raises(CheckpointNotFoundError):
            checkpoints.restore(state_of(0), step=1)


def test_a_checkpoint_holds_the_state_as_of_the_call(url):
    state = state_of(1)
    with Checkpointer(url) as checkpoints:
        checkpoints.save(1, state, overlap=True)
        checkpoints.wait_for_copy()
        state["weights"]["large"].zero_()
        state["progress"]["step"] = 2
    assert_stored(url, 1)


@pytest.mark.parametrize(
    "form", ["file://{}/run/", "memory:/{}", "{}/[odd] name*?#", "relative", Path("~/run")]
)
def test_places(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    url = form.format(tmp_path) if isinstance(form, str) else form
    store(url, 9, 10, 100, keep=2)
    assert steps_in(url) == [10, 100]
    assert_stored(url, 100)
    assert_stored(list_checkpoints(url)[0].url, 10)


def test_shards_are_safetensors_files(url):
    store(url, 1)
    tensors = safetensors.torch.load_file(folder_of(url, 1) / "rank-00000.safetensors")
    assert_same(
        {"weights": {name: tensors[f"weights/{name}"] for name in ("large", "small")}},
        {"weights": state_of(1)["weights"]},
    )


def test_a_snapshot_that_is_not_durable_stays_out_of_storage(url):
    with Checkpointer(url) as checkpoints:
        checkpoints.save(1, state_of(1))
        checkpoints.save(2, state_of(2), durable=False).result()
        assert_restores(checkpoints, 2)
    assert_stored(url, 1)


def test_the_state_may_change_size_between_saves(url):
    with Checkpointer(url) as checkpoints:
        for step, mebibytes in enumerate([1, 4, 2, 1, 5]):
            checkpoints.save(step, state_of(step, mebibytes))
            assert_restores(checkpoints, step, mebibytes)
    assert_stored(url, 4, 5)


def test_retention_deletes_only_our_own_files(url):
    store(url, 1)
    first = folder_of(url, 1)
    foreign = [
        first / "notes.txt",
        Path(url, "step-00000000", "manifest.json"),
        Path(url, "model.safetensors"),
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    store(url, 2, 3, 4, keep=2)
    assert steps_in(url) == [3, 4]
    assert all(path.read_text() == "mine" for path in foreign)
    assert os.listdir(first) == ["notes.txt"]


def test_a_step_saved_again_replaces_the_first(url):
    with Checkpointer(url, keep=None) as checkpoints:
        checkpoints.save(1, state_of(7))
        checkpoints.save(1, state_of(1))
    assert steps_in(url) == [1]
    assert_stored(url, 1)


def test_a_writer_that_starts_lower_deletes_nothing_newer(url):
    store(url, 100, 200)
    store(url, 1, 2, keep=1)
    assert steps_in(url) == [2, 100, 200]


def test_saves_after_going_back_win_over_the_abandoned(url):
    store(url, 10, 20, 30, 40, keep=None)
    with Checkpointer(url, keep=3) as checkpoints:
        assert_restores(checkpoints, 20, before=30)
        checkpoints.save(25, state_of(25))
    assert steps_in(url) == [10, 20, 25]
    store(url, 26)  # by a writer that has not restored
    assert_stored(url, 26)


def test_nothing_before_a_step_is_said_aloud(url, caplog):
    store(url, 10)
    with Checkpointer(url) as checkpoints:
        assert checkpoints.restore(state_of(0), before=10) is None
        assert "has nothing before step 10" in caplog.text
        with pytest.raises(CheckpointNotFoundError, match=r"no step 5. It has steps \[10\]"):
            checkpoints.restore(state_of(0), step=5)
        assert_restores(checkpoints, 10, step=10)


DAMAGE = {
    "flipped bit": lambda folder: flip_bit(folder / "rank-00000.safetensors", 2 * MIB),
    "flipped header": lambda folder: flip_bit(folder / "rank-00000.safetensors", 20),
    "truncated shard": lambda folder: os.truncate(folder / "rank-00000.safetensors", MIB + 1),
    "missing shard": lambda folder: os.unlink(folder / "rank-00000.safetensors"),
    "flipped manifest": lambda folder: flip_bit(folder / "manifest.json", 120),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_leads_loudly_to_the_checkpoint_before(url, damage, caplog):
    store(url, 10, 20)
    DAMAGE[damage](folder_of(url, 20))
    assert [bool(problems) for problems in verify(url).values()] == [False, True]

    with Checkpointer(url, keep=1) as checkpoints:
        assert_restores(checkpoints, 10)
        assert "step 20 is damaged" in caplog.text
        checkpoints.save(15, state_of(15))
    assert steps_in(url) == [15]


def test_when_all_are_damaged_there_is_no_fresh_start(url):
    store(url, 10, 20)
    for step in (10, 20):
        DAMAGE["flipped bit"](folder_of(url, step))
    with (
        Checkpointer(url) as checkpoints,
        pytest.raises(CheckpointCorruptError, match=r"(?s)Step 20.*Step 10"),
    ):
        checkpoints.restore(state_of(0))


def test_a_lost_manifest_is_no_silent_fresh_start(url, caplog):
    store(url, 10)
    folder = folder_of(url, 10)
    (folder / "manifest.json").unlink()
    with Checkpointer(url) as checkpoints:
        assert checkpoints.restore(state_of(0)) is None
    assert "Starting afresh" in caplog.text
    with pytest.raises(CheckpointCorruptError, match="but no manifest"):
        assert_stored(folder, 10)


def test_only_a_recent_snapshot_stands_in_for_storage_that_cannot_be_read(url, monkeypatch):
    Path(url).touch()
    with Checkpointer(url) as checkpoints:
        checkpoints.save(1, state_of(1), durable=False).result()
        assert_restores(checkpoints, 1)
        monkeypatch.setattr(restoring, "TRUSTED_AGE", timedelta(0))
        with pytest.raises(StorageDeniedError):
            checkpoints.restore(state_of(0))


def test_a_later_format_is_not_taken_for_damage(url, monkeypatch):
    store(url, 10, 20)
    path = folder_of(url, 20) / "manifest.json"
    decoded = manifest.Manifest.decode(path.read_bytes(), "")
    with monkeypatch.context() as later_release:
        later_release.setattr(manifest, "VERSION", 2)
        path.write_bytes(decoded.encode())
    with pytest.raises(CheckpointError, match="format version 2"):
        assert_stored(url, 10)


def test_a_folder_copied_under_another_name_can_be_resumed_and_is_never_deleted(url, tmp_path):
    store(url, 10)
    shutil.copytree(folder_of(url, 10), tmp_path / "best")
    assert_stored(tmp_path / "best", 10)
    store(tmp_path / "best", 11, 12, keep=1)
    assert steps_in(tmp_path / "best") == [10, 12]


def test_a_place_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(StorageDeniedError, match="last save, of step 1"),
        Checkpointer(tmp_path / "file" / "run") as c,
    ):
        c.save(1, state_of(1))


@pytest.mark.parametrize(
    ("attempt", "error"),
    [
        (lambda url: Checkpointer(url, keep=0), "keep must be from 1"),
        (lambda url: Checkpointer(""), "empty"),
        (lambda url: Checkpointer("nowhere://run"), "nowhere"),
        (lambda url: Checkpointer(url, keeper="nonsense"), "not a keeper's address"),
    ],
)
def test_bad_settings_are_refused_up_front(url, attempt, error):
    with pytest.raises(ValueError, match=error):
        attempt(url)


def test_bad_steps_and_use_after_closing_are_refused(url):
    with Checkpointer(url) as checkpoints:
        for step in (-1, 1.5, "1", True):
            with pytest.raises((TypeError, ValueError), match="step must be"):
                checkpoints.save(step, {})
    with pytest.raises(CheckpointError, match="closed"):
        checkpoints.save(1, {})


def test_memory_and_files_stay_flat_over_many_saves(url, start_keeper):
    keeper, state = start_keeper(), state_of(1, 1)
    process = psutil.Process(keeper.pid)

    def usage_after(steps):
        for step in steps:
            checkpoints.save(step, state, durable=step % 50 == 0)
        checkpoints.wait()
        assert keeper.flush(60)
        return process.memory_info().rss, process.num_fds()

    with Checkpointer(url, keeper=keeper.address) as checkpoints:
        memory, files = usage_after(range(101))
        later_memory, later_files = usage_after(range(101, 1001))
        assert len(snapshots_in(keeper.pid)) == 2
    assert later_memory < min(memory + 2 * MIB, 40 * MIB)
    assert later_files == files


def test_closing_leaves_no_process_and_no_memory(url):
    before = psutil.Process().children(), snapshots_in("self")
    store(url, 1, 2, 3)
    assert set(psutil.Process().children()) <= set(before[0])
    assert len(snapshots_in("self")) <= len(before[1])


def test_a_checkpointer_that_is_dropped_finishes_its_save_and_ends_its_keeper(url):
    others = set(psutil.Process().children())
    Checkpointer(url).save(1, state_of(1))
    wait_until(lambda: set(psutil.Process().children()) <= others, "the keeper to end")
    assert steps_in(url) == [1]


def test_the_helpers_import_neither_torch_nor_the_platform(url):
    store(url, 1)
    program = f"""
import sys, outlast_checkpoint as c
with c.Keeper.start("127.0.0.1", "node", "token") as keeper:
    assert keeper.flush(60) and c.list_checkpoints({url!r}) and c.verify({url!r}) and c.open_storage({url!r})
assert not {{"torch", "numpy", "ray", "outlast"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_inference_mode_and_a_default_device_change_nothing(url):
    with Checkpointer(url) as checkpoints:
        with torch.inference_mode():
            checkpoints.save(1, state_of(1))
        for step in (2, 3):
            state, target = state_of(step), {"weights": {}, "progress": {}}
            with torch.device("meta"):
                checkpoints.save(step, state)
                checkpoints.restore(target)
            assert_same(target, state)
