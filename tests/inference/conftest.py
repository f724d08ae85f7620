import pytest

from support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=3, cpus=1) as cluster:
        yield cluster
