"""Preview URLs of a real VM, on a fleet with a wildcard name."""

import hashlib
import json
import random
import time
from contextlib import ExitStack, suppress
from urllib.parse import quote

import httpx
import pytest

from sandfleet import Conflict, InvalidRequest, NotFound
from sandfleet_scheduler.api.visitors.previews import MOST_CONNECTIONS
from tests.support.cluster import SMALL, Cluster
from tests.support.guest_app import BLOCK
from tests.support.processes import free_port, scaled, wait_until
from tests.support.visitors import echoed, has_ended, start_app, visitor, websocket

MIB = 1024 * 1024
UPLOAD_LIMIT = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"preview_url": "https://*.previews.test", "max_upload": UPLOAD_LIMIT}
    with Cluster(tmp_path_factory.mktemp("previews"), **settings) as cluster:
        server = cluster.add_server()
        cluster.add_worker(cpus=4, memory="2G")
        yield cluster
        assert [event for event in server.events() if event["level"] in ("warning", "error")] == []


@pytest.fixture(scope="module")
def fleet(cluster):
    with cluster.client(token=cluster.add_tenant("acme")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def box(fleet):
    with fleet.sandbox(template="code", idle_timeout=0) as box:
        start_app(box, 8000, 8001)
        yield box


@pytest.fixture(scope="module")
def port(cluster):
    return cluster.servers[0].port


@pytest.fixture
def http(port):
    with visitor(port) as http:
        yield http


@pytest.fixture
def url(box):
    yield box.url(8000)
    box.revoke_urls()


def answering(url, *lines, body=""):
    """The address at which the guest sends just this."""
    return f"{url}/raw?" + quote("\r\n".join([*lines, "", body]))


def test_the_guest_sees_a_visit_to_localhost_and_no_secret(cluster, http, url):
    sent = {"origin": url, "referer": f"{url}/from?x=1", "cookie": "theme=dark", "x-forwarded-host": url}
    sent["authorization"] = f"Bearer {cluster.token}"
    seen = http.get(f"{url}/v1/jobs/a%2Fb?q=%20", headers=sent).json()
    assert seen["line"] == "GET /v1/jobs/a%2Fb?q=%20 HTTP/1.1"
    assert seen["headers"].items() >= {
        ("host", "localhost:8000"),
        ("origin", "http://localhost:8000"),
        ("referer", "http://localhost:8000/from?x=1"),
        ("cookie", "theme=dark"),
    }
    assert "previews.test" not in json.dumps(seen)
    assert "authorization" not in seen["headers"]


def test_keep_host_shows_the_guest_its_public_name(box, http):
    url = box.url(8000, keep_host=True)
    seen = http.get(url, headers={"authorization": "Basic YTpi"}).json()["headers"]
    assert (f"{seen['x-forwarded-proto']}://{seen['host']}", seen["authorization"]) == (url, "Basic YTpi")


def test_bodies_pass_unchanged_in_both_directions(http, url):
    data = random.Random(0).randbytes(MIB + 17)
    for content in (data, iter([data[:5], data[5:]])):
        assert http.put(url, content=content).json()["body"] == hashlib.sha256(data).hexdigest()
    assert http.get(f"{url}/blocks?48").content == BLOCK * 48


def test_an_answer_cannot_reach_beyond_its_origin(http, url):
    lines = ("Set-Cookie: id=1; Domain=previews.test; Path=/", 'Clear-Site-Data: "cookies"')
    lines += ("Location: http://localhost:8000/next", "Referrer-Policy: unsafe-url")
    answer = http.get(answering(url, "HTTP/1.0 302 Found", *lines, body="ends with the connection"))
    assert (answer.status_code, answer.text) == (302, "ends with the connection")
    assert (answer.headers["location"], answer.headers["set-cookie"]) == (f"{url}/next", "id=1; Path=/")
    assert (answer.headers["referrer-policy"], answer.headers.get("clear-site-data")) == ("same-origin", None)


@pytest.mark.parametrize(
    ("lines", "body", "status", "text"),
    [
        (["HTTP/1.1 103 Early Hints", "", "HTTP/1.1 200 OK"], "late", 200, "late"),
        (
            ["HTTP/1.1 200 OK", "Transfer-Encoding: chunked", "Content-Length: 1"],
            "2\r\nab\r\n0\r\n\r\n",
            200,
            "ab",
        ),
        (["HTTP/1.1 200 OK", "Content-Length: 1"], "aHTTP/1.1 500 A second\r\n\r\n", 200, "a"),
        (["HTTP/1.1 304 Not Modified", "Content-Length: 9"], "", 304, ""),
        (["HTTP/1.1 200 OK", "Odd: \x01"], "kept", 200, "kept"),
        (["HTTP/1.1 101 Nobody asked"], "", 502, "The application's answer is not valid HTTP.\n"),
        (["HTTP/1.1 999 Odd"], "", 502, "The application's answer is not valid HTTP.\n"),
        (["SSH-2.0"], "", 502, "The application's answer is not valid HTTP.\n"),
    ],
)
def test_an_odd_answer_is_passed_on_soundly_or_refused(http, url, lines, body, status, text):
    answer = http.get(answering(url, *lines, body=body))
    assert (answer.status_code, answer.text) == (status, text)
    assert http.get(url).is_success


@pytest.mark.parametrize("framing", ["Content-Length: 99", "Transfer-Encoding: chunked"])
def test_an_answer_that_is_cut_short_does_not_pass_for_a_whole_one(http, url, framing):
    with pytest.raises(httpx.TransportError):
        http.get(answering(url, "HTTP/1.1 200 OK", framing, body="2\r\nab\r\n"))


def test_a_port_where_nothing_listens_is_named(box, http):
    answer = http.get(box.url(9))
    assert (answer.status_code, answer.text) == (502, "Nothing answers on port 9.\n")


def test_a_websocket_carries_bytes_until_the_guest_ends_it(url, port):
    with websocket(url, port) as (connection, status):
        assert status == 101
        assert all(echoed(connection, random.Random(size).randbytes(size)) for size in (1, 300_000, 7))
        connection.sendall(b"bye")
        assert has_ended(connection)


def test_revoking_ends_that_url_with_its_connections_and_no_other(box, http, url, port):
    other = box.url(8000)
    with websocket(url, port) as (doomed, _), websocket(other, port) as (spared, _):
        with http.stream("GET", f"{url}/blocks?100000") as endless:
            box.revoke_url(url)
            with pytest.raises(httpx.TransportError):
                endless.read()
        assert has_ended(doomed)
        assert echoed(spared, b"still here")
        assert (http.get(url).status_code, http.get(other).status_code) == (404, 200)
        box.revoke_urls()
        assert has_ended(spared)
    assert box.urls() == []


def test_a_url_ends_at_its_time_with_its_connections(box, http, port):
    url = box.url(8000, expires=scaled(6))  # in which the guest must answer the handshake
    with websocket(url, port) as (connection, status):
        assert (status, has_ended(connection)) == (101, True)
    wait_until(lambda: box.urls() == [], "the ledger to drop it")
    assert http.get(url).status_code == 404


def test_only_pages_of_the_same_sandbox_may_call_it(box, fleet, http, url, port):
    with fleet.sandbox(**SMALL) as neighbour:
        foreign = neighbour.url(80)
        assert http.get(url, headers={"origin": foreign}).status_code == 403
        with pytest.raises(NotFound, match="another sandbox"):
            neighbour.revoke_url(url)
        for origin in (foreign, "null"):
            with websocket(url, port, origin=origin) as (_, status):
                assert status == 403
    allowed = {
        origin: "access-control-allow-origin" in http.get(url, headers={"origin": origin}).headers
        for origin in (box.url(8001), "https://product.test", "null")
    }
    assert list(allowed.values()) == [True, True, False]
    assert http.get(foreign).status_code == 404  # its sandbox is destroyed
    with pytest.raises(Conflict, match="destroyed"):
        neighbour.url(80)


def test_a_connection_outlasts_a_snapshot_and_a_visit_resumes_a_frozen_sandbox(box, http, url, port):
    with websocket(url, port) as (connection, _):
        box.snapshot(expires="1m")
        assert echoed(connection, b"after the snapshot")
        box.freeze()
        assert has_ended(connection)
    box.url(8001)
    assert box.state == "frozen"
    assert (http.get(url).status_code, box.state) == (200, "running")


def test_visitors_have_their_tenants_limits_and_leave_it_its_own_calls(cluster, box, http, url, port):
    cluster.call("PATCH", "/v1/tenants/acme", json={"max_waiting": 2})
    try:
        with websocket(url, port) as (first, _), websocket(url, port):
            refused = wait_until(lambda: (got := http.get(url)).status_code == 429 and got, "the new limit")
            assert (refused.headers["retry-after"], "acme" in refused.text) == ("2", False)
            assert (box.exec("true").exit_code, echoed(first, b"open")) == (0, True)
    finally:
        cluster.call("PATCH", "/v1/tenants/acme", json={"max_waiting": 1000})


def test_a_body_past_the_limit_is_refused_before_it_is_sent(url, port):
    with websocket(url, port, upgrade="none", **{"content-length": UPLOAD_LIMIT * MIB + 1}) as (_, status):
        assert status == 413


@pytest.mark.parametrize("asked", [{"port": 0}, {"port": 80, "expires": "31d"}, {"port": 80, "expires": 0}])
def test_bad_arguments_are_refused(box, asked):
    with pytest.raises(InvalidRequest, match=list(asked)[-1]):
        box.url(**asked)


@pytest.mark.full
def test_visitors_leave_the_owner_some_connections(box, http, url, port):
    with ExitStack() as stack:
        for _ in range(MOST_CONNECTIONS):
            assert stack.enter_context(websocket(url, port))[1] == 101
        with pytest.raises(httpx.ReadTimeout):
            http.get(url, timeout=1)
        with box.forward(8000) as local:
            assert httpx.get(local.url, timeout=scaled(60), trust_env=False).is_success
    assert http.get(url).is_success


@pytest.mark.full
def test_visitors_who_hang_up_at_any_moment_leave_nothing_that_keeps_it_awake(fleet, http):
    with fleet.sandbox(**SMALL, idle_timeout="2s") as box:
        box.exec("echo hello >index.html; httpd -p 80")
        url = box.url(80)
        for milliseconds in range(1, 60):
            with suppress(httpx.ReadTimeout):
                http.get(url, timeout=httpx.Timeout(60, read=milliseconds / 1000))
        assert http.get(url).text == "hello\n"
        wait_until(lambda: box.state == "frozen", "it to freeze before its worker gives a connection up", 19)


@pytest.mark.full
def test_another_server_with_an_address_for_visitors_alone(cluster, box, url):
    own = free_port()
    settings = {"preview_listen": f"127.0.0.1:{own}", "preview_timeout": scaled(4), "visitor_rate": "1M"}
    server = cluster.add_server(**settings)
    with visitor(own) as http:
        for path in ("/v1/status", "/metrics", "/dashboard/"):
            assert http.get(f"http://127.0.0.1{path}").status_code == 404
        began = time.monotonic()
        assert len(http.get(f"{url}/blocks?32").content) == 2 * MIB
        assert time.monotonic() - began > 1.5
        assert http.get(f"{url}/silence").text.startswith("The application has not answered in")
        with http.stream("GET", f"{url}/blocks?1000") as long:
            box.revoke_url(url)  # through the first server
            with pytest.raises(httpx.TransportError):
                long.read()
    server.stop()


@pytest.mark.full
def test_the_command_line_makes_lists_and_revokes_urls(cluster, box, http):
    token = cluster.add_tenant("acme")

    def cli(*words):
        return json.loads(cluster.cli("sandbox", *words, "--json", token=token, check=True).stdout)

    box.revoke_urls()
    made = cli("url", box.id, 8001, "--expires", "5m")
    assert [(each["id"], each["port"]) for each in cli("urls", box.id)] == [(made["id"], 8001)]
    assert http.get(made["url"]).is_success
    assert cluster.cli("sandbox", "revoke-url", box.id, token=token).returncode == 125
    cli("revoke-url", box.id, made["id"])
    assert http.get(made["url"]).status_code == 404
