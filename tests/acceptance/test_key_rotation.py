"""What the fleet's key protects, with a real server and worker."""

import base64
import secrets

import httpx
import pytest

from tests.support.cluster import SMALL, Cluster, sandfleet
from tests.support.processes import free_port, scaled
from tests.support.relay import Relay


@pytest.fixture(scope="module")
def wire():
    """All that passes between the server and the worker."""
    with Relay(port := free_port(), record=True) as wire:
        wire.settings = {"worker_listen": f"127.0.0.1:{port}", "advertise": f"127.0.0.1:{wire.port}"}
        yield wire


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, wire):
    with Cluster(tmp_path_factory.mktemp("keys")) as cluster:
        cluster.add_server()
        cluster.add_worker(**wire.settings)
        yield cluster


def test_nothing_between_server_and_worker_is_in_the_clear_but_the_probes(cluster, wire):
    marker = secrets.token_hex(12).encode()
    content = marker * 50_000
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
        box.write(marker.decode(), content)
        assert box.read(marker.decode()) == content
        assert box.exec(["echo", marker.decode()]).stdout == marker + b"\n"
    assert len(wire.recorded) > 2 * len(content)
    for text in (marker, base64.b64encode(marker), box.id.encode(), b"HTTP/1.1"):
        assert text not in wire.recorded
    probe = httpx.get(f"http://127.0.0.1:{wire.port}/readyz", timeout=scaled(60), trust_env=False)
    assert (probe.text, b"GET /readyz HTTP/1.1" in wire.recorded) == ("ok\n", True)


def restart(cluster, **keys):
    for part in (*cluster.servers, *cluster.workers):
        part.settings |= keys
        part.stop()
        part.start()


def test_secrets_snapshots_and_webhook_secrets_outlive_the_fleet_key(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_server()
        cluster.add_worker()
        old, new = cluster.env["SANDFLEET_FLEET_KEY"], secrets.token_hex(32)
        signing = cluster.call("GET", "/v1/tenants/default/webhook-secret")
        with (
            cluster.client() as fleet,
            fleet.sandbox(secrets=fleet.set_secret("KEY", "hunter2").name, **SMALL) as box,
        ):
            box.write("file", "kept")
            box.freeze()

            [server] = cluster.servers
            server.settings |= {"fleet_key": new, "old_fleet_key": old}
            server.stop()
            server.start()
            assert box.read("file") == b"kept", "a server with both keys reaches a worker with the old one"
            box.freeze()

            restart(cluster, fleet_key=new, old_fleet_key=old)
            env = {**cluster.env, "SANDFLEET_FLEET_KEY": new}
            sandfleet("key", "rotate", env={**env, "SANDFLEET_OLD_FLEET_KEY": old}, check=True)
            cluster.workers[0].stop()
            cluster.workers.clear()
            restart(cluster, old_fleet_key="")
            cluster.add_worker("fresh", fleet_key=new)
            assert box.exec('cat file; test "$KEY" = hunter2 && echo " and the secret"').stdout == (
                b"kept and the secret\n"
            )
        assert cluster.call("GET", "/v1/tenants/default/webhook-secret") == signing
        assert b"is not the key of the fleet" in sandfleet("key", "rotate", env=cluster.env).stderr
