"""Refuse a body past its limit, or one for which its tenant has no room beside those on their way in.

That is at once where its length is declared, else as soon as it is passed.
"""

import re
import shutil
from pathlib import Path

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandfleet.errors import HostError, RateLimited, TooLarge
from sandfleet.models.spec.units import MIB, format_size
from sandfleet_store.runtime.settings import Settings

from .calls import current
from .large_json import check_values
from .tenant_limits import TenantLoad

_ON_DISK = re.compile(r"/v1/uploads(/.*)?", re.DOTALL)
_RELAYED = re.compile(r"/v1/sandboxes/[^/]+/files")
_RAW = re.compile(r"/v1/sandboxes/[^/]+/(processes|connections)/[^/]+/input")
_SMALL = 64 * 1024  # the number of requests in progress bounds these well enough
_BODIES_IN_MEMORY, _UPLOADS_ON_DISK = 64, 2  # for each tenant, of the largest size
_KEPT_FREE = 1024 * MIB


class _Body:
    """One that is relayed as it arrives, and so takes no room."""

    _too_large = "the upload is larger than the server's limit of {}"

    def __init__(self, load: TenantLoad, limit: int) -> None:
        self._load, self._limit = load, limit
        self.received = 0

    def expect(self, size: int) -> None:
        if size > self._limit * MIB:
            raise TooLarge(self._too_large.format(format_size(self._limit)))

    def add(self, data: bytes, *, last: bool) -> None:
        self.received += len(data)
        self.expect(self.received)

    def release(self) -> None:
        pass


class _Buffered(_Body):
    """One that stays on this server until its request ends, by default in memory."""

    _kind = "requests"
    _too_large = "the request is larger than the server's limit of {}; send bulk data as an input"
    _reserved = 0

    def expect(self, size: int) -> None:
        super().expect(size)
        if size > max(self._reserved, _SMALL) and self._load.max_waiting is not None:
            others = self._load.bytes[self._kind] - self._reserved
            if not self._fits(size, others):
                raise RateLimited(
                    f"tenant {self._load.tenant} has {format_size(-(-others // MIB))} of {self._kind} on "
                    "their way to this server, which has room for no more; ask again when one has ended"
                )
            self._load.bytes[self._kind], self._reserved = others + size, size

    def release(self) -> None:
        self._load.bytes[self._kind] -= self._reserved

    def _fits(self, size: int, others: int) -> bool:
        return size + others <= _BODIES_IN_MEMORY * self._limit * MIB


class _Json(_Buffered):
    def __init__(self, load: TenantLoad, limit: int) -> None:
        super().__init__(load, limit)
        self._pieces: list[bytes] = []

    def add(self, data: bytes, *, last: bool) -> None:
        super().add(data, last=last)
        self._pieces.append(data)
        if last:
            whole, self._pieces = b"".join(self._pieces), []
            check_values(whole)


class _OnDisk(_Buffered):
    _kind, _too_large = "uploads", _Body._too_large

    def __init__(self, load: TenantLoad, limit: int, folder: Path) -> None:
        super().__init__(load, limit)
        self._folder = folder

    def add(self, data: bytes, *, last: bool) -> None:
        self._load.bytes["written"] += len(data)
        super().add(data, last=last)

    def release(self) -> None:
        self._load.bytes["written"] -= self.received
        super().release()

    def _fits(self, size: int, others: int) -> bool:
        """Together they may take half of the disk that would be free without them."""
        existing = next(folder for folder in (self._folder, *self._folder.parents) if folder.exists())
        free = shutil.disk_usage(existing).free + self._load.bytes["written"]
        if size > free - min(free // 2, _KEPT_FREE):
            raise HostError(
                f"the server has too little disk space for this upload: {format_size(free // MIB)} is free"
            )
        return not others or size + others <= min(free // 2, _UPLOADS_ON_DISK * self._limit * MIB)


class LimitBody:
    """The patterns match the paths whose bodies are not JSON."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        relayed: re.Pattern[str] = _RELAYED,
        on_disk: re.Pattern[str] = _ON_DISK,
    ) -> None:
        self._app, self._settings, self._relayed, self._on_disk = app, settings, relayed, on_disk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body(scope["path"], current.get().load)

        async def counting() -> Message:
            message = await receive()
            body.add(message.get("body", b""), last=not message.get("more_body"))
            return message

        try:
            body.expect(int(Request(scope).headers.get("content-length", 0)))
            await self._app(scope, counting, send)
        finally:
            body.release()

    def _body(self, path: str, load: TenantLoad) -> _Body:
        settings = self._settings
        if self._on_disk.fullmatch(path):
            return _OnDisk(load, settings.max_upload, settings.home)
        if self._relayed.fullmatch(path):
            return _Body(load, settings.max_upload)
        return (_Buffered if _RAW.fullmatch(path) else _Json)(load, settings.max_body)
