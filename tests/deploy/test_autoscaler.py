"""Ray's own autoscaler, with the provider that starts its nodes as processes, in a network namespace."""

import json

import psutil
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from outlast import JobSpec
from support.hosts import bare_hosts
from support.waiting import wait_until


def group(name, fewest, most, resources):
    return {
        "resources": resources,
        "labels": {"ray.io/node-group": name},
        "node_config": {},
        "min_workers": fewest,
        "max_workers": most,
    }


_STAGES = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 0.03,
    # Ray's wheel lacks the defaults of its type `fake_multinode`, so the class is named and they are below.
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "disable_launch_config_check": True,
        "disable_node_updaters": True,
        "use_node_id_as_ip": True,
    },
    **{f"{stage}_commands": [] for stage in _STAGES},
    "file_mounts": {},
    "cluster_synced_files": [],
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": group("head", 0, 0, {"CPU": 0}),
        "workers": group("workers", 1, 2, {"CPU": 1, "object_store_memory": 80_000_000}),
    },
}


def has_agents(hosts):
    names = {process.pid: process.info["name"] for process in psutil.process_iter(["name"])}
    return any("NodeAgent" in names.get(process.pid, "") for process in hosts.processes_of(0, "head"))


def test_the_cluster_grows_for_a_job_and_shrinks_after_it(tmp_path):
    with bare_hosts(1) as hosts:
        (tmp_path / "autoscaler.json").write_text(json.dumps(CONFIG))
        hosts.install(
            0,
            f"--autoscaling-config {tmp_path / 'autoscaler.json'}",
            AUTOSCALER_UPDATE_INTERVAL_S=1,
            RAY_FAKE_CLUSTER=1,
            RAY_enable_autoscaler_v2=1,
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        )
        (hosts.disk_of(0) / "home" / "fleet.yaml").write_text("rest_after: 1s")
        hosts.start(0, "head")
        hosts.start(0, "controller")
        hosts.wait_for_healthy(1)
        client = hosts.cluster.client
        wait_until(lambda: not has_agents(hosts), "the idle node to rest")

        job = client.submit(JobSpec(name="pair", run="true", workdir=tmp_path, workers=2))
        status = job.wait(timeout=120)
        assert (status.state, status.restarts) == ("SUCCEEDED", 0)

        # The node that the autoscaler removes is not listed as lost, and the other wakes for a check.
        hosts.wait_for_healthy(1)
        (left,) = client.nodes()
        wait_until(lambda: not has_agents(hosts), "the last node to rest")
        assert client.node(left.id).check().state == "HEALTHY"
