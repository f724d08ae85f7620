"""The built wheel is whole: it runs a job with the checkout out of reach."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

CHECKOUT = Path(__file__).parents[2]


def test_the_wheel_runs_a_job_from_elsewhere(tmp_path):
    (wheel,) = WheelBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    venv.create(environment := tmp_path / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    # A path line lends the dependencies without the editable install, whose own .pth file it does not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (project := tmp_path / "project").mkdir()
    (project / "job.yaml").write_text("name: hello\nrun: python hello.py\n")
    (project / "hello.py").write_text("import outlast\nprint(outlast.init().world_size, outlast.__file__)\n")

    def platform(*arguments):
        env = os.environ | {"PLATFORM_HOME": str(tmp_path / "home")}
        command = [environment / "bin/platform", *arguments]
        return subprocess.run(
            command, cwd=project, env=env, text=True, stdout=subprocess.PIPE, check=True
        ).stdout

    try:
        assert json.loads(platform("submit", "job.yaml", "--json"))["state"] == "SUCCEEDED"
        assert f"1 {packages}" in platform("logs", "hello")
    finally:
        platform("down")
