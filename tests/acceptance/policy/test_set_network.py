"""A sandbox's network changes while it lives."""

import asyncio
import json
import secrets

import pytest

from sandfleet import AsyncClient, Conflict, Forbidden, InvalidRequest
from tests.support.cluster import SMALL, Cluster
from tests.support.faults import signal_vms
from tests.support.internet import GREETING
from tests.support.processes import wait_until

AWAKE = {**SMALL, "idle_timeout": 0}
A, B, BOTH = ({"allow": hosts} for hosts in (["a.test"], ["b.test"], ["a.test", "b.test"]))


def reached(box):
    script = "for host in a b; do wget -qO /dev/null http://$host.test/ && echo $host; done"
    return "".join(box.exec(script).stdout.decode().split())


def open_connections(box):
    return box.exec("netstat -tn").stdout.count(b"ESTABLISHED")


def said(process):
    return b"".join(chunk.data for chunk in process.logs())


def test_a_sandbox_without_a_network_gets_one_and_loses_it_and_both_are_audited(cluster, fleet, token):
    def cli(*arguments):
        return cluster.cli("sandbox", "set-network", box.id, *arguments, token=token)

    with fleet.sandbox(**AWAKE) as box:
        assert reached(box) == ""
        assert box.set_network(BOTH).network.allow == BOTH["allow"]
        assert reached(box) == "ab"
        assert json.loads(cli("--allow", "b.test", "--json").stdout)["network"]["allow"] == ["b.test"]
        assert b"either --none" in cli().stderr
        with pytest.raises(InvalidRequest, match="URLs"):
            box.set_network({"allow": ["https://a.test/"]})
        with pytest.raises(InvalidRequest, match="nowhere"):
            box.set_network({"packages": ["nowhere"]})
        assert reached(box) == "b"
        assert not box.set_network(None).network
        assert reached(box) == ""
        events = [each for each in fleet.audit(box.id) if each["event"] == "sandbox.network_set"]
        assert [each["network"] for each in events] == [BOTH, B, "none"]
        assert all(each["actor"] for each in events)


