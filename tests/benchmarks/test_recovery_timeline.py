"""The recovery benchmark's measures, on logs whose answer is known."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

timeline = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/recovery/timeline.py"))
)


def log(*steps):
    """From (time, step, world size), an entry for each rank."""
    return [
        timeline.Entry(time, step, rank, size, 100 + rank)
        for time, step, size in steps
        for rank in range(size)
    ]


def test_redone_steps_do_not_count_as_recovery():
    entries = log((0.1, 1, 3), (0.2, 2, 3), (1.0, 1, 2), (1.1, 2, 2), (1.2, 3, 2), (1.5, 4, 3))

    assert timeline.first_beyond(entries, fault=0.21).time == 1.2
    assert timeline.first_beyond(entries, fault=0.21, world_size=3).time == 1.5
    assert timeline.first_beyond(entries, fault=1.6) is None


def test_a_later_stall_counts_even_when_fewer_ranks_step_faster():
    times = [0.3, 0.35, 0.4, 0.45, 0.9, 0.95, 1.0]
    entries = log((0.1, 1, 3), *((time, step, 2) for step, time in enumerate(times, start=2)))

    assert timeline.time_lost(entries, 0.11, entries[-1], step_seconds=0.1) == pytest.approx(0.15 + 0.4)


def test_a_job_is_steady_only_when_all_ranks_have_completed_the_same_steps():
    entries = log((0.1, 1, 2), (0.2, 2, 3), (0.3, 3, 3), (0.5, 4, 3))

    assert timeline.mean_step_seconds(timeline.steady_steps(entries, 3)) == pytest.approx(0.15)
    assert timeline.steady_steps(entries, 4) is None
    assert timeline.steady_steps(entries[:-1], 2) is None
