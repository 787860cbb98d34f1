"""What a server behind the relay gets of the requests that carry a limited key."""

import asyncio
import base64
import posixpath
import random
import socket
from contextlib import closing, suppress
from urllib.parse import unquote

import h11
import pytest

from sandfleet import InvalidRequest
from sandfleet.models.secrets import SecretSpec
from sandfleet_workers.network.gateway import BrokeredSecret
from sandfleet_workers.network.gateway.access import EgressDenied
from sandfleet_workers.network.gateway.http_relay import GuestPeer, HttpRelay
from sandfleet_workers.network.gateway.request_limits import limited
from sandfleet_workers.network.gateway.streams import SocketStream

REQUESTS = ["POST /v1/messages", "GET /v1/models/*", "* /v1/any:thing"]
KEY = BrokeredSecret("KEY", "sandfleet-key", "the-value", ("api.test",), REQUESTS)
ADMIN = BrokeredSecret("ADMIN", "sandfleet-admin", "another-value", ("api.test",))
BASIC = f"Authorization: Basic {base64.b64encode(b'me:sandfleet-key').decode()}"


def request(line, *headers, key="x-key: sandfleet-key", body=""):
    length = [f"Content-Length: {len(body)}"] if body else []
    return "\r\n".join([f"{line} HTTP/1.1", "Host: api.test", key, *headers, *length, "", body]).encode()


async def relayed(*requests):
    """Send them on one connection. Return what the server saw, each with its key, and the denial."""
    (guest, front), (back, server) = socket.socketpair(), socket.socketpair()
    seen, denial = [], None

    async def serve():
        http, wire = h11.Connection(h11.SERVER), SocketStream(server)
        while not isinstance(event := http.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                http.receive_data(await wire.receive())
            elif isinstance(event, h11.Request):
                key = dict(event.headers).get(b"x-key", b"")
                seen.append(b" ".join([event.method, event.target, key]).decode().strip())
            elif isinstance(event, h11.EndOfMessage):
                await wire.send(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")  # even if asked to close
                rest, http = http.trailing_data[0], h11.Connection(h11.SERVER)
                if rest:
                    http.receive_data(rest)
        await wire.end()

    with guest, server, closing(SocketStream(front)) as near, closing(SocketStream(back)) as far:
        guest.sendall(b"".join(requests))
        guest.shutdown(socket.SHUT_WR)
        serving = asyncio.create_task(serve())
        try:
            await HttpRelay(
                GuestPeer(near, asyncio.Lock()), far, "api.test", lambda _: None, [KEY, ADMIN]
            ).run()
        except EgressDenied as error:
            denial = str(error)
        with suppress(OSError):
            await far.end()
        await serving
    return seen, denial


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        ("POST /v1/messages", None),
        ("POST /v1/messages?beta=true&method=x&next=/../a", None),
        ("GET /v1/models/a.b/c%20d%C3%A9", None),
        ("DELETE /v1/any:thing", None),
        ("POST /v1/%6dessage%73", "POST /v1/messages"),
        ("GET /v1/models/a%3ab", "GET /v1/models/a%3Ab"),
        ("POST HTTPS://api.test:443/v1/messages?a", "POST /v1/messages?a"),
    ],
)
async def test_a_listed_request_gets_the_key_and_is_sent_as_it_was_compared(line, sent):
    assert await relayed(request(line)) == ([f"{sent or line} the-value"], None)


@pytest.mark.parametrize(
    "line",
    [
        *("GET /v1/messages", "post /v1/messages", "POST /v1/messages/", "POST /v1/messages/batches"),
        *("POST /V1/messages", "POST /v1/keys?/v1/messages", "OPTIONS *", "GET /v1/any%3Athing"),
        *("POST https://api.test/v1/keys", "POST https://api.test?/v1/messages", "POST //v1/messages"),
        *("POST /v1/keys/../messages", "POST /v1/./messages", "POST /v1/messages;a", "POST /v1/messages#a"),
        *(
            f"GET /v1/models/{rest}"
            for rest in (
                *("../keys", "%2e%2E/keys", ".%2e", "%252e%252e/keys", "..%2fkeys", "..%5Ckeys", "..\\keys"),
                *(
                    "..;/keys",
                    "a%3Bb",
                    "/keys",
                    "..%20/keys",
                    "%20../keys",
                    "a%00",
                    "a%0d%0a",
                    "a%3Fb",
                    "a%23b",
                ),
                *("%c0%ae%c0%ae/keys", "%u002e%u002e/keys", "%EF%BC%8E%EF%BC%8E/keys", "a%EF%BC%8Fb", "a%"),
                *("a?_method=DELETE", "a?b;%5Fmethod=PUT", "a?.method=PUT", "a?$httpMethod=DELETE"),
            )
        ),
    ],
)
async def test_another_or_an_ambiguous_request_is_not_sent(line):
    seen, denial = await relayed(request(line))
    assert (seen, denial.startswith("the secret KEY is not for ")) == ([], True)


