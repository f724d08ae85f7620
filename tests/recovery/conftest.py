import pytest

from support.cluster import Cluster
from support.waiting import wait_until


@pytest.fixture(scope="package")
def _three_nodes():
    with Cluster(nodes=3) as cluster:
        yield cluster


@pytest.fixture
def cluster(_three_nodes):
    """Three healthy nodes and no job, whatever the last test did."""
    yield _three_nodes
    for job in _three_nodes.client.jobs():
        if not job.state.is_final:
            _three_nodes.run("cancel", job.id)

    def is_whole():
        nodes = _three_nodes.client.nodes()
        for node in nodes:
            if node.state == "QUARANTINED":
                _three_nodes.run("node", "release", node.id)
        if sum(node.state == "HEALTHY" for node in nodes) == 3:
            return True
        _three_nodes.run("up", "--nodes", 3)

    wait_until(is_whole, "three healthy nodes")
