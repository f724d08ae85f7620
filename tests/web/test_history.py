"""The bounded record from which a job's charts are drawn."""

import math
import random
from statistics import fmean

import pytest

from outlast.contract import Report, StepRecord
from outlast.controller import history as module
from outlast.controller.history import MOST_BUCKETS, MOST_SIZES, RECENT_STEPS, History
from outlast.records import JobState, Progress


class Reporter:
    def __init__(self, folder):
        self.folder, self.now, self.sequence = folder, 0.0, 0

    def report(self, losses=None, workers=2, state=JobState.RUNNING):
        self.now, self.sequence = self.now + 1, self.sequence + 1
        steps = [
            StepRecord(time=self.now, step=step, loss=loss, step_seconds=0.1, world_size=workers)
            for step, loss in (losses or {}).items()
        ]
        progress = Progress(state=state, world_size=workers)
        self.last = Report(sequence=self.sequence, progress=progress, steps=steps)
        self.repeat()

    def repeat(self):
        # A new History each time, as after a restart of the controller.
        History(self.folder).record("job", self.last, self.now)

    def read(self):
        return History(self.folder).read("job")


@pytest.fixture
def job(tmp_path):
    return Reporter(tmp_path)


def test_a_long_run_takes_bounded_space_and_keeps_its_one_spike(job):
    for start in range(1, 20_000, 100):
        job.report({step: 99.0 if step == 7777 else 1.0 for step in range(start, start + 100)})
    trace = job.read()
    assert MOST_BUCKETS // 2 <= len(trace.buckets) <= MOST_BUCKETS
    assert sum(bucket.reported for bucket in trace.buckets) == 20_000
    (spike,) = [bucket for bucket in trace.buckets if bucket.highest_loss != 1]
    assert spike.first <= 7777 <= spike.last and (spike.lowest_loss, spike.highest_loss) == (1, 99)
    assert [step.step for step in trace.recent] == list(range(20_001 - RECENT_STEPS, 20_001))
    assert (job.folder / "job.jsonl").stat().st_size < 250_000


@pytest.mark.parametrize("seed", range(5))
def test_buckets_sum_up_exactly_the_steps_that_still_count(job, monkeypatch, seed):
    monkeypatch.setattr(module, "MOST_BUCKETS", 16)
    monkeypatch.setattr(module, "_FOLD_EVERY_BYTES", 2048)
    chance, counted, step, rollbacks = random.Random(seed), {}, 0, 0
    for _ in range(150):
        if counted and chance.random() < 0.1:
            step, rollbacks = max(0, step - chance.randint(3, 30)), rollbacks + 1
        losses = {}
        for _ in range(chance.randint(1, 5)):
            step += chance.randint(1, 3)
            losses[step] = None if chance.random() < 0.2 else chance.uniform(-1, 1)
        counted = {step: loss for step, loss in counted.items() if step < min(losses)} | losses
        job.report(losses)
        if chance.random() < 0.2:
            job.repeat()
    trace = job.read()
    assert 0 < len(trace.rollbacks) <= rollbacks
    assert sum(bucket.reported for bucket in trace.buckets) == len(counted)
    for bucket in trace.buckets:
        within = [loss for step, loss in counted.items() if bucket.first <= step <= bucket.last]
        finite = [loss for loss in within if loss is not None]
        assert (bucket.reported, bucket.not_finite) == (len(within), within.count(None))
        assert bucket.loss == (pytest.approx(fmean(finite)) if finite else None)
        assert bucket.lowest_loss == min(finite, default=None)
        assert bucket.highest_loss == max(finite, default=None)


def test_a_rollback_past_the_recent_steps_loses_no_spike_that_counts(job):
    job.report({step: {1001: 50.0, 3000: 99.0}.get(step, 1.0) for step in range(1, 5000)})
    job.report({1003: 1.0})
    trace = job.read()
    assert max(bucket.highest_loss for bucket in trace.buckets) == 50
    assert trace.buckets[-1].last == 1003
    assert [rollback[1:] for rollback in trace.rollbacks] == [(4999, 1002)]

    job.report({1: 1.0, 2: 1.0})
    assert [bucket.last for bucket in job.read().buckets] == [1, 2]


def test_a_diverging_run_stays_readable(job, monkeypatch):
    monkeypatch.setattr(module, "MOST_BUCKETS", 1)
    job.report({1: 1.7e308, 2: 1.7e308, 3: math.inf, 4: math.nan}, state=JobState.FAILED)
    (bucket,) = job.read().buckets
    assert (bucket.loss, bucket.not_finite) == (1.7e308, 2)


def test_world_size_follows_reports_without_steps_and_the_gap_between_supervisors(job):
    for workers in (0, 3, 3, 2, 2):
        job.report(workers=workers)
    job.now, job.sequence = 100.0, 0
    job.report(workers=3)
    job.report(workers=3, state=JobState.SUCCEEDED)
    assert job.read().sizes == [(2, 3), (4, 2), (5, 0), (101, 3), (102, 0)]


def test_a_flapping_size_is_thinned_and_keeps_its_deepest_dip(job):
    for turn in range(3 * MOST_SIZES):
        job.report(workers=1 if turn == 100 else 7 + turn % 2)
    sizes = job.read().sizes
    assert len(sizes) <= MOST_SIZES and sizes == sorted(sizes)
    assert (sizes[0], sizes[-1]) == ((1, 7), (job.now, 8)) and (101, 1) in sizes


def test_a_torn_line_costs_only_itself(job):
    job.report({1: 1.0})
    job.report({2: 1.0})
    file = job.folder / "job.jsonl"
    file.write_bytes(file.read_bytes()[:-5])
    job.report({3: 1.0})
    assert [bucket.first for bucket in job.read().buckets] == [1, 3]


def test_a_file_that_cannot_be_written_fails_no_report(job, caplog):
    (job.folder / "job.jsonl").symlink_to(job.folder / "missing" / "file")
    job.report({1: 1.0})
    assert "cannot be written" in caplog.text


def test_a_forgotten_job_leaves_nothing(job):
    job.report({1: 1.0}, state=JobState.SUCCEEDED)
    History(job.folder).forget("job")
    assert not any(job.folder.iterdir()) and job.read().buckets == []
