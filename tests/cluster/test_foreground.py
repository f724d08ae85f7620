"""`platform up --foreground`, as a service manager sees it. tests/deploy has it beside a real head."""

import os
import signal
import socket
import stat

import psutil
import pytest

from outlast.cluster.home import Home
from support.cluster import Cluster
from support.waiting import wait_until


@pytest.fixture
def cluster():
    with Cluster(nodes=0) as made:
        yield made


@pytest.fixture
def no_head():
    """A port that is ours, and refuses connections."""
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{placeholder.getsockname()[1]}"


def test_it_takes_jobs_while_it_waits_for_ray_and_sigterm_ends_it_cleanly(cluster, no_head, waiter):
    cluster.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    home, options = Home(cluster.home), ("up", "--foreground", "--ray", no_head)
    with cluster.popen(*options, "--checkpoints", "s3://bucket/runs/") as service:
        try:
            plan = wait_until(home.running_plan, "the daemon")
            status = cluster.client.submit(waiter.spec()).status()
            assert (status.state, status.checkpoint_path) == (
                "QUEUED",
                f"s3://bucket/runs/waiter/{status.id}",
            )
            assert stat.S_IMODE(home.token_file.stat().st_mode) == 0o600
            assert f"(pid {service.pid})" in cluster.run(*options, check=False).stderr
            (controller,) = psutil.Process(service.pid).children()
        finally:
            service.send_signal(signal.SIGTERM)
        log = service.communicate()[1]
    assert service.returncode == 0
    assert f"No Ray head answers at {no_head}" in log and log.endswith("Stopping: SIGTERM.\n")
    assert not controller.is_running() and not os.path.exists(plan.temp_dir)
    assert cluster.json("down")["cancelled"] == [status.id]


def test_a_token_that_protects_nothing_is_refused(tmp_path):
    home = Home(tmp_path)
    for text in ("", "\n", "short", "\ufeff" + "a" * 32, "a" * 16 + "\n" + "b" * 16):
        home.token_file.write_text(text)
        with pytest.raises(OSError, match="must hold only a token"):
            home.create_token()
    home.token_file.write_bytes(b"a" * 32 + b"\r\n")
    home.create_token()
    assert home.token() == "a" * 32


def test_a_port_that_is_taken_is_named(cluster, no_head):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = cluster.run("up", "--foreground", "--ray", no_head, "--port", port, check=False)
    assert refused.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in " ".join(refused.stderr.split())
