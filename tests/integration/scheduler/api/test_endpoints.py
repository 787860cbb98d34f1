import asyncio
import ssl

import httpx
import pytest

from sandfleet import Client, HostError, SandfleetError, Unauthorized
from sandfleet_store.runtime.http_server import serving
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.host.health import health_app
from tests.support.cluster import Cluster
from tests.support.processes import free_port, wait_until
from tests.support.tls import make_certificates


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def new(tmp_path_factory, tls):
    """A fleet on TLS that has no token yet."""
    with Cluster(tmp_path_factory.mktemp("new")) as cluster:
        with cluster.redis.client() as redis:
            redis.flushall()
        cluster.add_server(tls=tls)
        yield cluster


def test_a_new_server_says_how_to_get_the_first_token(new, tls, monkeypatch):
    monkeypatch.setattr("sandfleet.models.local.config.setting", lambda name: None)
    [server] = new.servers
    wait_until(lambda: "sandfleet token bootstrap" in server.log.read_text(), "the hint in the log")
    with Client(server.url, ca_file=tls.ca) as fleet, pytest.raises(Unauthorized, match="token bootstrap"):
        fleet.submit("true")


def test_a_client_refuses_a_server_that_it_cannot_verify(new):
    with Client(new.servers[0].url, token=new.token) as fleet, pytest.raises(SandfleetError) as caught:
        fleet.submit("true")
    assert "SANDFLEET_CA_FILE" in str(caught.value)
    assert not caught.value.retryable


def test_without_redis_a_server_is_alive_but_not_ready_and_keeps_its_address_to_itself(new):
    new.redis.stop()
    try:
        with new.servers[0].http(new.token) as http:
            assert http.get("/healthz").status_code == 200
            for response in map(http.get, ("/readyz", "/metrics", "/v1/jobs")):
                assert (response.status_code, response.json()["detail"]) == (503, "Redis is unreachable")
                assert "retry-after" in response.headers
    finally:
        new.redis.start()


async def test_a_workers_endpoint_serves_tls_and_nothing_else(tls):
    address, settings = f"127.0.0.1:{free_port()}", Settings.load(tls_cert=tls.cert, tls_key=tls.key)
    app = health_app(lambda: None, lambda: "draining", {"attempts": ("Attempts", lambda: 2)})
    trust = ssl.create_default_context(cafile=tls.ca)
    async with serving(app, address, settings), httpx.AsyncClient(verify=trust, trust_env=False) as http:
        health, ready, metrics = await asyncio.gather(
            *(http.get(f"https://{address}/{path}", timeout=60) for path in ("healthz", "readyz", "metrics"))
        )
        with pytest.raises(httpx.TransportError):
            await http.get(f"http://{address}/healthz")
    assert (health.status_code, ready.status_code, ready.text) == (200, 503, "draining\n")
    assert "sandfleet_worker_attempts 2.0" in metrics.text


async def test_an_endpoint_that_cannot_start_says_why(new, tls):
    taken = f"127.0.0.1:{new.servers[0].port}"
    app = health_app(lambda: None, lambda: None, {})
    for flags, says in (
        ({}, f"cannot listen on {taken}"),
        ({"tls_cert": tls.ca, "tls_key": tls.key}, "cannot load .* for TLS"),
    ):
        with pytest.raises(HostError, match=says):
            await serving(app, taken, Settings.load(**flags)).__aenter__()
