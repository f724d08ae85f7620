import pytest

from support.cluster import Cluster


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
    for node in _three_nodes.client.nodes():
        if node.state == "QUARANTINED":
            _three_nodes.run("node", "release", node.id)
    if sum(node.state == "HEALTHY" for node in _three_nodes.client.nodes()) < 3:
        _three_nodes.run("up", "--nodes", 3)
