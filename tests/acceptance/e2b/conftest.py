import pytest
from e2b import Sandbox

from sandfleet.models.http.e2b import key_of_token
from tests.support.cluster import Cluster
from tests.support.e2b import BUSYBOX, CODE, point_sdks_at
from tests.support.processes import scaled


@pytest.fixture(scope="session")
def e2b_fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("e2b"), e2b=True, e2b_wait=scaled(240)) as cluster:
        cluster.add_server()
        cluster.add_worker(cpus=8, slots=8, memory="8G")
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def front(e2b_fleet):
    with pytest.MonkeyPatch.context() as patch:
        point_sdks_at(patch, e2b_fleet.servers[0].url, key_of_token(e2b_fleet.token))
        yield e2b_fleet


@pytest.fixture
def create():
    """Makes small sandboxes, and kills them afterwards."""
    made = []

    def make(**options):
        defaults = {} if "template" in options else BUSYBOX
        made.append(Sandbox.create(**{**defaults, "request_timeout": scaled(300), **options}))
        return made[-1]

    yield make
    for each in made:
        each.kill()


@pytest.fixture(scope="module")
def box(front):
    """One sandbox of `code` for a module's tests."""
    with Sandbox.create(**CODE, timeout=3600, request_timeout=scaled(300)) as sandbox:
        yield sandbox
