import pytest

from tests.support.cluster import Cluster
from tests.support.registries import Registries


@pytest.fixture(scope="package")
def registries():
    with Registries() as registries:
        yield registries


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, registries):
    settings = {"retention_every": 0.5, "keep_parts": 1, **registries.settings}
    with Cluster(tmp_path_factory.mktemp("templates"), **settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=4, memory="6G", disk="1T")
        yield cluster


@pytest.fixture
def fleet(cluster):
    with cluster.client() as client:
        yield client
