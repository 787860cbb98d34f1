"""Requests to one upstream, and to the public hosts that it links or redirects to."""

import os
import ssl
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import httpcore
import httpx
import structlog

from sandfleet import __version__
from sandfleet.errors import HostError, SandfleetError
from sandfleet_store.runtime.settings import Settings

from ...address_discovery import AddressDiscovery
from ...addresses import Resolver, resolve
from ...egress_policy import filter_addresses
from ...outbound import proxy_for, trust
from ..errors import PackageDenied, PackageError, PackageMissing, PackageUnavailable
from ..file_cache import CHUNK
from .source import DIRECT, UpstreamSource, how_to_grant, setting_of

log = structlog.get_logger()

_TIMEOUTS = {"connect": 10.0, "read": 45.0, "write": 10.0, "pool": 60.0}
_CONNECTIONS = 64
_REDIRECTS = 5
_BROKEN = (
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.ProxyError,
    httpcore.TimeoutException,
    ssl.SSLError,
    zlib.error,
)
_Send = Callable[[httpx.URL, dict[str, str]], Awaitable[httpcore.Response]]


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


class EgressGuard(httpcore.AsyncNetworkBackend):
    """Dials the upstream wherever it is, and anything else only where a guest could be allowed to."""

    def __init__(
        self,
        settings: Settings,
        base_url: httpx.URL,
        discovery: AddressDiscovery,
        resolver: Resolver = resolve,
    ) -> None:
        self._settings, self._discovery = settings, discovery
        self._host = base_url.raw_host.decode()
        self._ports = {80, 443} if _port(base_url) == 80 else {_port(base_url)}
        self._resolve = resolver

    def is_upstream(self, host: str, port: int) -> bool:
        return host == self._host and port in self._ports

    async def allowed_addresses(self, host: str, port: int, *, by_proxy: bool = False) -> Sequence[str]:
        """The addresses to dial. They are looked up once, so the name cannot change between check and use."""
        found = await self._resolve(host, port)
        if self.is_upstream(host, port):
            return found
        try:
            protected = await self._discovery.protected()
        except SandfleetError as error:
            raise PackageUnavailable(str(error)) from None
        allowed, _ = filter_addresses(found, port, protected, self._settings, by_proxy=by_proxy)
        if not allowed and port in self._ports:  # another name of the same server
            with suppress(OSError):
                own = await self._resolve(self._host, port)
                if not by_proxy or set(found) <= set(own):
                    allowed = [address for address in found if address in own]
        if not allowed:
            log.warning("package link refused", host=host, port=port, addresses=found)
            raise PackageDenied(
                "the upstream points to a private address that is not its own; "
                "the operator can grant it in SANDFLEET_EGRESS_ALLOW"
            )
        return allowed

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            *others, last = await self.allowed_addresses(host, port)
        except (OSError, UnicodeError) as error:
            raise httpcore.ConnectError(str(error)) from None
        for address in others[:3]:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await httpcore.AnyIOBackend().connect_tcp(address, port, 3.0)
        return await httpcore.AnyIOBackend().connect_tcp(last, port, timeout)


class UpstreamResponse:
    def __init__(self, url: httpx.URL, response: httpcore.Response) -> None:
        self.url = url
        self.unchanged = response.status == 304
        self.headers = httpx.Headers(response.headers)
        self._response = response

    async def chunks(self, *, unpack: bool = False) -> AsyncIterator[bytes]:
        """Pieces of about CHUNK. A file is never unpacked, as some servers call any `.gz` an encoding."""
        packed = unpack and self.headers.get("content-encoding", "").lower() == "gzip"
        inflater, held = zlib.decompressobj(wbits=31), bytearray()
        async for data in self._response.aiter_stream():
            while data and not inflater.eof:
                held += inflater.decompress(data, CHUNK) if packed else data
                data = inflater.unconsumed_tail
                if len(held) >= CHUNK:
                    yield bytes(held)
                    held.clear()
        yield bytes(held) + inflater.flush()
        if packed and not inflater.eof:
            raise zlib.error("the answer is cut short")


