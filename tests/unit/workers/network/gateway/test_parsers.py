import asyncio
import socket
import ssl
from contextlib import closing, suppress

import dns.message
import dns.rcode
import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.models.spec.network import Network, PackageRules
from sandfleet_workers.network.gateway import BrokeredSecret, NetworkAccess, name_service
from sandfleet_workers.network.gateway.access import EgressDenied, EgressFailed
from sandfleet_workers.network.gateway.broker import Replacer, insert_secrets
from sandfleet_workers.network.gateway.connection import ConnectionContext, ProxiedConnection
from sandfleet_workers.network.gateway.network_log import MOST_DECISIONS, NetworkLog
from sandfleet_workers.network.gateway.sniff import ClientHello, read_hello
from sandfleet_workers.network.gateway.streams import SocketStream

CUTS = st.lists(st.integers(0, 300), max_size=6).map(sorted)
EDITS = st.lists(st.tuples(st.integers(0, 600), st.integers(0, 4), st.binary(max_size=4)), max_size=4)


def edited(data, edits):
    for at, removed, added in edits:
        at %= len(data) + 1
        data = data[:at] + added + data[at + removed :]
    return data


def pieces(data, cuts):
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def client_hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


HELLO = client_hello("A.Test")
QUERY = dns.message.make_query("a.test", "A", id=1).to_wire()


@given(st.binary(max_size=100) | EDITS.map(lambda edits: edited(QUERY, edits)))
def test_any_query_gets_silence_or_a_sound_reply_with_an_address_only_for_an_allowed_name(query):
    if reply := name_service.answer(query, {"a.test": "198.19.0.1"}.get):
        parsed = dns.message.from_wire(reply)
        assert len(reply) <= name_service.LONGEST_QUERY
        assert {str(records.name).lower() for records in parsed.answer} <= {"a.test."}


def test_an_allowed_name_has_only_an_ipv4_address_and_another_does_not_exist():
    def ask(name, kind):
        query = dns.message.make_query(name, kind).to_wire()
        reply = dns.message.from_wire(name_service.answer(query, {"a.test": "198.19.0.1"}.get))
        return reply.rcode(), [str(record) for records in reply.answer for record in records]

    assert ask("A.test", "A") == (dns.rcode.NOERROR, ["198.19.0.1"])
    assert ask("a.test", "AAAA") == ask("a.test", "TXT") == (dns.rcode.NOERROR, [])
    assert ask("b.test", "A") == (dns.rcode.NXDOMAIN, [])


def test_a_flood_of_names_and_denials_takes_bounded_memory():
    book, noted = name_service.AddressBook(), []
    journal, first = NetworkLog(noted.append), book.address("kept.test")
    for number in range(2 * name_service.MOST_NAMES):
        book.address(f"{number}.test")
        journal.decide(f"{number}.test", None, allowed=False, reason="no")
        assert book.name(first) == "kept.test"
    journal.decide("kept.test", 80, allowed=True)
    assert (len(book.addresses), len(noted)) == (name_service.MOST_NAMES, MOST_DECISIONS + 2)
    assert [each.reason for each in noted[-2:]] == ["further denials are not recorded", None]
    assert journal.report(0, 0).truncated


@given(CUTS)
def test_a_hello_is_read_only_when_whole_however_it_is_split_among_records(cuts):
    data = b"".join(
        b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in pieces(HELLO[5:], cuts) if part
    )
    assert read_hello(data) == ClientHello("a.test", (b"h2", b"http/1.1"))
    assert read_hello(data[:-1]) is None


@given(EDITS)
def test_a_garbled_hello_never_passes_for_another_name_than_openssl_sees(edits):
    seen, data = [], edited(HELLO, edits)
    context, received = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _, name, __: seen.append(name and name.lower().removesuffix("."))
    with suppress(EgressDenied):
        if hello := read_hello(data):
            received.write(data)
            with suppress(ssl.SSLError):
                context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
            assert seen in ([], [hello.server_name])


