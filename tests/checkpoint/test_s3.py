"""S3, served by MinIO or moto, through a proxy that misbehaves on demand."""

import threading
from itertools import count

import pytest
import torch

from outlast_checkpoint import (
    Checkpointer,
    StorageDeniedError,
    StorageUnavailableError,
    list_checkpoints,
    open_storage,
    verify,
)
from support.checkpoints import MIB, assert_restores, assert_stored, save_on, state_of, steps_in, store
from support.s3 import BUCKET, CREDENTIALS, find_minio
from support.waiting import wait_until


def test_parts_go_up_in_parallel_and_only_the_bytes_needed_come_down(s3_url, proxy, start_keeper, join):
    together = threading.Barrier(4, timeout=60)
    proxy.meddle = lambda method, path: together.wait() if "partNumber" in path else None
    ranks = join(s3_url, [start_keeper("a"), start_keeper("b")], 1, keep=1)
    state = {**state_of(1, 24), "head": torch.arange(100.0)}
    for step in (1, 2):
        for future in [rank.save(step, state) for rank in ranks]:
            future.result(60)
    fs, path = open_storage(s3_url)
    assert len(fs.find(path)) == 3
    assert sum("partNumber" in path for _, path in proxy.requests) == 8

    with Checkpointer(s3_url) as checkpoints:
        restored, before = {"head": None}, proxy.bytes_served
        assert checkpoints.restore(restored) == 2
        assert restored["head"].equal(state["head"])
        assert proxy.bytes_served - before < 2.1 * MIB
        checkpoints.restore(restored := {"weights": {}})
        assert restored["weights"]["large"].equal(state["weights"]["large"])


def test_a_run_of_errors_is_ridden_out(s3_url, proxy):
    troubles = [(503, "SlowDown"), (500, "InternalError"), "drop", None, (502, "BadGateway"), None, None]
    numbers = count()
    proxy.meddle = lambda method, path: troubles[next(numbers) % len(troubles)]
    with Checkpointer(s3_url) as checkpoints:
        checkpoints.save(1, state_of(1, 9))
    assert_stored(s3_url, 1, 9)
    assert next(numbers) > 2 * len(troubles)


def test_an_outage_fails_saves_loudly_and_is_never_a_fresh_start(s3_url, proxy, caplog):
    with Checkpointer(s3_url, retry_for=0.3) as checkpoints:
        checkpoints.save(1, state_of(1)).result()
        proxy.meddle = lambda method, path: "drop"
        with pytest.raises(StorageUnavailableError, match=r"in 0\.3 s of trying"):
            checkpoints.save(2, state_of(2)).result()
        with Checkpointer(s3_url, retry_for=0.3) as newcomer, pytest.raises(StorageUnavailableError):
            newcomer.restore(state_of(0))
        assert_restores(checkpoints, 2)
        assert "from memory alone" in caplog.text

        proxy.meddle = lambda method, path: None
        checkpoints.save(3, state_of(3))
    assert steps_in(s3_url) == [1, 3]

    proxy.meddle = lambda method, path: (
        (503, "SlowDown") if "step-00000003" in path and "rank-" in path else None
    )
    with Checkpointer(s3_url, retry_for=0.3) as checkpoints, pytest.raises(StorageUnavailableError):
        checkpoints.restore(state_of(0))  # an outage is no reason to go back to step 1


def test_slow_storage_bounds_the_saves_in_flight(s3_url, proxy, start_keeper):
    keeper, flowing = start_keeper(), threading.Event()
    proxy.meddle = lambda method, path: flowing.wait(60) if method == "PUT" else None
    with Checkpointer(s3_url, keeper=keeper.address) as checkpoints:
        futures = [checkpoints.save(step, state_of(step)) for step in (1, 2)]
        third = threading.Thread(target=checkpoints.save, args=(3, state_of(3)))
        third.start()
        wait_until(lambda: any(method == "PUT" for method, _ in proxy.requests), "the upload")
        assert not keeper.flush(0.1)
        assert (
            not checkpoints.can_save() and third.is_alive() and not any(future.done() for future in futures)
        )
        flowing.set()
        third.join()
    assert steps_in(s3_url) == [1, 2, 3]
    assert not any(verify(s3_url).values())


def test_a_refusal_is_final_at_first_and_passing_once_storage_has_worked(s3_url, proxy):
    def refuse(times):
        left = iter(range(times))
        proxy.meddle = lambda method, path: (400, "ExpiredToken") if next(left, None) is not None else None

    with Checkpointer(s3_url) as checkpoints:
        refuse(1)
        with pytest.raises(StorageDeniedError):
            checkpoints.restore(state_of(0))
        refuse(1)
        with pytest.raises(StorageDeniedError):
            checkpoints.save(1, state_of(1)).result()
        save_on([checkpoints], 2)
        refuse(3)
        save_on([checkpoints], 3)
    assert steps_in(s3_url) == [2, 3]


@pytest.mark.skipif(not find_minio(), reason="moto accepts any credentials")
def test_renewed_credentials_reach_the_keeper(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "out-of-date")
    with Checkpointer(s3_url) as checkpoints:
        with pytest.raises(StorageDeniedError):
            checkpoints.save(1, state_of(1)).result()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", CREDENTIALS["AWS_SECRET_ACCESS_KEY"])
        checkpoints.save(2, state_of(2))
    assert steps_in(s3_url) == [2]


def test_a_missing_bucket_is_no_fresh_start(proxy):
    with pytest.raises(StorageDeniedError, match="bucket does not exist"):
        assert_stored(f"s3://{BUCKET}-misspelt/run", None)


def test_truncated_and_missing_shards_lead_to_the_checkpoint_before(s3_url):
    store(s3_url, 1, 2, 3)
    fs, _ = open_storage(s3_url)
    _, second, third = (f"{checkpoint.url}/rank-00000.safetensors" for checkpoint in list_checkpoints(s3_url))
    fs.pipe_file(third, b"")
    fs.rm_file(second)
    assert_stored(s3_url, 1)
