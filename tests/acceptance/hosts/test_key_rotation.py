"""What the fleet's key protects, with a real server and worker."""

import base64
import io
import json
import secrets

import httpx
import pytest
from cryptography import x509

from sandfleet_store.chunks import pack
from sandfleet_store.secrets.cipher import Decrypting
from sandfleet_store.secrets.keys import Keyring, derive
from tests.support.cluster import SMALL, Cluster, sandfleet
from tests.support.internet import Internet, need_network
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


def restart(parts, **keys):
    for part in parts:
        part.settings |= keys
        part.stop()
        part.start()


def opened_by(fleet_key, cluster):
    """For each part and pack in the store, whether this key opens it without Redis."""
    keyring, found = Keyring((derive(fleet_key.encode(), "first generation"),)), []
    for part in (cluster.folder / "objects/parts").glob("[0-9a-f]*"):
        stored, name = part.read_bytes(), part.name.partition("-")[0]
        try:
            if stored.startswith(pack.MAGIC):
                found.append(bool(pack.PackHead(stored, keyring, name).slots))
            else:
                found.append(bool(Decrypting(io.BytesIO(stored), keyring, name).read(1)))
        except ValueError:
            found.append(False)
    return found


@pytest.mark.full
def test_secrets_and_snapshots_outlive_the_fleet_key_which_then_opens_nothing(cluster):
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

        restart(cluster.workers, fleet_key=new, old_fleet_key=old)
        assert box.read("file") == b"kept"
        assert set(opened_by(old, cluster)) == {True}
        env = {**cluster.env, "SANDFLEET_FLEET_KEY": new, "SANDFLEET_OLD_FLEET_KEY": old}
        assert json.loads(sandfleet("key", "rotate", "--json", env=env, check=True).stdout)["parts"]
        assert set(opened_by(old, cluster)) == {False}
        assert box.read("file") == b"kept", "it runs on through the rotation"
        box.freeze()

        cluster.workers.pop().stop()
        restart(cluster.servers, old_fleet_key="")
        cluster.add_worker("fresh", fleet_key=new)
        assert box.exec('cat file; test "$KEY" = hunter2 && echo " and the secret"').stdout == (
            b"kept and the secret\n"
        )
    assert cluster.call("GET", "/v1/tenants/default/webhook-secret") != signing
    assert b"is not the key of the fleet" in sandfleet("key", "rotate", env=cluster.env).stderr


# It loads the authority and the placeholder once, and calls the API when it has read a line.
CALLER = """
import os, ssl, sys, urllib.request as r
trust = ssl.create_default_context()
asked = r.Request("https://api.test/", headers={"x-key": os.environ["KEY"]})
print("ready", flush=True)
sys.stdin.readline()
print(r.urlopen(asked, context=trust).status)
"""


def trusted(box):
    return {each.subject for each in x509.load_pem_x509_certificates(box.read("/etc/sandfleet/ca.pem"))}


@pytest.mark.full
def test_a_frozen_guest_goes_on_using_a_brokered_secret_and_stops_trusting_the_old_authority(tmp_path):
    need_network()
    with Internet(tmp_path / "internet") as internet, Cluster(tmp_path, **internet.settings) as cluster:
        cluster.add_server()
        cluster.add_worker()
        granted = {"secrets": ["KEY"], "network": {"allow": ["api.test"]}}
        with cluster.client() as fleet:
            fleet.set_secret("KEY", "the-real-value", hosts=["api.test"])
            with fleet.sandbox(**granted) as box:
                before = trusted(box)
                placeholder = box.exec("echo $KEY").stdout
                running = box.spawn(["python3", "-c", CALLER], interactive=True)
                next(running.logs(follow=True))
                box.freeze()
                sandfleet("key", "rotate", env=cluster.env, check=True)
                running.write(b"\n")
                assert running.wait().stdout == b"ready\n200\n"
                assert box.exec('curl -fsS -H "x-key: $KEY" https://api.test/').exit_code == 0
                assert [headers["x-key"] for _, headers, _ in internet.https.requests] == [
                    "the-real-value"
                ] * 2
                assert len(before - trusted(box)) == len(trusted(box) - before) == 1
            assert fleet.run("echo $KEY", **granted, **SMALL).stdout != placeholder
