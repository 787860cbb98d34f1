"""A gateway for each VM, and what those of one worker share."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from ipaddress import IPv4Address
from pathlib import Path

import structlog

from sandfleet.errors import HostError
from sandfleet.models.results import NetworkReport
from sandfleet.models.spec.network import ANY, Network
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.settings import Settings

from ...guest import Guest
from .. import outbound, packages
from ..address_discovery import AddressDiscovery
from ..guest_setup import GuestSetup, certificates_in
from ..namespace import GuestNetwork
from .access import EgressError, EgressFailed, NetworkAccess
from .authority import TenantAuthority
from .connection import ConnectionContext, ProxiedConnection
from .dialer import Dialer, resolver_for
from .guest_sockets import ANYWHERE, DNS_PORT, GuestSockets
from .name_service import LONGEST_QUERY, SYNTHETIC, AddressBook, answer, is_name
from .network_log import NetworkLog
from .registry_connection import RegistryConnection
from .sniff import proxied_to
from .state import GatewayState
from .streams import RateMeter, SocketStream

log = structlog.get_logger()

MOST_CONNECTIONS = 512
_LOOKUPS_AT_ONCE = 8
_QUERY_PAUSE = 0.002
_APT_PROXY_PORT = 80


class GatewayFactory:
    """`fleet_hosts` gives the fleet's own, each as a host, `HOST:PORT` or URL. Packages go in `folder`."""

    def __init__(
        self, settings: Settings, folder: Path, fleet_hosts: Callable[[], Awaitable[Iterable[str]]]
    ) -> None:
        self._settings, discovery = settings, AddressDiscovery(settings, fleet_hosts)
        self.dialer = Dialer(settings, discovery, resolver_for(settings))
        self.cache = packages.PackageCache(settings, folder, discovery)
        self.certificates = certificates_in(file) if (file := settings.egress_ca_file) else b""
        self._trust: ssl.SSLContext | None = None
        self._loading = asyncio.Lock()

    @asynccontextmanager
    async def open(
        self, network: GuestNetwork | None, access: NetworkAccess, state: bytes | None
    ) -> AsyncIterator["Gateway"]:
        sites = await self.sites(network, access.network)
        gateway = Gateway(self, network, access, sites, GatewayState.load(state) if state else GatewayState())
        try:
            gateway.start()
            yield gateway
        finally:
            await gateway.close()

    async def sites(self, network: GuestNetwork | None, wanted: Network) -> packages.Sites:
        if network is None and wanted:
            raise HostError(
                "The job needs a network, but this worker's VMs have none: that takes root and /dev/net/tun. "
                "See `sandfleet doctor` on its host."
            )
        return await self.cache.sites(wanted.packages)

    async def trust(self) -> ssl.SSLContext:
        async with self._loading:
            if self._trust is None:
                self._trust = await asyncio.to_thread(outbound.trust, self._settings)
                self._trust.set_alpn_protocols(["http/1.1"])
            return self._trust

    async def aclose(self) -> None:
        await self.cache.close()


@dataclass
class _OpenConnection:
    ends: tuple[str, int, int]  # as in `GatewayState.connections`
    context: ConnectionContext
    server: tuple[str, int] | None = None  # if it leads straight there, and not by way of the package cache