def test_only_the_connections_that_are_no_longer_allowed_are_cut(fleet, internet):
    port = internet.echo.port
    echoes = [f"a.test:{port}", f"b.test:{port}"]
    with fleet.sandbox(network={"allow": [*echoes, "a.test", "b.test"]}, **AWAKE) as box:
        stays, goes = (box.spawn(["nc", *each.split(":")], interactive=True) for each in echoes)
        web = box.spawn(["nc", "a.test", "80"], interactive=True)
        web.write("GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
        wait_until(lambda: all(map(said, (stays, goes, web))), "the first answers")
        box.set_network({"allow": [echoes[0], "a.test"]})
        wait_until(lambda: open_connections(box) == 2, "the reset to arrive")
        stays.write("more")
        wait_until(lambda: said(stays) == GREETING + b"more", "the echo")
        web.write("GET / HTTP/1.1\r\nHost: b.test\r\n\r\n")
        wait_until(lambda: b"403 Forbidden" in said(web), "the new rules to apply to an old connection")
        assert box.exec(f"nc b.test {port} </dev/null").exit_code


@pytest.mark.full
def test_a_brokered_key_works_only_while_its_host_is_allowed_and_its_connection_is_cut(fleet, internet):
    fleet.set_secret("KEY", key := f"sk-{secrets.token_hex(12)}", hosts=["api.test"])
    call, api = 'curl -sS -H "x-key: $KEY" https://api.test', {"allow": ["api.test"]}
    with fleet.sandbox(network=api, secrets=["KEY"], idle_timeout=0, network_rate="64K") as box:
        download = box.spawn(f"{call}/bytes/{1 << 30} -o got")
        wait_until(lambda: box.exec("test -s got").exit_code == 0, "the download")
        box.set_network(None)
        assert b"reset" in download.wait(120).stderr
        assert box.exec('echo "[$SSL_CERT_FILE]"; cat /etc/sandfleet/ca.pem').stdout == b"[]\n"
        [child] = box.fork()
        with child:
            assert child.exec(call).exit_code
        box.set_network(api)
        assert box.exec(call).exit_code == 0
        assert internet.https.requests[-1][1]["x-key"] == key


@pytest.mark.full
def test_a_frozen_sandbox_stays_frozen_and_its_copies_get_no_more_than_it_has_then(fleet):
    with fleet.sandbox(network=A, **AWAKE) as box:
        earlier = box.snapshot()
        box.freeze()
        assert box.set_network(B).state == "frozen"
        [child] = box.fork()
        with child:
            assert (reached(box), reached(child)) == ("b", "b")
            with pytest.raises(Forbidden, match=r"could not reach the destination a\.test"):
                child.set_network(BOTH)
            child.set_network(None)
            child.set_network(B)
            assert reached(child) == "b"
        box.set_network(None)
        with pytest.raises(Forbidden, match=r"could not reach the destination b\.test"):
            fleet.submit("true", from_=box.snapshot().id, network=B)
        assert fleet.run("wget -qO- http://a.test/", from_=earlier.id, network=A).state == "succeeded"


def test_the_policy_limits_it_and_a_rule_holds_it_until_someone_else_approves(cluster, tenant, token, fleet):
    rule = {"what": "sandbox", "network": True, "reason": "it can reach the outside"}
    policy = {"destinations": ["a.test", "b.test"], "registries": [], "hold": [rule]}
    cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": policy})
    approving = cluster.call("POST", "/v1/tokens", json={"tenant": tenant, "roles": ["approve"]})["token"]
    with fleet.sandbox(**AWAKE) as box, cluster.client(token=approving) as approver:
        for wider in ({"allow": ["*"]}, {"packages": ["pypi"]}):
            with pytest.raises(Forbidden, match="by the policy"):
                box.set_network(wider)
        for number, network in ((1, A), (1, A), (2, BOTH)):
            with pytest.raises(Forbidden, match=f"it can reach the outside.*--change {number}"):
                box.set_network(network)
        [held] = approver.sandboxes(state="held")
        assert (held.state, held.held_change.network.allow) == ("running", BOTH["allow"])
        for seen in (None, 1):
            with pytest.raises(Conflict, match="is number 2"):
                approver.approve(box.id, change=seen)
        with pytest.raises(Forbidden, match="someone else"):
            fleet.approve(box.id, change=2)
        assert approver.reject(box.id, change=2).state == "running"
        with pytest.raises(Forbidden, match="was rejected"):
            box.set_network(BOTH)
        with pytest.raises(Forbidden, match="--change 3"):
            box.set_network(A)
        assert b"3, by " in cluster.cli("sandbox", "show", box.id, token=approving, check=True).stdout
        cluster.cli("approve", box.id, "--change", "3", token=approving, check=True)
        assert (reached(box), list(approver.sandboxes(state="held"))) == ("", [])
        for network in (A, None, {"allow": ["a.test:80"]}):
            box.set_network(network)
        assert reached(box) == "a"
        with pytest.raises(Forbidden, match="is held"):
            box.set_network(B)

        box.freeze()
        cluster.call("PATCH", f"/v1/tenants/{tenant}", json={"policy": {"destinations": []}})
        with pytest.raises(Conflict, match="present policy"):
            box.resume()
        box.set_network(None)
        assert reached(box) == ""


def test_a_late_repeat_undoes_no_later_change(cluster, fleet, token):
    async def narrow():
        async with cluster.client(token=token, kind=AsyncClient) as client:
            return await (await client.get_sandbox(box.id)).set_network("none")

    with fleet.sandbox(**AWAKE) as box, cluster.servers[0].http(token) as http:
        request = {"json": A, "headers": {"Sandfleet-Request-Id": secrets.token_hex(16)}}
        assert (
            http.post(f"/v1/sandboxes/{box.id}/network", **request).json()["network"]["allow"] == A["allow"]
        )
        assert not asyncio.run(narrow()).network
        assert http.post(f"/v1/sandboxes/{box.id}/network", **request).json()["network"]["allow"] == []
        assert reached(box) == ""


@pytest.mark.full
def test_a_guest_that_refuses_its_settings_still_loses_its_access_and_gets_them_at_a_repeat(fleet):
    with fleet.sandbox(network=BOTH, **AWAKE) as box:
        box.exec("mount -t tmpfs -o ro none /etc/sandfleet")
        box.set_network(None)
        assert reached(box) == ""
        with pytest.raises(Conflict, match="not the settings"):
            box.set_network(A)
        box.exec("umount /etc/sandfleet")
        box.set_network(A)
        assert (reached(box), box.exec('test -s "$SSL_CERT_FILE"').exit_code) == ("a", 0)


@pytest.mark.full
def test_it_holds_through_a_rescue_and_a_move(tmp_path, internet):
    with Cluster(tmp_path, quarantine_after=0, **internet.settings) as cluster:
        cluster.add_server()
        first = cluster.add_worker()
        with cluster.client() as fleet, fleet.sandbox(network=A, **AWAKE) as box:
            box.set_network(B)
            signal_vms(first, 9)
            wait_until(lambda: box.status().rescued_at, "the rescue", 120)
            with pytest.raises(Forbidden, match=r"could not reach the destination a\.test"):
                fleet.submit("true", from_=box.status().snapshot, network=A)
            box.resume()
            assert reached(box) == "b"
            second = cluster.add_worker()
            first.stop()
            assert (reached(box), box.status().worker) == ("b", second.name)
