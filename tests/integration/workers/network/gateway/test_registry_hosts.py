"""Where a request goes if `packages` and `allow` both cover its host. Sockets stand for the guest."""

import asyncio
import http.client
import socket
import ssl
from contextlib import AsyncExitStack, aclosing, closing

import httpx
import pytest

from sandfleet.models.spec.network import Network, PackageRules
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.gateway import BrokeredSecret, GatewayFactory, NetworkAccess
from sandfleet_workers.network.gateway.authority import TenantAuthority
from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.network.packages.upstreams import tool_defaults
from tests.support.internet import Names, Web, loopback_address, need_network
from tests.support.package_cache import HOSTS, workers
from tests.support.registries import SUITE, Registries
from tests.support.tls import make_certificates

WHEEL = "packages/tiny-1.0-py3-none-any.whl"
LOGIN = {"authorization": "Bearer placeholder"}


class World(AsyncExitStack):
    """`mirror` is the upstream. `outside` has every name, and answers all with its own address."""

    async def start(self, folder):
        self.pypi = httpx.URL(tool_defaults.pip(Settings.load()).site).host
        hosts, address = (self.pypi, "registry.test", "other.test"), loopback_address()
        tls, names = make_certificates(folder, *hosts), self.enter_context(Names())
        names.addresses, self.direct = dict.fromkeys(hosts, address), (200, f"{address}\n".encode())
        self.mirror, self.outside = self.enter_context(Registries()), Web(address, 443, tls)
        self.enter_context(self.outside)
        self.enter_context(Web(address, 80))
        settings = Settings.load(
            **self.mirror.settings,
            package_hosts=HOSTS,
            egress_allow="127.0.0.0/8",
            egress_resolvers=f"127.0.0.1:{names.port}",
            egress_ca_file=tls.ca,
        )
        self._gateways = await self.enter_async_context(aclosing(GatewayFactory(settings, folder, workers)))

    async def connect(self, host, allow, secrets=()):
        """One connection, to `host` with TLS or else to apt's proxy. It gives the status and the body."""
        granted = Network(allow=allow, packages=["pypi", "npm", "apt"])
        access = NetworkAccess(granted, None, PackageRules(deny=["pypi:evil"]), secrets, b"", lambda _: None)
        network = self.enter_context(closing(GuestNetwork()))
        self.gateway = await self.enter_async_context(self._gateways.open(network, access, None))
        sock = network.socket(socket.AF_INET, socket.SOCK_STREAM)
        sock.settimeout(60)
        sock.connect((self.gateway._look_up(host), 443) if host else (network.gateway, 80))
        if host:
            trust = ssl.create_default_context(cadata=TenantAuthority(b"").certificate().decode())
            sock = await asyncio.to_thread(trust.wrap_socket, sock, server_hostname=host)
        connection = self.enter_context(closing(http.client.HTTPConnection(host or network.gateway)))
        connection.sock, connection.auto_open = sock, False

        def ask(path, method="GET", body=None, **headers):
            connection.request(method, path, body, headers)
            return (answer := connection.getresponse()).status, answer.read()

        return lambda *args, **headers: asyncio.to_thread(ask, *args, **headers)


@pytest.fixture
async def world(tmp_path):
    need_network()
    async with World() as world:
        await world.start(tmp_path)
        yield world


@pytest.mark.parametrize("exact", [False, True])
async def test_the_cache_keeps_a_public_registry_and_the_rest_of_its_host_stays_in_reach(world, exact):
    data = world.mirror.add_wheel("tiny", "1.0", padding=1 << 20)
    ask = await world.connect(world.pypi, [world.pypi if exact else "*"])
    assert await ask("/project/tiny/") == world.direct
    assert await ask(f"/{WHEEL}", **LOGIN) == (200, data)
    assert await ask("/simple/tiny/", "POST", b"upload") == world.direct
    assert (await ask("/simple/evil/"))[0] == 403
    assert (await ask("/simple/absent/"))[0] == 404
    assert [(path, body) for path, _, body in world.outside.requests] == [
        ("/project/tiny/", b""),
        ("/simple/tiny/", b"upload"),
    ]
    report = world.gateway.report()
    assert [each.name for each in report.packages] == ["evil", "tiny"]
    assert [(each.host, each.count) for each in report.decisions] == [(world.pypi, 2)]


async def test_without_allow_nothing_reaches_the_host(world):
    ask = await world.connect(world.pypi, ["other.test"])
    assert (await ask("/project/tiny/"))[0] == 404
    assert (await ask("/simple/tiny/", "POST", b"upload"))[0] == 405
    assert (await ask("/", host="other.test"))[0] == 404
    assert not world.outside.requests


async def test_a_registrys_connection_leads_to_no_host_that_is_not_allowed(world):
    ask = await world.connect(world.pypi, [world.pypi])
    assert (await ask("/", host="other.test"))[0] == 403
    assert not world.outside.requests


async def test_npms_other_calls_go_to_the_host_with_its_secret(world):
    world.mirror.add_npm("tiny", "1.0.0")
    secret = BrokeredSecret("TOKEN", "placeholder", "real value", ("registry.test",))
    ask = await world.connect("registry.test", ["*.test"], [secret])
    assert b'"1.0.0"' in (await ask("/npm/tiny", **LOGIN))[1]
    for path in ("/npm/-/whoami", "/npm/tiny?write=true"):
        assert await ask(path, **LOGIN) == world.direct
    assert [headers["authorization"] for _, headers, _ in world.outside.requests] == ["Bearer real value"] * 2
    assert [headers["authorization"] for _, headers in world.mirror.requests] == [None]


async def test_a_job_that_names_a_mirror_may_use_its_own_login_there(world):
    data, ask = world.mirror.add_wheel("tiny", "1.0"), await world.connect("registry.test", ["registry.test"])
    assert await ask(f"/pypi/{WHEEL}") == (200, data)
    assert await ask(f"/pypi/{WHEEL}", **LOGIN) == world.direct


async def test_apts_proxy_leaves_a_wildcard_only_the_archives_that_the_cache_lacks(world):
    world.mirror.add_deb("tiny", "1.0")
    path, ask = f"/debian/dists/{SUITE}/Release", await world.connect(None, ["*"])
    assert await ask(f"http://other.test{path}") == (200, world.mirror.files[path])
    assert await ask(f"http://other.test/vendor/dists/{SUITE}/Release") == world.direct
    assert await (await world.connect(None, ["other.test"]))(f"http://other.test{path}") == world.direct
    assert (await (await world.connect(None, ["*"]))("/"))[0] == 404
