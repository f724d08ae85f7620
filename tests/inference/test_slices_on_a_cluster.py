"""A real Ray node with three fake GPUs: one cut by its operator, one marked for partitioning, one whole."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from outlast import JobSpec
from outlast.client import Refused
from outlast.inference.mig.inventory import MARK_VARIABLE
from support.cluster import Cluster, agents_of
from support.mig import STATE_VARIABLE, MigMachine
from support.waiting import wait_until

HERE = Path(__file__).parent
# It says which devices it has, and stays until a file appears.
SCRIPT = 'echo "devices $LOCAL_RANK $CUDA_VISIBLE_DEVICES"; while [ ! -e "$DONE" ]; do sleep 0.1; done'


@pytest.fixture(scope="module")
def machine():
    with tempfile.TemporaryDirectory() as folder:
        machine = MigMachine(Path(folder, "gpus.json"), "H100", "H100", "H100")
        machine.fixed = machine.cut(0, ("2g.20gb", 0), ("3g.40gb", 4))
        yield machine


@pytest.fixture(scope="module")
def cluster(machine):
    variables = {STATE_VARIABLE: str(machine.path), MARK_VARIABLE: "1", "PYTHONPATH": str(HERE / "site")}
    with Cluster(nodes=1, cpus=16, env=variables) as cluster:
        (cluster.folder / "code").mkdir()
        shutil.copy(HERE.parent / "scripts/served.py", cluster.folder / "code")
        yield cluster


def submit(cluster, name, resources, kind="inference", **spec):
    spec = spec if "service" in spec else {"run": SCRIPT, **spec}
    done = {"DONE": str(cluster.folder / f"{name}.done")}
    workdir = cluster.folder / "code"
    return cluster.client.submit(
        JobSpec(name=name, kind=kind, workdir=workdir, resources=resources, env=done, **spec)
    )


def devices(job, count):
    def said():
        assert not job.status().state.is_final, job.status().failure
        found = [line.split()[-1] for line in job.logs().splitlines() if "devices 0 " in line]
        return len(found) >= count and found

    return wait_until(said, f"{job.name} to name its devices", timeout=200)


def finish(cluster, job):
    (cluster.folder / f"{job.name}.done").touch()
    assert job.wait(timeout=100).state == "SUCCEEDED"


def test_slices_and_whole_gpus_are_shared_out_and_given_back(cluster, machine):
    with pytest.raises(Refused, match=r"needs a 1g\.5gb slice, but the cluster's GPUs offer only 1g\.10gb"):
        submit(cluster, "wrong", {"mig": "1g.5gb"})

    large = submit(cluster, "large", {"mig": "3g.40gb"})
    small = submit(cluster, "small", {"gpu_memory": "8GB"}, workers=3)
    served = submit(cluster, "served", {"mig": "2g.20gb"}, service={"class": "served.py:Puppet", "batch": 2})
    assert devices(large, 1) == [machine.fixed[1]]
    given = devices(small, 3)
    with cluster.client.service(served.id) as service:
        given.append(service({"env": "CUDA_VISIBLE_DEVICES"})["env"])
    made = machine.layout(1)
    assert len(set(given)) == 4 and set(given) == {machine.fixed[0], *made.values()}
    assert machine.layout(2) is None

    (node,) = cluster.json("mig", "list")
    assert sorted(node["jobs"].values()) == [large.id, served.id, small.id, small.id, small.id]
    assert f"3g.40gb  {machine.fixed[1]}  {large.id}" in cluster.run("mig", "list").stdout

    # Neither a new controller nor a new agent disturbs a slice, or forgets which GPUs Ray may not hand out.
    (agent,) = agents_of(cluster.client.nodes()[0].pid)
    agent.kill()
    os.kill(cluster.info["controller_pid"], signal.SIGKILL)
    first, second = (submit(cluster, name, {"gpu": 1}, "training") for name in ("first", "second"))
    assert devices(first, 1) == ["2"]
    assert second.status().state == "QUEUED"
    assert machine.layout(1) == made and small.status().restarts == served.status().restarts == 0

    finish(cluster, small)
    served.cancel()
    assert devices(second, 1) == ["1"]
    assert machine.layout(1) is None and list(machine.layout(0).values()) == machine.fixed
    assert machine.read()["changes"].count("DeviceSetMigMode") == 2
