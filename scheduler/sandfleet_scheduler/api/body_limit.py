"""Refuse a body past its limit: at once where its length is declared, else as soon as it is passed."""

import re

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandfleet._errors import TooLarge
from sandfleet._units import MIB, format_size
from sandfleet_store.settings import Settings

_UPLOADS = re.compile(r"/v1/(uploads/|sandboxes/[^/]+/files$)")


class LimitBody:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _UPLOADS.match(scope["path"])
        limit = self._settings.max_upload if upload else self._settings.max_body
        received = 0

        def check(size: int) -> None:
            if size > limit * MIB:
                what, advice = ("upload", "") if upload else ("request", "; send bulk data as an input")
                raise TooLarge(
                    f"the {what} is larger than the server's limit of {format_size(limit)}{advice}"
                )

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check(received)
            return message

        check(int(Request(scope).headers.get("content-length", 0)))
        await self._app(scope, counting, send)