class Gateway:
    def __init__(
        self,
        shared: GatewayFactory,
        network: GuestNetwork | None,
        access: NetworkAccess,
        sites: packages.Sites,
        state: GatewayState,
    ) -> None:
        self._shared, self._network = shared, network
        self._sockets = GuestSockets(network) if network else None
        self._book = AddressBook(state.names, state.cursor)
        self._stale_connections = state.connections
        self._log = NetworkLog(access.watch, state.report if state.job == access.job else None)
        rate = access.rate * 2**20 if access.rate else None
        self._sent, self._received = RateMeter(rate), RateMeter(rate)
        self._authority = cache(lambda: TenantAuthority(access.ca_seed, access.earlier_ca_seeds))
        self._applied = state.setup
        self._lookups, self._querying = asyncio.Semaphore(_LOOKUPS_AT_ONCE), asyncio.Lock()
        self._turn = asyncio.Lock()
        self._connections: dict[asyncio.Task[None], _OpenConnection] = {}
        self._permit(access, sites)

    def _permit(self, access: NetworkAccess, sites: packages.Sites) -> None:
        self._access, self._sites = access, sites
        # These have sockets at their own address. With each new address, a guest would cost us more of them.
        self._listed = {host for host, _ in access.destinations}
        self._book.lasting = self._listed | sites.hosts
        self._package_access = packages.PackageAccess(
            access.network.packages, sites, access.package_rules, self._log.package, access.private_packages
        )
        direct = bool(access.network.allow)
        ends_tls = access.network.packages or (direct and access.brokered)
        own = self._authority().certificate() if ends_tls else b""
        self.setup = GuestSetup(access.network, own, self._shared.certificates if direct else b"")

    async def set_network(self, network: Network) -> None:
        """Follow other rules, and cut what they do not allow. This needs nothing of the guest."""
        sites = await self._shared.sites(self._network, network)
        loses_access = not network.covers(self._access.network)
        self._permit(replace(self._access, network=network), sites)
        for each in self._connections.values():
            each.context.access = self._access
        cut = [task for task, each in self._connections.items() if self._must_end(each, loses_access)]
        try:
            with _as_host_error():
                self._listen_by_rules()
        finally:
            await _end(cut)

    def _must_end(self, connection: _OpenConnection, loses_access: bool) -> bool:
        if not connection.server:  # the cache's take their rules when they begin
            return loses_access
        host, port = connection.server
        is_refused = any(self._access.refusal(name, port) for name in (host, *connection.context.asked))
        return is_refused or port in self._sites.ports(host)

    async def configure_guest(self, guest: Guest, *, from_snapshot: bool, changed: bool = False) -> None:
        """Once the guest runs: end the connections that it had in its snapshot, and write its files."""
        if self._sockets:
            self._sockets.reset(self._stale_connections)
        self._stale_connections, setup = [], self.setup
        if self._applied != setup.digest:
            self._applied = ""  # for a snapshot that is taken meanwhile
            await setup.apply(guest, from_snapshot=from_snapshot, changed=changed)
            self._applied = setup.digest

    def save(self, report: NetworkReport | None = None) -> bytes:
        """`report` is this gateway's own, with its secrets masked."""
        state = GatewayState(
            names=list(self._book.addresses.items()),
            cursor=self._book.cursor,
            connections=[each.ends for each in self._connections.values()],
            setup=self._applied,
            job=self._access.job,
            report=report,
        )
        return state.model_dump_json().encode()

    @property
    def sent_and_received(self) -> tuple[int, int]:
        """The bytes so far, without those from before its snapshot."""
        return self._sent.total, self._received.total

    def denied_since(self, moment: float) -> list[str]:
        return self._log.denied_since(moment)

    def report(self) -> NetworkReport | None:
        if self._sockets:
            self._sockets.drain()
        return self._log.report(self._sent.total, self._received.total)

    def start(self) -> None:
        if not (sockets := self._sockets):
            return
        with _as_host_error():
            sockets.answer_queries(lambda query: answer(query, self._look_up))
            sockets.watch_refusals(socket.IPPROTO_TCP, self._refused)
            sockets.watch_refusals(socket.IPPROTO_UDP, partial(self._refused, reason="UDP is not carried"))
            self._listen_by_rules()

    def _listen_by_rules(self) -> None:
        if not self._sockets:
            return
        wildcards = [each.ports for each in self._access.destinations if each.host.startswith(ANY)]
        wanted = [(ANYWHERE, port) for port in {DNS_PORT}.union(self._sites.all_ports, *wildcards)]
        for host in self._listed:
            is_address = not host.startswith(ANY) and not is_name(host)
            if address := host if is_address else self._book.addresses.get(host):
                wanted += [(address, port) for port in self._access.ports(host)]
        self._sockets.keep_listeners(set(wanted))
        for address, port in wanted:
            self._sockets.listen(address, port, self._accepted)

    async def close(self) -> None:
        if self._sockets:
            self._sockets.drain()
            self._sockets.close()
            self._sockets = None
        await _end(list(self._connections))

    def _refusal(self, host: str, port: int | None) -> str | None:
        if (ports := self._sites.ports(host)) and (port is None or port in ports):
            return None
        return self._access.refusal(host, port)

    def _listen(self, host: str, address: str) -> None:
        """Only at the name's own address, so that the kernel refuses the same port at any other."""
        assert self._sockets
        for port in self._access.ports(host):
            self._sockets.listen(address, port, self._accepted)

    def _look_up(self, name: str) -> str | None:
        if reason := self._refusal(name, None) or (None if is_name(name) else "not a host name"):
            self._log.deny(name, None, reason)
            return None
        address = self._book.address(name)
        self._listen(name, address)
        return address

    def _refused(self, address: str, port: int, reason: str | None = None) -> None:
        host = self._book.name(address) or address
        self._log.deny(host, port, reason or self._refusal(host, port) or "refused")

    def _accepted(self, sock: socket.socket) -> None:
        guest = SocketStream(sock, self._sent, self._received)
        try:
            (address, port), (_, guest_port) = sock.getsockname(), sock.getpeername()
        except OSError:
            return guest.close()
        host = self._book.name(address) or address
        if len(self._connections) >= MOST_CONNECTIONS:
            self._log.deny(host, port, f"over {MOST_CONNECTIONS} connections at once")
            guest.abort()
            return guest.close()

        def ended(task: asyncio.Task[None]) -> None:
            del self._connections[task]
            if task.cancelled() or task.exception():
                guest.abort()
            guest.close()
            if not task.cancelled() and not isinstance(task.exception(), OSError | None):
                log.error("gateway connection failed", exc_info=task.exception())

        context = ConnectionContext(self._access, self._authority, self._shared.trust, self._turn)
        opened = _OpenConnection((address, port, guest_port), context)
        task = asyncio.create_task(self._serve(opened, guest, host, port))
        self._connections[task] = opened
        return task.add_done_callback(ended)

    async def _serve(self, opened: _OpenConnection, guest: SocketStream, host: str, port: int) -> None:
        assert self._network
        access, gateway = self._access, self._network.gateway
        if (host, port) == (gateway, _APT_PROXY_PORT) and "apt" in access.network.packages:
            return await self._serve_apt_proxy(opened, guest, host, port)
        reason = self._refusal(host, port)
        if not is_name(host) and (host == gateway or IPv4Address(host) in SYNTHETIC):
            reason = reason or "no name has this address; look the name up again"
        if reason and port == DNS_PORT:
            return await self._answer_queries(guest)
        if reason:
            self._log.deny(host, port, reason)
            return guest.abort()
        is_registry = port in self._sites.ports(host)
        return await (self._serve_registry if is_registry else self._serve_host)(opened, guest, host, port)

    async def _serve_apt_proxy(
        self, opened: _OpenConnection, guest: SocketStream, host: str, port: int
    ) -> None:
        """The cache stands for any mirror, except an unknown one that the job has named."""
        if (meant := proxied_to(await guest.peek())) and is_name(meant[0]):
            host, port = meant
            if self._access.names(host, port) and port not in self._sites.ports(host):
                return await self._serve_host(opened, guest, host, port)
        return await self._serve_registry(opened, guest, host, port)

    async def _serve_host(self, opened: _OpenConnection, guest: SocketStream, host: str, port: int) -> None:
        connection, opened.server = None, (host, port)
        try:
            async with self._dial(host, port) as server:
                connection = ProxiedConnection(opened.context, guest, server, host, port)
                await connection.run()
        except EgressError as error:
            self._note(error, host, port)
            if not (connection and await connection.explain(error)):
                guest.abort()

    async def _serve_registry(
        self, opened: _OpenConnection, guest: SocketStream, host: str, port: int
    ) -> None:
        assert self._network
        granted = host != self._network.gateway and not self._access.refusal(host, port)
        cache, dial = self._shared.cache, partial(self._dial, host, port) if granted else None
        connection = RegistryConnection(opened.context, cache, self._package_access, dial, guest, host, port)
        try:
            await connection.run()
        except EgressError as error:
            self._note(error, host, port)
            if not await connection.explain(error):
                guest.abort()

    @asynccontextmanager
    async def _dial(self, host: str, port: int) -> AsyncIterator[SocketStream]:
        with closing(await self._shared.dialer.dial(host, port, self._lookups)) as server:
            self._log.decide(host, port, allowed=True)
            try:
                yield server
            except BaseException:
                server.abort()
                raise

    def _note(self, error: EgressError, host: str, port: int) -> None:
        allowed = isinstance(error, EgressFailed)
        self._log.decide(error.host or host, port, allowed=allowed, reason=str(error))

    async def _answer_queries(self, guest: SocketStream) -> None:
        data = b""
        while True:
            while len(data) < (end := 2 + int.from_bytes(data[:2])):
                if end > LONGEST_QUERY or not (more := await guest.receive(LONGEST_QUERY)):
                    return
                data += more
            async with self._querying:
                await asyncio.sleep(_QUERY_PAUSE)
            if not (reply := answer(data[2:end], self._look_up)):
                return
            await guest.send(len(reply).to_bytes(2) + reply)
            data = data[end:]


@contextmanager
def _as_host_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"The VM's gateway cannot open its sockets: {error}") from None


async def _end(connections: list[asyncio.Task[None]]) -> None:
    for task in connections:
        task.cancel()
    for task in connections:
        await stop(task)
