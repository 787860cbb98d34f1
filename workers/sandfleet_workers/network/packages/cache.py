"""The way of a guest's request: its path, the tenant's rules, the upstream's index, and then the file."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog

from sandfleet.models.network import PackageRules
from sandfleet.models.results import Package
from sandfleet.models.units import MIB
from sandfleet_store.runtime.settings import Settings

from ..address_discovery import Survey
from .downloads import File, Limit, Transfer
from .errors import Denied, Failure, Missing, Unavailable
from .file_cache import CHUNK, Store
from .guest_config import APT, PYPI
from .guest_http import Connection, Gone, Request
from .registries import apt, npm, pypi
from .registries.common import Page, Shared, Wanted
from .rules import Ruling
from .tasks import off_loop

log = structlog.get_logger()

# Only before its status is sent can a refusal say why. Most files are whole and verified by then.
HOLD_STATUS = 3.0


class PackageCache:
    """One for each worker. It touches neither disk nor network before the first request."""

    def __init__(self, settings: Settings, folder: Path, survey: Survey) -> None:
        self._shared = Shared(settings, Store(folder, settings.package_cache * MIB), survey)
        self._loaded = False

    async def serve(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        registries: Collection[str],
        rules: PackageRules,
        record: Callable[[Package], None],
        private: Collection[str] = (),
    ) -> None:
        """Answer one guest connection to its end, and close it.

        `private` are the registries that the guest may read with this host's login.
        """
        connection = Connection(reader, writer)
        try:
            while request := await connection.next_request():
                exchange = _Exchange(self._shared, connection, request, rules, record, private)
                await self._answer(exchange, registries)
        except Gone:
            pass
        finally:
            writer.close()

    async def close(self) -> None:
        await self._shared.close()

    async def _answer(self, exchange: "_Exchange", registries: Collection[str]) -> None:
        try:
            if not self._loaded:
                await self._shared.flights.join("load", self._load)
            await exchange.run(registries)
        except Failure as error:
            await exchange.refuse(error)
        except OSError as error:
            log.warning("package cache failed", cause=str(error))
            await exchange.refuse(Unavailable(f"the worker's cache cannot use its disk: {error.strerror}"))

    async def _load(self) -> None:
        await off_loop(self._shared.store.load)
        self._loaded = True


class _Exchange:
    """One request and its answer."""

    def __init__(
        self,
        shared: Shared,
        connection: Connection,
        request: Request,
        rules: PackageRules,
        record: Callable[[Package], None],
        private: Collection[str],
    ) -> None:
        self._shared = shared
        self._connection = connection
        self._request = request
        self._rules = rules
        self._record = record
        self._private = private
        self._registry = ""
        self._wanted = Wanted(None)

    async def run(self, registries: Collection[str]) -> None:
        if self._request.method not in ("GET", "HEAD"):
            await self._connection.refuse(405, "the package cache is read-only")
            return
        self._registry, self._wanted = route(self._request.path)
        if self._registry not in registries:
            raise Denied(f"{self._registry} is not among this VM's network.packages")
        found = await self._find()
        await (self._send_page(found) if isinstance(found, Page) else self._send_file(found))

    async def refuse(self, error: Failure) -> None:
        if isinstance(error, Denied):
            self._note(denied=str(error))
        if self._connection.answering:
            raise Gone  # all that can be done is to leave the answer unfinished
        is_index = self._registry == "pypi" and not self._wanted.file
        if is_index and self._request.from_pip and not isinstance(error, Missing):
            await self._connection.refuse_index_to_pip(str(error))
        else:
            await self._connection.refuse(error.status, str(error))

    async def _find(self) -> Page | File:
        wanted, granted = self._wanted, self._registry in self._private
        if wanted.name is None:
            return await apt.answer(self._shared, wanted, granted=granted)
        ruling = Ruling.of(self._rules, self._registry, wanted.name)
        ruling.check(wanted.version)  # first, so that the upstream never hears of a refused name
        if self._registry == "pypi":
            return await pypi.answer(self._shared, wanted, ruling, granted=granted)
        if self._registry == "npm":
            return await npm.answer(self._shared, wanted, ruling, self._request.origin, granted=granted)
        found = await apt.answer(self._shared, wanted, granted=granted)
        assert isinstance(found, File)
        self._wanted = wanted._replace(version=found.version)  # a file's name lacks the epoch
        ruling.check(found.version)
        return found

    async def _send_page(self, page: Page) -> None:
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

    async def _send_file(self, file: File) -> None:
        is_package = file.version is not None  # and not a list, or a wheel's metadata
        limit = self._shared.downloads.limit
        if is_package and self._rules.max_size and self._rules.max_size * MIB < limit.size:
            limit = Limit(self._rules.max_size * MIB, "the tenant's max_size")
        limit.check(file.size)
        headers = {"content-type": "application/octet-stream"}
        async with self._shared.downloads.open(file) as transfer:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_STATUS):
                    await transfer.wait(limit, whole=True)
            await transfer.wait(limit, whole=False)
            if transfer.total is not None:
                headers["content-length"] = str(transfer.total)
            await self._connection.start(200, headers)
            if self._request.method == "GET":
                await self._stream(transfer, limit, noted=not is_package)
        await self._connection.end()

    async def _stream(self, transfer: Transfer, limit: Limit, *, noted: bool) -> None:
        """The record comes before the last byte, and also where the guest leaves with a part."""
        try:
            async for chunk in transfer.chunks(limit):
                if transfer.sha256 and not noted:
                    noted = True
                    self._note(sha256=transfer.sha256, size=transfer.size)
                await self._connection.write(chunk)
        except Denied:
            noted = True  # as a refusal
            raise
        finally:
            if not noted:
                self._note(sha256=transfer.sha256, size=transfer.total)

    def _note(self, *, sha256: str | None = None, size: int | None = None, denied: str | None = None) -> None:
        name, version = self._wanted.name or self._wanted.archive, self._wanted.version
        self._record(
            Package(
                registry=self._registry, name=name, version=version, sha256=sha256, size=size, denied=denied
            )
        )


def route(path: str) -> tuple[str, Wanted]:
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