@pytest.mark.parametrize(
    "header",
    [
        *("X-HTTP-Method-Override: DELETE", "x_http_method_override: DELETE", "X-HTTP-Method: DELETE"),
        *("X-Method-Override: PUT", "X-Original-URL: /v1/keys", "X-Rewrite-Url: /v1/keys"),
        *("X-Forwarded-Host: admin.test", "X-Envoy-Original-Path: /v1/keys", "Upgrade: TLS/1.2, HTTP/1.1"),
        *("Content-Length: 5", "Transfer-Encoding: chunked"),
    ],
)
async def test_a_header_that_could_change_its_meaning_is_refused(header):
    seen, denial = await relayed(request("GET /v1/models/a", header))
    assert (seen, "is not for GET /v1/models/a with " in denial) == ([], True)


async def test_the_headers_of_real_clients_pass():
    usual = (
        "X-Stainless-Helper-Method: stream",
        "X-Forwarded-For: a",
        "Upgrade: websocket",
        "Content-Length: 0",
    )
    assert (await relayed(request("GET /v1/models/a", *usual)))[1] is None


async def test_each_request_of_a_connection_is_checked_and_no_query_is_quoted():
    allowed = request("POST /v1/messages", body="GET /v1/keys HTTP/1.1\r\n")
    seen, denial = await relayed(allowed, allowed, request("GET /v1/keys?private", key=BASIC), allowed)
    assert (seen, denial) == (["POST /v1/messages the-value"] * 2, "the secret KEY is not for GET /v1/keys")


async def test_a_limit_binds_only_its_own_secret():
    others = request("GET /v1/keys", key="x-key: sandfleet-admin"), request("GET /a/../b", key="a: b")
    assert await relayed(*others) == (["GET /v1/keys another-value", "GET /a/../b"], None)
    assert (await relayed(request("GET /v1/keys", "x-other: sandfleet-admin")))[0] == []


async def test_no_key_follows_the_body_of_an_unchecked_request():
    unread = request("POST /static", key="a: b", body="GET /v1/keys HTTP/1.1\r\nX: ")
    assert await relayed(unread, request("POST /v1/messages")) == (["POST /static"], None)


def test_no_way_of_reading_a_path_that_was_sent_leads_out_of_its_pattern():
    pieces = ["a", "/", ".", "..", "%2e", "%2f", "%25", "2e", "%5c", "\\", ";", "%20", "%", "#", "%61"]
    rng, sent = random.Random(1), 0
    for _ in range(5000):
        target = "/v1/models/" + "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        with suppress(EgressDenied):
            path = limited(b"GET", target.encode(), [(b"x-key", b"sandfleet-key")], [KEY])[0].decode()
            segments = unquote(unquote(path)).replace("\\", "/").split("/")
            read = posixpath.normpath("/".join(each.partition(";")[0].strip() for each in segments))
            assert f"{read}/".startswith("/v1/models/"), target
            sent += 1
    assert sent > 100


def test_patterns_are_stored_in_one_spelling_and_bad_ones_are_refused():
    def spec(requests, hosts=("api.test",)):
        return SecretSpec.parse({"value": "a-value", "hosts": list(hosts), "requests": requests})

    assert spec(["post /v1/%6dessages"]).requests == ["POST /v1/messages"]
    for requests in (
        [],
        ["/v1/messages"],
        ["POST v1"],
        ["POST /a?b"],
        ["GET /a/../b"],
        ["GET https://a.test/"],
    ):
        with pytest.raises(InvalidRequest, match="requests"):
            spec(requests)
    with pytest.raises(InvalidRequest, match="needs `hosts`"):
        spec(["GET /"], hosts=())
