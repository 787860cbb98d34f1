"""A create for which there is no room."""

import pytest
from e2b import Sandbox

from tests.support.e2b import BUSYBOX
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def waiting(front):
    """The key of a tenant whose one CPU is taken, and a function that lists its sandboxes' states."""
    key = front.add_tenant("crowded", max_cpus=1)
    with Sandbox.create(**BUSYBOX, api_key=key), front.client(token=key) as fleet:
        yield key, lambda: [each.state for each in fleet.sandboxes() if each.state != "destroyed"]


def test_it_waits_and_then_fails_with_the_reason_and_leaves_nothing(front, waiting):
    (key, states), hasty = waiting, front.add_server(e2b_wait=1)
    with pytest.raises(Exception, match=r"503.*did not start within 1 s.*crowded"):
        Sandbox.create(**BUSYBOX, api_key=key, api_url=hasty.url)
    assert states() == ["running"]
    hasty.stop()


def test_a_client_that_gives_up_first_leaves_nothing_either(waiting):
    key, states = waiting
    with pytest.raises(Exception, match=r"(?i)time"):
        Sandbox.create(**BUSYBOX, api_key=key, request_timeout=1, retries=0)
    wait_until(lambda: states() == ["running"], "the sandbox that waited to be destroyed", 20)
