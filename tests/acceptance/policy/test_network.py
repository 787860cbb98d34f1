import os
import time

import pytest

from sandfleet import Forbidden
from tests.support.cluster import SMALL
from tests.support.internet import GREETING, Web, loopback_address
from tests.support.processes import scaled, wait_until

GET = "wget -qO-"


def decisions(result):
    return {(each.host, each.port, each.allowed) for each in result.network.decisions}


def test_nothing_leaves_by_default_and_the_result_says_what_was_tried(fleet, internet):
    internet.names.asked.clear()
    result = fleet.run(f"{GET} http://a.test/", timeout=20, **SMALL)
    assert (result.state, b"bad address" in result.stderr) == ("failed", True)
    assert [(each.host, each.reason) for each in result.network.denied] == [
        ("a.test", "the job has no network")
    ]
    assert internet.names.asked == []
    assert fleet.run("true", **SMALL).network is None


def test_traffic_keeps_a_sandbox_awake(fleet):
    times = round(scaled(24))  # for twice its idle timeout
    fetching = f"(for n in $(seq {times}); do {GET} http://a.test/ >> got; sleep 0.5; done) >/dev/null 2>&1 &"
    with fleet.sandbox(network={"allow": ["a.test"]}, idle_timeout=scaled(6), **SMALL) as box:
        box.exec(fetching)
        wait_until(lambda: box.state == "frozen", "the sandbox to freeze", 120)
        assert box.read("got").count(b"\n") == times


def test_another_name_is_refused_and_logged_and_never_looked_up(fleet, internet):
    internet.names.asked.clear()
    result = fleet.run(f"{GET} http://a.test/; {GET} http://b.test/", network={"allow": ["a.test"]}, **SMALL)
    assert (result.exit_code, result.stdout.decode()) == (1, f"{internet.address}\n")
    assert decisions(result) == {("a.test", 80, True), ("b.test", None, False)}
    assert internet.names.asked == ["a.test"]

    def noted():
        return [each["host"] for each in fleet.audit(result.id) if each["event"] == "network.denied"]

    assert wait_until(noted, "the audit trail") == ["b.test"]


def test_only_the_allowed_name_and_port_of_a_shared_address_are_reached(fleet, internet):
    before = len(internet.http.requests), internet.echo.connections
    script = f"""
        printf 'GET / HTTP/1.1\\r\\nHost: b.test\\r\\n\\r\\n' | nc a.test 80 | head -n 1
        nc a.test {internet.echo.port} </dev/null || echo no other port
        nslookup -type=AAAA a.test | grep -q 'Address: .*:.*:' || echo no IPv6 address
        ip -6 route 2>/dev/null | grep -q default || echo no IPv6 route
    """
    result = fleet.run(script, network={"allow": ["a.test"]}, **SMALL)
    assert result.stdout.splitlines() == [
        b"HTTP/1.1 403 Forbidden",
        b"no other port",
        b"no IPv6 address",
        b"no IPv6 route",
    ]
    assert {("b.test", 80, False), ("a.test", internet.echo.port, False)} <= decisions(result)
    assert (len(internet.http.requests), internet.echo.connections) == before


def test_tls_passes_untouched_and_its_server_name_is_checked(fleet, internet):
    script = """
        curl -sS -w '%{certs}' https://a.test/ | grep -ci sandfleet
        curl -sS https://a.test/
        curl -sS --connect-to b.test:443:a.test:443 https://b.test/ || echo refused
    """
    result = fleet.run(script, network={"allow": ["a.test"]})
    assert result.stdout.decode().split() == ["0", internet.address, "refused"], result.stderr
    assert decisions(result) == {("a.test", 443, True), ("b.test", 443, False)}


def test_any_protocol_works_also_one_whose_server_speaks_first(fleet, internet):
    data, port = os.urandom(300_000), internet.echo.port
    result = fleet.run(f"nc a.test {port}", stdin=data, network={"allow": [f"*.test:{port}"]}, **SMALL)
    assert result.stdout == GREETING + data
    assert (result.network.sent, result.network.received) == (len(data), len(GREETING + data))


def test_a_name_that_moves_keeps_working(fleet, internet):
    internet.names.addresses["moving.test"] = internet.address
    with (
        Web(other := loopback_address(), 80),
        fleet.sandbox(network={"allow": ["moving.test"]}, **SMALL) as box,
    ):
        assert box.exec(f"{GET} http://moving.test/").stdout.decode().strip() == internet.address
        internet.names.addresses["moving.test"] = other
        assert box.exec(f"{GET} http://moving.test/").stdout.decode().strip() == other


def test_sandboxes_cannot_reach_each_other(fleet):
    """All guests have one address, at which each finds only itself."""
    network = {"allow": ["*:8000"]}
    with fleet.sandbox(network=network, **SMALL) as one, fleet.sandbox(network=network, **SMALL) as other:
        address = one.exec("ip -o -4 addr show eth0").stdout.split()[3].partition(b"/")[0].decode()
        one.exec("echo mine > index.html; httpd -p 8000")
        assert one.exec(f"{GET} http://{address}:8000/").stdout == b"mine\n"
        assert b"refused" in other.exec(f"{GET} http://{address}:8000/").stderr


