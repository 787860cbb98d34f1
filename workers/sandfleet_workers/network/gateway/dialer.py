"""Connect on a guest's behalf: look the name up once, check its addresses, and dial only those."""

import asyncio
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address

import dns.asyncresolver
import dns.exception
import dns.nameserver
import httpx

from sandfleet.errors import HostError, Unavailable
from sandfleet_store.runtime.settings import Settings

from ..address_discovery import AddressDiscovery, places_in
from ..addresses import Resolver, resolve
from ..egress_policy import filter_addresses
from ..outbound import basic_login, proxy_for
from .access import EgressDenied, EgressFailed
from .name_service import is_name
from .streams import SocketStream

_LOOKUP = 10.0
_LOOKUP_BESIDE_PROXY = 2.0  # such a host often has no name server for the outside
_CONNECT = 15.0
_CONNECT_WITH_MORE_TO_TRY = 3.0
_MOST_ADDRESSES = 8
_LONGEST_PROXY_REPLY = 16384
_PRIVATE_SUFFIXES = (".localhost", ".local", ".localdomain", ".internal", ".home.arpa")


def resolver_for(settings: Settings) -> Resolver:
    if not settings.egress_resolvers:
        return resolve
    servers = []
    for text in settings.egress_resolvers:
        try:
            [(address, port)] = places_in(text)
            servers.append(dns.nameserver.Do53Nameserver(str(ip_address(address)), port or 53))
        except ValueError:
            raise HostError(f"SANDFLEET_EGRESS_RESOLVERS: {text!r} is not ADDRESS or ADDRESS:PORT") from None
    stub = dns.asyncresolver.Resolver(configure=False)
    stub.nameservers = servers

    async def ask(host: str, _: int) -> list[str]:
        try:
            for kind in ("A", "AAAA"):
                if found := (await stub.resolve(f"{host}.", kind, raise_on_no_answer=False)).rrset:
                    return [record.address for record in found]
        except dns.exception.DNSException as error:
            raise OSError(type(error).__name__) from None
        return []

    return ask


class Dialer:
    def __init__(self, settings: Settings, discovery: AddressDiscovery, resolver: Resolver) -> None:
        self._settings, self._discovery, self._resolver = settings, discovery, resolver

    async def dial(self, host: str, port: int, lookups: asyncio.Semaphore) -> SocketStream:
        """`lookups` is the VM's share of the resolver."""
        settings = self._settings
        try:
            proxy, protected = proxy_for(settings, host), await self._discovery.protected()
        except (HostError, Unavailable) as error:
            raise EgressFailed(str(error)) from None
        proxy_decides = proxy and settings.egress_proxy_vets
        found = await self._look_up(host, port, lookups, _LOOKUP_BESIDE_PROXY if proxy_decides else _LOOKUP)
        allowed, reason = filter_addresses(found, port, protected, settings, by_proxy=bool(proxy))
        if reason:
            raise EgressDenied(reason)
        only_proxy_resolves = (
            settings.egress_proxy_vets and "." in host and not host.endswith(_PRIVATE_SUFFIXES)
        )
        if proxy and (found or only_proxy_resolves):
            return await _tunnel(httpx.URL(proxy), host, port)
        if not found:
            hint = "; if only the proxy can, see SANDFLEET_EGRESS_PROXY_VETS" if proxy else ""
            raise EgressFailed(f"the name does not resolve{hint}")
        try:
            return await _connect(allowed, port)
        except OSError as error:
            raise EgressFailed(_cause(error)) from None

    async def _look_up(self, host: str, port: int, lookups: asyncio.Semaphore, limit: float) -> Sequence[str]:
        if not is_name(host):
            return [host]
        try:
            async with lookups, asyncio.timeout(limit):
                return await self._resolver(host, port)
        except (OSError, UnicodeError):
            return []


def _cause(error: OSError) -> str:
    """Without the address, which asyncio's messages have."""
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    return os.strerror(error.errno).lower() if error.errno else "no answer in time"


async def _connect(addresses: Sequence[str], port: int) -> SocketStream:
    *others, last = addresses[:_MOST_ADDRESSES]
    for address in others:
        with suppress(OSError):
            return await _connect_to(address, port, _CONNECT_WITH_MORE_TO_TRY)
    return await _connect_to(last, port, _CONNECT)


async def _connect_to(address: str, port: int, limit: float) -> SocketStream:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        stream = SocketStream(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        async with asyncio.timeout(limit):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return stream


async def _tunnel(proxy: httpx.URL, host: str, port: int) -> SocketStream:
    request = f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n"
    if proxy.username or proxy.password:
        request += f"Proxy-Authorization: {basic_login(proxy.username, proxy.password)}\r\n"
    try:
        stream = await _connect(await resolve(proxy.host, proxy.port or 80), proxy.port or 80)
        try:
            async with asyncio.timeout(2 * _CONNECT):
                await stream.send(f"{request}\r\n".encode())
                status = await _read_status(stream)
            if not status.startswith("2"):
                raise EgressFailed(f"the operator's proxy answered {status or 'no HTTP'}")
        except BaseException:
            stream.close()
            raise
    except OSError as error:
        raise EgressFailed(f"the operator's proxy cannot be reached: {_cause(error)}") from None
    return stream


async def _read_status(stream: SocketStream) -> str:
    """Read not a byte past the reply's end, as the server's greeting may follow at once."""
    head = b""
    while not head.endswith((b"\n\r\n", b"\n\n")):
        if len(head) > _LONGEST_PROXY_REPLY or not (data := await stream.receive(1)):
            return ""
        head += data
    return match[1].decode() if (match := re.match(rb"HTTP/1\.\d (\d{3})", head)) else ""