async def forwarded(parts):
    """What a server that answers every request gets, on a connection to a.test:80, and the error if any."""
    loop, (guest, front), (back, server) = (
        asyncio.get_running_loop(),
        socket.socketpair(),
        socket.socketpair(),
    )
    access = NetworkAccess(Network(allow=["a.test"]), None, PackageRules(), [], b"", lambda _: None)
    passage = ProxiedConnection(
        ConnectionContext(access, None, None, asyncio.Lock()),
        SocketStream(front),
        SocketStream(back),
        "a.test",
        80,
    )
    got, http, requests = bytearray(), h11.Connection(h11.SERVER), []

    async def serve():
        with closing(SocketStream(server)) as wire, suppress(h11.ProtocolError, OSError):
            while not isinstance(event := http.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA:
                    got.extend(data := await wire.receive())
                    http.receive_data(data)
                elif isinstance(event, h11.Request):
                    requests.append(event)
                elif isinstance(event, h11.EndOfMessage):
                    await wire.send(http.send(h11.Response(status_code=204, headers=[])))
                    http.send(h11.EndOfMessage())
                    http.start_next_cycle()

    with guest, front, back:
        serving, running = loop.create_task(serve()), loop.create_task(passage.run())
        for part in parts:
            guest.sendall(part)
            for _ in range(5):
                await asyncio.sleep(0)
        guest.shutdown(socket.SHUT_WR)
        [error] = await asyncio.gather(running, return_exceptions=True)
        back.close()
        await serving
    return requests, bytes(got), error


TWO = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\n\r\nhiGET / HTTP/1.1\r\nHost: b.test\r\n\r\n"


@given(EDITS, CUTS)
def test_no_request_for_another_host_gets_through_however_the_heads_are_garbled_and_cut(edits, cuts):
    parts = pieces(edited(TWO, edits), cuts)
    with closing(asyncio.new_event_loop()) as loop:
        requests, _, error = loop.run_until_complete(forwarded(parts))
    assert isinstance(error, EgressDenied | EgressFailed | OSError | None)
    assert {
        dict(request.headers)[b"host"].lower().partition(b":")[0].rstrip(b".") for request in requests
    } <= {b"a.test"}


@pytest.mark.parametrize(
    "head",
    [
        b"GET http://b.test/ HTTP/1.1\r\nHost: a.test",
        b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test",
        b"GET / HTTP/1.1\r\nHost: a.test@b.test",
        b"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test",
        b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\nTransfer-Encoding: chunked",
        b"PRI * HTTP/2.0",
        b"GET / HTTP/1.1\r\nHost: a.test\r\nX: " + b"x" * 140_000,
    ],
    ids=lambda head: head[:60],
)
async def test_a_request_that_could_be_for_another_host_is_refused_unsent(head):
    _, got, error = await forwarded([head + b"\r\n\r\n"])
    assert (got, type(error)) == (b"", EgressDenied)


async def test_each_request_of_a_connection_is_checked():
    requests, _, error = await forwarded([TWO])
    assert ([request.method for request in requests], error.host) == ([b"POST"], "b.test")


@given(st.text("abX", max_size=60).map(str.encode), CUTS)
def test_a_swap_gives_the_same_in_pieces_as_whole(data, cuts):
    swap = Replacer({b"abab": b"1", b"aba": b"22", b"bX": b""})
    assert b"".join(map(swap.feed, pieces(data, cuts))) + swap.finish() == swap.whole(data)
    assert Replacer({b"aba": b"-"}).whole(data) == data.replace(b"aba", b"-")


def test_a_secret_is_lent_to_no_header_that_routes_and_never_comes_back():
    headers = [(b"Host", b"PLACE"), (b"X-Key", b"Bearer PLACE"), (b"Accept-Encoding", b"gzip")]
    sent, back = insert_secrets(headers, [BrokeredSecret("KEY", "PLACE", "real/key", ("a.test",))])
    assert sent == [(b"Host", b"PLACE"), (b"X-Key", b"Bearer real/key"), (b"Accept-Encoding", b"identity")]
    assert back.whole(b"real/key real%2Fkey real\\/key") == b"PLACE PLACE PLACE"