class Upstream:
    """Making one reads certificates, which takes tens of milliseconds."""

    def __init__(
        self,
        settings: Settings,
        source: UpstreamSource,
        discovery: AddressDiscovery,
        *,
        withheld: bool = False,
    ) -> None:
        """`withheld` says that the host has a login, which `source` lacks."""
        # What is fetched with a login is cached apart, where no request without it can find it.
        self.key = f"{'with' if source.has_login else 'without'} login {source.url}"
        self.url = source.url
        self.title = f"the {source.registry} upstream"
        self._withheld = withheld
        self._settings = settings
        self._source = source
        self._base_url = httpx.URL(source.url)
        self._guard = EgressGuard(settings, self._base_url, discovery)
        self._trust = _trust(settings, source)
        self._pools: dict[str | None, httpcore.AsyncConnectionPool] = {}

    def get(self, link: str, headers: dict[str, str]) -> AbstractAsyncContextManager[UpstreamResponse]:
        """Its status is 200, or 304 if `headers` has a condition."""
        return self._follow(link, headers, self._send)

    @asynccontextmanager
    async def _follow(
        self, link: str, headers: dict[str, str], send: _Send
    ) -> AsyncIterator[UpstreamResponse]:
        url = self._base_url
        try:
            for _ in range(_REDIRECTS + 1):
                url = self._next(url, link)
                response = await send(url, headers)
                try:
                    answer = UpstreamResponse(url, response)
                    if response.status in (301, 302, 303, 307, 308) and "location" in answer.headers:
                        link = answer.headers["location"]
                        continue
                    self._check(response.status, any(name.startswith("if-") for name in headers))
                    yield answer
                    return
                finally:
                    await response.aclose()
        except _BROKEN as error:
            log.warning("package upstream failed", host=url.host, cause=_cause(error))
            raise PackageUnavailable(f"the worker cannot get it from {self.title}: {_cause(error)}") from None
        raise PackageError(f"{self.title} redirects more than {_REDIRECTS} times")

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    def _next(self, url: httpx.URL, link: str) -> httpx.URL:
        with suppress(httpx.InvalidURL, ValueError):
            found = url.join(link)
            if found.scheme in ("http", "https") and found.host and _port(found) < 65536:
                if (url.scheme, found.scheme) == ("https", "http"):
                    raise PackageDenied(f"{self.title} points from HTTPS to plain HTTP")
                return found
        raise PackageDenied(f"{self.title} points to something that is not an HTTP address")

    def _is_own(self, url: httpx.URL) -> bool:
        return self._guard.is_upstream(url.raw_host.decode(), _port(url))

    async def _send(self, url: httpx.URL, headers: dict[str, str]) -> httpcore.Response:
        if self._source.authorization and self._is_own(url):
            headers = headers | {"authorization": self._source.authorization}
        return await self._request(url, headers)

    async def _request(
        self, url: httpx.URL, headers: dict[str, str], method: str = "GET"
    ) -> httpcore.Response:
        host, port = url.raw_host.decode(), _port(url)
        headers = {"host": url.netloc.decode(), "user-agent": f"sandfleet/{__version__}", **headers}
        if proxy := self._proxy(host):
            with suppress(OSError, UnicodeError):  # behind a proxy, often only the proxy can resolve names
                await self._guard.allowed_addresses(host, port, by_proxy=True)
        request = httpcore.Request(
            method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            extensions={"timeout": _TIMEOUTS},
        )
        with suppress(httpcore.RemoteProtocolError, httpcore.ReadError, httpcore.WriteError):
            return await self._pool(proxy).handle_async_request(request)
        # The server may have closed an idle connection just then.
        return await self._pool(proxy).handle_async_request(request)

    def _proxy(self, host: str) -> str | None:
        if (own := self._source.proxy) and not self._settings.egress_proxy:
            return None if own == DIRECT else own if "://" in own else f"http://{own}"
        try:
            return proxy_for(self._settings, host)
        except HostError as error:
            raise PackageError(f"on the worker, {error}") from None

    def _pool(self, proxy: str | None) -> httpcore.AsyncConnectionPool:
        if proxy not in self._pools:
            self._pools[proxy] = httpcore.AsyncConnectionPool(
                self._trust,
                proxy=_parse_proxy(proxy) if proxy else None,
                network_backend=None if proxy else self._guard,
                max_connections=_CONNECTIONS,
                max_keepalive_connections=_CONNECTIONS,
                keepalive_expiry=20.0,
            )
        return self._pools[proxy]

    def _check(self, status: int, conditional: bool) -> None:
        if status == 200 or (status == 304 and conditional):
            return
        grant = how_to_grant(self._source.registry)
        if status in (404, 410):
            private = f", or keeps it private; {grant}" if self._withheld else ""
            raise PackageMissing(f"{self.title} does not have it{private}")
        if status in (401, 403) and self._withheld:
            raise PackageDenied(f"{self.title} wants a login for it; {grant}")
        if status in (408, 429) or status >= 500:
            raise PackageUnavailable(f"{self.title} answered {status}")
        hint = f"; the operator can put a login in {setting_of(self._source.registry)}"
        raise PackageError(f"{self.title} answered {status}{hint if status in (401, 403) else ''}")


def _parse_proxy(text: str) -> httpcore.Proxy:
    with suppress(httpx.InvalidURL):
        if (url := httpx.URL(text)).scheme in ("http", "https"):
            login = (url.username.encode(), url.password.encode()) if url.userinfo else None
            return httpcore.Proxy(str(url.copy_with(userinfo=b"")), auth=login)
    raise PackageError(
        "the host's package manager has no HTTP proxy but another kind; set SANDFLEET_EGRESS_PROXY"
    )


def _trust(settings: Settings, source: UpstreamSource) -> ssl.SSLContext:
    try:
        context = trust(settings)
        for each in source.authorities:
            if each.startswith("-----"):
                context.load_verify_locations(cadata=each)
            elif os.path.isdir(each):
                context.load_verify_locations(capath=each)
            elif os.path.exists(each):
                context.load_verify_locations(each)
        if source.client_cert:
            context.load_cert_chain(*source.client_cert, password=b"")
    except (HostError, OSError) as error:
        log.warning("package certificates unusable", registry=source.registry, cause=str(error))
        raise PackageError(
            f"the worker cannot read its certificates for {source.registry}; see its log"
        ) from None
    return context


def _cause(error: Exception) -> str:
    """Never the error's own text, which may quote a header or an address."""
    if isinstance(error, httpcore.TimeoutException):
        return "it does not answer in time"
    if isinstance(error, httpcore.ProxyError):
        return "the proxy refuses"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted; see SANDFLEET_EGRESS_CA_FILE"
    return "there is no connection" if isinstance(error, httpcore.ConnectError) else "its answer is broken"
