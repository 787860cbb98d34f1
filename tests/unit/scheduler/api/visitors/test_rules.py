"""The decisions about a visit that need no server."""

import socket

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet_scheduler.api.streams import wanted_range
from sandfleet_scheduler.api.visitors.addresses import VisitorAddresses, WebOrigin
from sandfleet_scheduler.api.visitors.artifacts import presentation
from sandfleet_scheduler.api.visitors.headers import HeaderRules
from sandfleet_scheduler.api.visitors.loopback import LoopbackPort
from sandfleet_scheduler.api.visitors.signed_links import SignedLink
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets.keys import Keyring

LABEL = "80-" + "a" * 40
RULES = HeaderRules(WebOrigin.parse("https://own.previews.test"), 80, keep_host=False)


@pytest.mark.parametrize(
    ("wildcard", "host", "label"),
    [
        ("https://*.previews.test", f"{LABEL}.previews.test", LABEL),
        ("https://*.Previews.test/", f"{LABEL.upper()}.PREVIEWS.test.:443", LABEL),
        ("https://*.previews.test", "any.other.previews.test", "any.other"),
        ("https://*.previews.test", "previews.test", None),
        ("https://*.previews.test", f"{LABEL}.notpreviews.test", None),
        ("https://*.previews.test", f"{LABEL}.localhost", None),
        (None, f"{LABEL}.localhost:8700", LABEL),
        (None, "fleet.localhost:8700", None),
        (None, "", None),
    ],
)
def test_which_names_are_for_visitors(wildcard, host, label):
    assert (
        VisitorAddresses(Settings.load(preview_url=wildcard)).label(WebOrigin.parse(f"http://{host}"))
        == label
    )


@pytest.mark.parametrize(
    ("wildcard", "server", "url"),
    [
        ("https://*.previews.test:443", "http://127.0.0.1:8700", "https://a.previews.test"),
        ("http://*.previews.test:8080", "https://fleet.test", "http://a.previews.test:8080"),
        (None, "http://[::1]:8700", "http://a.localhost:8700"),
        (None, "https://fleet.test", None),
    ],
)
def test_which_name_a_link_gets(wildcard, server, url):
    found = VisitorAddresses(Settings.load(preview_url=wildcard)).wildcard(WebOrigin.parse(server))
    assert (found and str(found.below("a"))) == url


@pytest.mark.parametrize(
    "url", ["previews.test", "https://previews.test", "https://*.a.test/path", "ftp://*.a"]
)
def test_a_preview_url_that_is_no_wildcard_is_refused(url):
    with pytest.raises(InvalidRequest, match="is not like https"):
        Settings.load(preview_url=url)


@pytest.mark.parametrize(
    ("name", "sent", "passed"),
    [
        ("set-cookie", "a=1;DOMAIN = .previews.test ;Secure; domain=test", "a=1;Secure"),
        ("set-cookie", "domain=kept; domainish=1", "domain=kept; domainish=1"),
        ("location", "http://127.0.0.1:80?a", "https://own.previews.test?a"),
        ("location", "http://localhost:8080/", "http://localhost:8080/"),
        ("x-accel-redirect", "/internal", None),
        ("alt-svc", 'h3=":443"', None),
        ("x-frame-options", "DENY", "DENY"),
    ],
)
def test_what_becomes_of_a_guests_header(name, sent, passed):
    fields = dict(RULES.to_visitor([(name.encode(), sent.encode())], cors=True))
    assert fields.get(name.encode()) == (passed and passed.encode())


@pytest.mark.parametrize(
    ("name", "sent", "passed"),
    [
        ("origin", "https://own.previews.test.other.test", "https://own.previews.test.other.test"),
        ("referer", "https://product.test/?session=1", None),
        ("cookie", f"token=sf_{'0' * 12}_{'0' * 64}", None),
        ("proxy-authorization", "Basic YTpi", None),
        ("private", "named in Connection", None),
    ],
)
def test_what_becomes_of_a_visitors_header(name, sent, passed):
    fields = dict(RULES.to_guest([(b"connection", b"close, Private"), (name.encode(), sent.encode())]))
    assert fields.get(name.encode()) == (passed and passed.encode())


def test_a_range_is_what_http_says():
    parts = {"0-0": range(1), "4-": range(4, 10), "4-99": range(4, 10), "-3": range(7, 10), "-99": range(10)}
    parts |= dict.fromkeys(("10-", "10-20", "-0", "5-4"), range(0)) | dict.fromkeys(("-", "0-1,3-4", "a-"))
    assert {text: wanted_range(f"bytes={text}", 10) for text in parts} == parts


def test_off_its_own_origin_no_file_is_a_page_or_a_script():
    names = ("a.html", "a.js", "a.png", "a.html.gz", "data:text/html,a")
    own, other = ([presentation(name, own_origin=flag)[0] for name in names] for flag in (True, False))
    binary = "application/octet-stream"
    assert (own[0], own[2:]) == ("text/html", ["image/png", binary, binary])
    assert other == [binary, binary, "image/png", binary, binary]


def test_no_change_to_a_link_keeps_it_valid_and_a_rotation_ends_it():
    keyring, link = Keyring((b"1" * 32,)), SignedLink("acme", "job_1", "0" * 64, 1e9, "a.txt")
    path = link.path(keyring)
    assert SignedLink.verify(keyring, path) == link
    for at in range(len(path)):
        assert SignedLink.verify(keyring, f"{path[:at]}{chr(ord(path[at]) ^ 1)}{path[at + 1 :]}") is None
    assert SignedLink.verify(Keyring((b"1" * 32, b"2" * 32)), path) is None


async def test_the_loopback_port_is_the_same_after_a_restart_unless_it_is_taken(tmp_path):
    async def port_of_a_run():
        port = (loopback := LoopbackPort(tmp_path)).open()
        for listener in await loopback.listeners():
            listener.close()
        return port

    first = await port_of_a_run()
    assert await port_of_a_run() == first
    with socket.create_server(("127.0.0.1", first)):
        assert await port_of_a_run() != first


def test_a_guest_learns_nothing_of_a_visitors_trace():
    rules = HeaderRules(WebOrigin("https", "a.previews.test", ""), 8000, keep_host=False)
    sent = [(name, b"1") for name in (b"traceparent", b"tracestate", b"baggage", b"accept")]
    assert [name for name, _ in rules.to_guest(sent)] == [b"host", b"accept"]
