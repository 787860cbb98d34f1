import pytest

from tests.support.cluster import Cluster
from tests.support.containers import DOCKER
from tests.support.stacks import import_busybox


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("compose")) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=12, cpus=16, memory="16G", disk="1T")
        yield cluster


@pytest.fixture(scope="package")
def fleet(cluster, tmp_path_factory):
    """Has the template `busybox`, for which `tools.test/busybox:1` is an alias."""
    with cluster.client() as client:
        client.submit("true", **DOCKER)  # so that Docker starts while the images are made
        import_busybox(client, tmp_path_factory.mktemp("images"))
        yield client
