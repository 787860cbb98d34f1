"""Serves a guest's request: first its path, then the tenant's rules, the upstream's index and the file."""

import asyncio
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h11
import structlog

from sandfleet.models.results import Package
from sandfleet.models.spec.network import PackageRules
from sandfleet.models.spec.units import MIB
from sandfleet_store.runtime.registries import serves_images
from sandfleet_store.runtime.settings import Settings

from ..address_discovery import AddressDiscovery
from .directory import SiteDirectory
from .downloads import Download, RemoteFile, SizeLimit
from .errors import PackageDenied, PackageError, PackageMissing, PackageUnavailable
from .file_cache import CHUNK, FileCache
from .guest_http import GuestDisconnected, GuestHttp, HttpRequest, read_request
from .readings import readings
from .registries import apt, images, npm, plain, pypi, yarn
from .registries.common import IndexPage, PackageRequest, SharedCache
from .rules import VersionRules
from .sites import Site, Sites
from .tasks import off_loop

log = structlog.get_logger()

# Only before its status is sent can a refusal say why. Most files are whole and verified by then.
HOLD_STATUS = 3.0


@dataclass(frozen=True)
class PackageAccess:
    """What one guest may fetch, and who is told of it."""

    registries: Collection[str]
    sites: Sites
    rules: PackageRules
    record: Callable[[Package], None]
    private: Collection[str] = ()  # the registries that it may read with this host's login
    pulls: images.ImagePulls = field(default_factory=images.ImagePulls)


class PackageCache:
    """One for each worker. It touches neither disk nor network before the first VM that has packages."""

    def __init__(self, settings: Settings, folder: Path, discovery: AddressDiscovery) -> None:
        self._shared = SharedCache(settings, FileCache(folder, settings.package_cache * MIB), discovery)
        self._directory = SiteDirectory(settings, self._shared)

    async def sites(self, registries: Collection[str]) -> Sites:
        return await self._directory.sites(registries)

    async def answers(self, head: h11.Request, access: PackageAccess, *, named: bool) -> bool:
        """Whether a request to a host that the guest may also reach directly is a read of a package.

        `named`: the job has named that host, and so may use a login of its own at an operator's mirror.
        """
        request = read_request(head)
        # npm reads a document with this query in order to change it and send it back.
        if request.method not in ("GET", "HEAD") or request.query == "write=true":
            return False
        try:
            [(site, wanted), *_] = readings(request, access.sites, access.registries, self._shared.added)
        except PackageMissing:
            return False
        if site.mirror and named and request.has_login:
            return False
        with suppress(PackageError):  # the answer will say why
            return site.registry != "apt" or wanted.archive in await self._shared.upstream_urls("apt")
        return True

    async def serve(
        self, reader: StreamReader, writer: StreamWriter, access: PackageAccess, scheme: str = "http"
    ) -> None:
        """Answer one guest connection to its end, and close it."""
        connection = GuestHttp(reader, writer)
        with closing(writer), suppress(GuestDisconnected, ConnectionError):
            while request := await connection.next_request():
                await self._answer(_PackageExchange(self._shared, connection, request, access, scheme))

    async def close(self) -> None:
        await self._directory.close()
        await self._shared.close()

    async def _answer(self, exchange: "_PackageExchange") -> None:
        try:
            await self._shared.load()
            await exchange.run()
        except PackageError as error:
            await exchange.refuse(error)
        except OSError as error:
            log.warning("package cache failed", cause=str(error))
            cause = f"the worker's cache cannot use its disk: {error.strerror}"
            await exchange.refuse(PackageUnavailable(cause))


