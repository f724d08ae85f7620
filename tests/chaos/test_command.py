"""What the command refuses, what it carries over from a spec, and what it leaves behind."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from outlast import JobSpec
from outlast.chaos import fitting, states
from support.waiting import wait_until

CHAOS = [sys.executable, "-m", "outlast", "chaos"]


def test_ctrl_c_leaves_nothing_and_no_other_cluster_is_touched(tmp_path):
    started = tmp_path / "started"
    (tmp_path / "run.sh").write_text(f"env > {started}.new; mv {started}.new {started}; sleep 600")
    (tmp_path / "job.yaml").write_text("name: x\nrun: sh run.sh\n")
    with socket.create_server(("127.0.0.1", 0)) as shared, tempfile.TemporaryDirectory() as temporary:
        env = {
            "PLATFORM_ADDRESS": f"127.0.0.1:{shared.getsockname()[1]}",
            "PLATFORM_HOME": str(tmp_path / "home"),
            "TMPDIR": temporary,
        }
        with subprocess.Popen([*CHAOS, tmp_path], env=os.environ | env) as command:
            try:
                wait_until(lambda: started.exists() or command.poll() is not None, "the job to start", 200)
                processes = psutil.Process(command.pid).children(recursive=True)
            finally:
                command.send_signal(signal.SIGINT)
        assert command.returncode == 130
        assert len(processes) > 5
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                assert process.status() == psutil.STATUS_ZOMBIE, process
        assert list(Path(temporary).glob("outlast*")) == []
        assert not (tmp_path / "home").exists()
        assert env["PLATFORM_ADDRESS"] not in started.read_text()
        shared.setblocking(False)
        with pytest.raises(BlockingIOError):
            shared.accept()


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ("run: 'true'", ["--faults", "kill,meteor"], "takes some of kill,freeze"),
        (
            "run: python t.py --out s3://b/runs/x\ncheckpoint: {path: 's3://b/runs'}",
            [],
            "real checkpoint path",
        ),
    ],
)
def test_bad_usage_is_refused_before_anything_starts(tmp_path, spec, options, words):
    (tmp_path / "t.py").touch()
    (tmp_path / "job.yaml").write_text(f"name: x\n{spec}\n")
    ran = subprocess.run([*CHAOS, tmp_path, *options], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert words in ran.stderr


def test_a_production_spec_is_cut_down_and_cut_off_from_the_outside(tmp_path):
    real = JobSpec(
        name="big",
        run="python train.py --data $DATA",
        workdir=tmp_path,
        workers={"min": 64, "max": 128},
        resources={"cpu": 16, "gpu": 1, "memory": "200GiB"},
        checkpoint={"path": "s3://bucket/big", "resume": "latest"},
        schedule="0 2 * * *",
        webhook="https://example.com/hook",
    )
    sandbox = SimpleNamespace(cpus=1, checkpoints=tmp_path / "own", nodes=lambda: [SimpleNamespace(gpus=0)])
    spec, notices = fitting.fit(real, ["--steps", "5"], sandbox, fitting.workers_for(real))
    assert (spec.schedule, spec.webhook, spec.checkpoint.resume) == (None, None, None)
    assert spec.checkpoint.path == str(tmp_path / "own")
    assert (spec.workers.max, spec.resources.gpu, spec.resources.memory) == (4, 0, None)
    assert spec.argv[-1].endswith("python train.py --data $DATA --steps 5")
    assert len(notices) == 3


@pytest.mark.parametrize(
    ("disturbed", "control", "match"),
    [
        (0, 0, "identical"),
        (1e-6, 0, "within rounding"),
        (1e-3, 1e-6, "different"),
        (1e-3, 1e-3, "within rounding"),
        (0.5, 0.5, "unknown"),
        (float("nan"), 1e-3, "different"),
    ],
)
def test_a_difference_is_weighed_against_what_rounding_does(disturbed, control, match):
    def state(error):
        return {"model": {"weight": lambda: torch.ones(8) + error, "batches": lambda: torch.tensor(10**6)}}

    found, by_rounding = (states.distances(state(0), state(error)) for error in (disturbed, control))
    assert states.compare(found, by_rounding).match == match
