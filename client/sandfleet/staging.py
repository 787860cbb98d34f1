"""The clients' calls for a program that puts a request together in steps: uploads and drafts."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from json import loads
from typing import Any

from .errors import InvalidRequest, NotFound
from .models.spec.fields import DRAFT_NAME, SHA256
from .models.spec.inputs import UPLOAD
from .transport.connections import AsyncTransport, run_sync
from .transport.session import ApiSession

_Data = bytes | Iterable[bytes] | AsyncIterable[bytes]


def _draft_route(name: str) -> str:
    if not re.fullmatch(DRAFT_NAME, name):
        raise InvalidRequest(
            f"{name!r:.80} is not a draft's name: use up to 200 of a-z, 0-9, '.', '_' and '-'"
        )
    return f"/v1/drafts/{name}"


class AsyncStagingCalls:
    _session: ApiSession

    async def upload(self, data: _Data, *, size: int | None = None) -> str:
        """Store bytes, and return the `source` by which a request names them.

        A stream is sent once, with no retry. With its `size`, one that is too large is refused at once.
        """
        if isinstance(data, bytes):
            return str((await self._session.call("POST", "/v1/uploads", content=data))["source"])
        if isinstance(data, AsyncIterable) != isinstance(self._session.transport, AsyncTransport):
            raise InvalidRequest(
                "data: `Client` takes bytes or an iterable, and `AsyncClient` bytes or an async one"
            )
        headers = {} if size is None else {"content-length": str(size)}
        async with aclosing(
            self._session.stream("POST", "/v1/uploads", headers=headers, content=data)
        ) as body:
            return str(loads(b"".join([chunk async for chunk in body]))["source"])

    async def has_upload(self, source: str) -> bool:
        """Whether the server still has it. Asking starts its `keep_uploads` again."""
        if not re.fullmatch(UPLOAD + SHA256, source):
            raise InvalidRequest(f"{source!r:.100} is not the source of an upload")
        try:
            await self._session.call("GET", f"/v1/uploads/{source.removeprefix(UPLOAD)}")
        except NotFound:
            return False
        return True

    async def save_draft(self, name: str, content: Mapping[str, Any]) -> None:
        """Keep up to 16 KiB of JSON on the server for `keep_uploads`. Only this token can read it."""
        await self._session.call("PUT", _draft_route(name), body={"content": dict(content)})

    async def draft(self, name: str) -> dict[str, Any] | None:
        """What this token has last saved under the name, unless that has expired."""
        try:
            return dict((await self._session.call("GET", _draft_route(name)))["content"])
        except NotFound:
            return None


class StagingCalls:
    _async: AsyncStagingCalls

    def upload(self, data: _Data, *, size: int | None = None) -> str:
        """Store bytes, and return the `source` by which a request names them.

        A stream is sent once, with no retry. With its `size`, one that is too large is refused at once.
        """
        return run_sync(self._async.upload(data, size=size))

    def has_upload(self, source: str) -> bool:
        """Whether the server still has it. Asking starts its `keep_uploads` again."""
        return run_sync(self._async.has_upload(source))

    def save_draft(self, name: str, content: Mapping[str, Any]) -> None:
        """Keep up to 16 KiB of JSON on the server for `keep_uploads`. Only this token can read it."""
        run_sync(self._async.save_draft(name, content))

    def draft(self, name: str) -> dict[str, Any] | None:
        """What this token has last saved under the name, unless that has expired."""
        return run_sync(self._async.draft(name))
