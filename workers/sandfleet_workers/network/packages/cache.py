"""Serves a guest's request: first its path, then the tenant's rules, the upstream's index and the file."""

import asyncio
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from sandfleet.models.network import PackageRules
from sandfleet.models.results import Package
from sandfleet.models.units import MIB
from sandfleet_store.runtime.settings import Settings

from ..address_discovery import AddressDiscovery
from .downloads import Download, RemoteFile, SizeLimit
from .errors import PackageDenied, PackageError, PackageMissing, PackageUnavailable
from .file_cache import CHUNK, FileCache
from .guest_config import APT, PYPI
from .guest_http import GuestDisconnected, GuestHttp, HttpRequest
from .registries import apt, npm, pypi
from .registries.common import IndexPage, PackageRequest, SharedCache
from .rules import VersionRules
from .tasks import off_loop

log = structlog.get_logger()

# Only before its status is sent can a refusal say why. Most files are whole and verified by then.
HOLD_STATUS = 3.0


@dataclass(frozen=True)
class PackageAccess:
    """What one guest may fetch, and who is told of it."""

    registries: Collection[str]
    rules: PackageRules
    record: Callable[[Package], None]
    private: Collection[str] = ()  # the registries that it may read with this host's login


class PackageCache:
    """One for each worker. It touches neither disk nor network before the first request."""

    def __init__(self, settings: Settings, folder: Path, discovery: AddressDiscovery) -> None:
        self._shared = SharedCache(settings, FileCache(folder, settings.package_cache * MIB), discovery)
        self._loaded = False

    async def serve(self, reader: StreamReader, writer: StreamWriter, access: PackageAccess) -> None:
        """Answer one guest connection to its end, and close it."""
        connection = GuestHttp(reader, writer)
        with closing(writer), suppress(GuestDisconnected, ConnectionError):
            while request := await connection.next_request():
                await self._answer(_Exchange(self._shared, connection, request, access))

    async def close(self) -> None:
        await self._shared.close()

    async def _answer(self, exchange: "_Exchange") -> None:
        try:
            if not self._loaded:
                await self._shared.flights.join("load", self._load)
            await exchange.run()
        except PackageError as error:
            await exchange.refuse(error)
        except OSError as error:
            log.warning("package cache failed", cause=str(error))
            cause = f"the worker's cache cannot use its disk: {error.strerror}"
            await exchange.refuse(PackageUnavailable(cause))

    async def _load(self) -> None:
        await off_loop(self._shared.store.load)
        self._loaded = True


class _Exchange:
    """One request and its answer."""

    def __init__(
        self, shared: SharedCache, connection: GuestHttp, request: HttpRequest, access: PackageAccess
    ) -> None:
        self._shared, self._connection, self._request, self._access = shared, connection, request, access
        self._registry = ""
        self._wanted = PackageRequest(None)

    async def run(self) -> None:
        if self._request.method not in ("GET", "HEAD"):
            await self._connection.refuse(405, "the package cache is read-only")
            return
        self._registry, self._wanted = route(self._request.path)
        if self._registry not in self._access.registries:
            raise PackageDenied(f"{self._registry} is not among this VM's network.packages")
        found = await self._find()
        await (self._send_page(found) if isinstance(found, IndexPage) else self._send_file(found))

    async def refuse(self, error: PackageError) -> None:
        if isinstance(error, PackageDenied):
            self._note(denied=str(error))
        if self._connection.answering:
            raise GuestDisconnected  # all that can be done is to leave the answer unfinished
        is_index = self._registry == "pypi" and not self._wanted.file
        if is_index and self._request.from_pip and not isinstance(error, PackageMissing):
            await self._connection.refuse_index_to_pip(str(error))
        else:
            await self._connection.refuse(error.status, str(error))

    async def _find(self) -> IndexPage | RemoteFile:
        wanted, granted = self._wanted, self._registry in self._access.private
        if wanted.name is None:
            return await apt.answer(self._shared, wanted, granted=granted)
        rules = VersionRules.of(self._access.rules, self._registry, wanted.name)
        rules.check(wanted.version)  # first, so that the upstream never hears of a refused name
        if self._registry == "pypi":
            return await pypi.answer(self._shared, wanted, rules, granted=granted)
        if self._registry == "npm":
            return await npm.answer(self._shared, wanted, rules, self._request.origin, granted=granted)
        found = await apt.answer(self._shared, wanted, granted=granted)
        assert isinstance(found, RemoteFile)
        self._wanted = wanted._replace(version=found.version)  # a file's name lacks the epoch
        rules.check(found.version)
        return found

    async def _send_page(self, page: IndexPage) -> None:
        with page.source:
            batch = await off_loop(partial(_batch, page.pieces))
            # What the guest keeps could outlive the tenant's rules in a snapshot.
            headers = {"content-type": page.content_type, "cache-control": "no-cache"}
            if len(batch) < CHUNK:
                headers["content-length"] = str(len(batch))
            await self._connection.start(200, headers)
            while batch and self._request.method == "GET":
                await self._connection.write(batch)
                batch = await off_loop(partial(_batch, page.pieces)) if len(batch) >= CHUNK else b""
        await self._connection.end()

    async def _send_file(self, file: RemoteFile) -> None:
        is_package = file.version is not None  # and not a list, or a wheel's metadata
        limit, max_size = self._shared.downloads.limit, self._access.rules.max_size
        if is_package and max_size and max_size * MIB < limit.size:
            limit = SizeLimit(max_size * MIB, "the tenant's max_size")
        limit.check(file.size)
        headers = {"content-type": "application/octet-stream"}
        async with self._shared.downloads.open(file) as download:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_STATUS):
                    await download.wait(limit, whole=True)
            await download.wait(limit, whole=False)
            if download.total is not None:
                headers["content-length"] = str(download.total)
            await self._connection.start(200, headers)
            if self._request.method == "GET":
                await self._stream(download, limit, noted=not is_package)
        await self._connection.end()

    async def _stream(self, download: Download, limit: SizeLimit, *, noted: bool) -> None:
        """The record comes before the last byte, and also where the guest leaves with a part."""
        try:
            async for chunk in download.chunks(limit):
                if download.sha256 and not noted:
                    noted = True
                    self._note(sha256=download.sha256, size=download.size)
                await self._connection.write(chunk)
        except PackageDenied:
            noted = True  # as a refusal
            raise
        finally:
            if not noted:
                self._note(sha256=download.sha256, size=download.total)

    def _note(self, **outcome: Any) -> None:
        name, version = self._wanted.name or self._wanted.archive, self._wanted.version
        self._access.record(Package(registry=self._registry, name=name, version=version, **outcome))


def route(path: str) -> tuple[str, PackageRequest]:
    if path.startswith(PYPI):
        return "pypi", pypi.parse(path.removeprefix(PYPI))
    if path.startswith(APT):
        return "apt", apt.parse(path.removeprefix(APT))
    return "npm", npm.parse(path)


def _batch(pieces: Iterator[bytes]) -> bytes:
    """At least CHUNK, unless it is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= CHUNK:
            break
    return bytes(batch)
