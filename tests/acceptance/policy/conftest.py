"""One fleet whose guests have a network, in a world that these tests start on loopback."""

import json
import secrets

import pytest

from tests.support.cluster import Cluster
from tests.support.internet import Internet, need_network

MINTERS = {
    "counter": ["sh", "-c", 'echo "minted-for-$SANDFLEET_JOB_ID-$SANDFLEET_ATTEMPT"'],
    "broken": ["sh", "-c", "echo a-credential-in-an-error >&2; exit 3"],
}


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    need_network()
    with Internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, internet):
    settings = {**internet.settings, "minters": json.dumps(MINTERS), "webhook_allow": "127.0.0.0/8"}
    with Cluster(tmp_path_factory.mktemp("policy"), quarantine_after=0, **settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=16, memory="8G", disk="1T", require_jail=True)
        yield cluster


@pytest.fixture
def tenant(cluster):
    name = f"tenant-{secrets.token_hex(4)}"
    cluster.call("PATCH", f"/v1/tenants/{name}", json={})
    return name


@pytest.fixture
def token(cluster, tenant):
    return cluster.call("POST", "/v1/tokens", json={"tenant": tenant, "roles": ["admin"]})["token"]


@pytest.fixture
def fleet(cluster, token):
    """The admin of a tenant that is this test's alone."""
    with cluster.client(token=token) as client:
        yield client