class _PackageExchange:
    """One request and its answer."""

    def __init__(
        self,
        shared: SharedCache,
        connection: GuestHttp,
        request: HttpRequest,
        access: PackageAccess,
        scheme: str,
    ) -> None:
        self._shared, self._connection, self._request, self._access = shared, connection, request, access
        self._origin = f"{scheme}://{request.authority}"
        self._registry = ""
        self._wanted = PackageRequest(None)

    async def run(self) -> None:
        if self._request.method not in ("GET", "HEAD"):
            await self._refuse_with(405, "the package cache is read-only")
            return
        found = await self._find_first()
        await (self._send_page(found) if isinstance(found, IndexPage) else self._send_file(found))

    async def refuse(self, error: PackageError) -> None:
        if isinstance(error, PackageDenied):
            self._note(denied=str(error))
        if self._connection.answering:
            raise GuestDisconnected  # all that can be done is to leave the answer unfinished
        is_index = self._registry == "pypi" and self._wanted.path == pypi.SIMPLE
        if is_index and self._request.from_pip and not isinstance(error, PackageMissing):
            await self._connection.refuse_index_to_pip(str(error))
        else:
            await self._refuse_with(error.status, str(error))

    async def _refuse_with(self, status: int, reason: str) -> None:
        sites = self._access.sites.find(self._request.host, self._request.path)
        to_docker = bool(sites) and serves_images(self._shared.added, sites[0].registry)
        await self._connection.refuse(status, reason, to_docker=to_docker)

    async def _find_first(self) -> IndexPage | RemoteFile:
        """The answer to the first reading of the request that has one. A refusal outweighs an absence."""
        failure: tuple[PackageError, str, PackageRequest] | None = None
        access = self._access
        for site, wanted in readings(self._request, access.sites, access.registries, self._shared.added):
            self._registry, self._wanted = site.registry, wanted
            try:
                return await self._find(site)
            except (PackageMissing, PackageDenied) as error:
                if not failure or isinstance(failure[0], PackageMissing):
                    failure = error, self._registry, self._wanted
        assert failure
        final, self._registry, self._wanted = failure
        raise final

    async def _find(self, site: Site) -> IndexPage | RemoteFile:
        shared, wanted, granted = self._shared, self._wanted, site.registry in self._access.private
        rules = VersionRules.of(self._access.rules, site.registry, wanted.name) if wanted.name else None
        if serves_images(shared.added, site.registry):
            return await self._find_image(rules, granted=granted) if rules else images.greeting()
        if rules:
            rules.check(wanted.version)  # first, so that the upstream never hears of a refused name
        base = site.links or self._origin + site.path
        if site.registry == "pypi" and rules:
            return await pypi.answer(shared, wanted, rules, base, self._request.accept, granted=granted)
        if site.registry == "npm":
            if not rules:
                return await npm.keys(shared, granted=granted)
            if site.part == yarn.RELEASES:
                return await yarn.answer(shared, wanted, rules, granted=granted)
            return await npm.answer(shared, wanted, rules, base, self._request.accept, granted=granted)
        if site.registry != "apt":
            return await plain.answer(shared, site.registry, wanted, granted=granted)
        found = await apt.answer(shared, wanted, granted=granted)
        if rules and isinstance(found, RemoteFile):
            self._wanted = wanted._replace(version=found.version)  # a file's name lacks the epoch
            rules.check(found.version)
        return found

    async def _find_image(self, rules: VersionRules, *, granted: bool) -> IndexPage | RemoteFile:
        wanted, pulls = self._wanted, self._access.pulls
        version = pulls.version(rules, wanted)
        self._wanted = wanted._replace(version=version)
        found = await images.answer(self._shared, wanted, rules, pulls, version, granted=granted)
        if isinstance(found, images.ManifestPage):  # also at a HEAD, which is how a tag becomes a digest
            self._note(sha256=found.sha256, size=found.size)
        return found

    async def _send_page(self, page: IndexPage) -> None:
        with closing(page):
            batch = await off_loop(partial(_batch, page.pieces))
            # What the guest keeps could outlive the tenant's rules in a snapshot.
            headers = {"content-type": page.content_type, "cache-control": "no-cache", "vary": "accept"}
            if len(batch) < CHUNK:
                headers["content-length"] = str(len(batch))
            await self._connection.start(200, headers | page.headers)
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
        async with self._shared.downloads.open(file) as download:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_STATUS):
                    await download.wait(limit, whole=True)
            await download.wait(limit, whole=False)
            part = await self._start_file(download)
            if self._request.method == "GET" and (part is None or part):
                await self._stream(download, limit, part, noted=not is_package)
        await self._connection.end()

    async def _start_file(self, download: Download) -> range | None:
        """Send the status, and return the range that it promises. Only a verified file is served in parts."""
        headers, size = {"content-type": "application/octet-stream"}, download.total
        if size is not None:
            headers["content-length"] = str(size)
        if download.sha256:
            headers["accept-ranges"] = "bytes"
        if not download.sha256 or (part := self._request.part_of(download.size)) is None:
            await self._connection.start(200, headers)
            return None
        headers["content-length"] = str(len(part))
        headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{size}" if part else f"bytes */{size}"
        await self._connection.start(
            206 if part else 416, headers, "Partial Content" if part else "No Such Range"
        )
        return part

    async def _stream(self, download: Download, limit: SizeLimit, part: range | None, *, noted: bool) -> None:
        """The record comes before the last byte, and also where the guest leaves with a part."""
        try:
            async for chunk in download.chunks(limit, part):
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
        name, version = self._wanted.name or self._wanted.path or self._wanted.archive, self._wanted.version
        self._access.record(Package(registry=self._registry, name=name, version=version, **outcome))


def _batch(pieces: Iterator[bytes]) -> bytes:
    """At least CHUNK, unless it is the last."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= CHUNK:
            break
    return bytes(batch)
