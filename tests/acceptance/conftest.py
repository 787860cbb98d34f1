import pytest

from tests.support.bases import lend_bases
from tests.support.cluster import SMALL, Embedded

pytest.register_assert_rewrite("tests.support.embedded")


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """One embedded fleet for every test that only runs jobs. Its small guest has a base snapshot."""
    home = tmp_path_factory.mktemp("embedded")
    with Embedded(home, share_bases=True, max_log="1M", pool_size=2, idle_stop=0) as fleet:
        with fleet.client() as client:
            assert client.run("true", **SMALL).state == "succeeded"
        lend_bases(home)
        yield fleet


@pytest.fixture(scope="session")
def sdk(embedded):
    with embedded.client() as client:
        yield client
