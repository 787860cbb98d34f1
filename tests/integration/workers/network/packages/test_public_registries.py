"""Where public registries differ from the reference one, with a server that answers as they do."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

import pytest

from sandfleet_workers.network.packages import indexes
from tests.support.internet import Web, loopback_address
from tests.support.package_cache import LocalCache

TAG = "/v2/app/manifests/1"


class _Registry(BaseHTTPRequestHandler):
    """Its server's `requests` are the methods of those for the manifest that had a valid token."""

    def do_GET(self):
        server, given = self.server, self.headers["authorization"]
        if self.path.startswith("/token"):
            self._answer(200, json.dumps({"token": server.token}).encode())
        elif not given:
            self._answer(401, headers={"www-authenticate": 'Bearer realm="/token",service="registry.test"'})
        elif given != f"Bearer {server.token}":
            self._answer(server.to_old_tokens)
        else:
            server.requests.append(self.command)
            body = json.dumps({"schemaVersion": 2, "annotations": {"build": server.build}}).encode()
            etag = f'"sha256:{hashlib.sha256(body).hexdigest()}"'
            if status := server.refusals.get(self.command):
                self._answer(status)
            elif server.is_conditional and self.headers["if-none-match"] == etag:
                self._answer(304)
            else:
                self._answer(200, body, {"etag": etag})

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"content-length": str(len(body)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with Web(loopback_address(), handler=_Registry) as server:
        server.token, server.build, server.refusals, server.is_conditional = "first", "old", {}, True
        yield server


@pytest.fixture
async def guest(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "FRESH_FOR", 0.0)
    upstream = "http://{}:{}".format(*registry.server_address)
    sites = [{"url": "https://registry.test", "images": True, "upstream": upstream}]
    async with LocalCache(tmp_path, registries={"hub": sites}) as cache:
        yield await cache.guest(None, ["hub"])


async def build_of(guest, path=TAG):
    return (await guest.get(path)).raise_for_status().json()["annotations"]["build"]


@pytest.mark.parametrize("status", [400, 401, 403])
async def test_a_token_that_is_refused_without_a_challenge_is_replaced(registry, guest, status):
    await build_of(guest)
    registry.token, registry.to_old_tokens, registry.build = "second", status, "new"
    assert await build_of(guest, "/v2/app/manifests/2") == "new"


@pytest.mark.parametrize("is_conditional", [True, False])
async def test_a_tag_costs_a_rationed_read_only_when_it_has_moved(registry, guest, is_conditional):
    registry.is_conditional = is_conditional
    assert [await build_of(guest) for _ in range(3)] == ["old"] * 3
    assert registry.requests.count("GET") == 1
    registry.build = "new"
    assert await build_of(guest) == "new"


async def test_a_tag_is_followed_at_a_registry_that_refuses_head(registry, guest):
    await build_of(guest)
    registry.build, registry.refusals = "new", {"HEAD": 405}
    assert await build_of(guest) == "new"


async def test_a_rate_limit_is_named_and_spares_what_is_cached(registry, guest):
    await build_of(guest)
    registry.refusals = {"GET": 429, "HEAD": 429}
    assert await build_of(guest) == "old"
    message = (await guest.get("/v2/app/manifests/2")).json()["errors"][0]["message"]
    assert "rate limit" in message
    assert "a login in SANDFLEET_REGISTRIES" in message
