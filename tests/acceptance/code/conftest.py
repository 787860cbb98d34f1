import pytest

from tests.support.cluster import Cluster
from tests.support.code import SECRET


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("code")) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=6, cpus=6, memory="4G")
        yield cluster


@pytest.fixture(scope="package")
def fleet(cluster):
    with cluster.client() as fleet:
        fleet.set_secret("KEY", SECRET)
        yield fleet