def test_the_network_rate_holds(fleet):
    started = time.monotonic()
    command = f"{GET} http://a.test/bytes/{3 << 19} | wc -c"
    result = fleet.run(command, network={"allow": ["a.test"]}, network_rate="512K", **SMALL)
    assert int(result.stdout) == 3 << 19
    assert time.monotonic() - started > 2.8  # a bound that no slow host can break


@pytest.mark.full
def test_many_networked_jobs_at_once_leave_no_descriptor(cluster, fleet, internet):
    def descriptors():
        """Of the kinds that a VM and its gateway hold. The pool of connections to Redis may grow."""
        folder = f"/proc/{cluster.workers[0].pid}/fd"
        links = [os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder)]
        return len(links), sum("net:" in link or "tun" in link or "pidfd" in link for link in links)

    job, counts = {"command": f"{GET} http://a.test/", "network": {"allow": ["a.test"]}, **SMALL}, []
    for _ in range(3):
        assert {result.stdout.decode().strip() for result in fleet.map([job] * 16)} == {internet.address}
        wait_until(lambda: descriptors()[1] == 0, "the VMs' descriptors to close")
        counts.append(descriptors()[0])
    assert counts[-1] - counts[0] < 16, counts


def test_addresses_outlive_a_freeze_and_its_connections_are_reset(fleet, internet):
    port = internet.echo.port
    with fleet.sandbox(network={"allow": ["b.test", f"a.test:{port}"]}, idle_timeout=0, **SMALL) as box:
        box.exec("nslookup -type=A b.test")
        address = box.exec("nslookup -type=A a.test").stdout.split()[-1].decode()
        listening = box.spawn(["nc", "a.test", str(port)], interactive=True)
        wait_until(lambda: any(listening.logs()), "the greeting")
        assert b"ESTABLISHED" in box.exec("netstat -tn").stdout
        box.freeze()
        wait_until(lambda: b"ESTABLISHED" not in box.exec("netstat -tn").stdout, "the reset")
        assert box.exec(f"echo hi | nc {address} {port}").stdout == GREETING + b"hi\n"


@pytest.mark.full
def test_a_fork_under_network_load_is_sound(fleet):
    size = 4 << 20
    download = f"{GET} http://a.test/bytes/{size} | md5sum"
    with fleet.sandbox(network={"allow": ["a.test"]}, idle_timeout=0, **SMALL) as parent:
        parent.spawn(f"for i in $(seq 1000); do {download} >> sums; done")
        expected = parent.exec(f"head -c {size} /dev/zero | md5sum").stdout

        def downloads_go_on(box):
            goal = len(box.exec("cat sums").stdout.splitlines()) + 2
            wait_until(lambda: len(box.exec("cat sums").stdout.splitlines()) >= goal, "downloads", 120)
            return box.read("sums").splitlines(keepends=True)

        downloads_go_on(parent)
        for child in parent.fork(2):
            with child:
                sums = downloads_go_on(child)
                assert (sums[-1], sum(line != expected for line in sums) <= 1) == (expected, True)
        assert set(downloads_go_on(parent)) == {expected}


def test_what_starts_from_a_snapshot_gets_the_same_network_or_less(fleet, internet):
    parent = fleet.run("true", after="freeze", network={"allow": ["a.test"]}, **SMALL)
    with pytest.raises(Forbidden, match=r"could not reach the destination b\.test"):
        fleet.submit("true", from_=parent.id, network={"allow": ["a.test", "b.test"]})
    assert fleet.run(f"{GET} http://a.test/", from_=parent.id).state == "failed"
    child = fleet.run(f"{GET} http://a.test/", from_=parent.id, network={"allow": ["a.test:80"]})
    assert child.stdout.decode().strip() == internet.address


@pytest.mark.parametrize("sees", ["artifacts", pytest.param("machine", marks=pytest.mark.full)])
def test_a_grader_has_its_own_network_and_secrets(fleet, sees):
    for name in ("AGENT", "JUDGE"):
        fleet.set_secret(name, f"the value of {name}")
    script = f"for h in a b; do {GET} http://$h.test/ >/dev/null; done; echo ${{AGENT+a}} ${{JUDGE+j}} $JUDGE"
    grade = {"command": script, "sees": sees, "network": {"allow": ["b.test"]}, "secrets": "JUDGE"}
    result = fleet.run(script, network={"allow": ["a.test"]}, secrets="AGENT", grade=grade, **SMALL)
    assert (result.stdout, decisions(result)) == (b"a\n", {("a.test", 80, True), ("b.test", None, False)})
    assert result.grade.stdout == b"j ***\n"
    assert decisions(result.grade) == {("a.test", None, False), ("b.test", 80, True)}
