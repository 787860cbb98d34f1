"""The calls of a sandbox that make, list and revoke its preview URLs."""

import re

from ..errors import InvalidRequest
from ..models.links import PREVIEW_ID, PREVIEW_LABEL, NewPreview, Preview, PreviewRequest, preview_id
from ..transport.connections import run_sync
from ..transport.session import ApiSession


def _id_of(url: str) -> str:
    if re.fullmatch(PREVIEW_ID, str(url)):
        return url
    if match := re.match(rf"https?://({PREVIEW_LABEL.pattern})\.", str(url)):
        return preview_id(match[1])
    raise InvalidRequest("url: give a preview URL, or the `id` of one")


class AsyncPreviewCalls:
    _session: ApiSession
    _route: str

    async def url(
        self, port: int, *, expires: float | str = "1h", service: str | None = None, keep_host: bool = False
    ) -> str:
        """A new address at which anyone who has it reaches `port`, over HTTP and WebSockets."""
        asked = {"port": port, "expires": expires, "service": service, "keep_host": keep_host}
        body = PreviewRequest.parse(asked).request_body()
        return (await self._session.fetch(NewPreview, "POST", f"{self._route}/previews", body=body)).url

    async def urls(self) -> list[Preview]:
        """Its preview URLs that have not expired, oldest first. The URLs themselves are not kept."""
        return await self._session.listing(f"{self._route}/previews", "previews", Preview)

    async def revoke_url(self, url: str) -> None:
        """End a preview URL and its open connections. Give the URL, or its `id`."""
        await self._session.call("DELETE", f"{self._route}/previews/{_id_of(url)}")

    async def revoke_urls(self) -> None:
        """End all its preview URLs and their open connections."""
        await self._session.call("DELETE", f"{self._route}/previews")


class PreviewCalls:
    _async: AsyncPreviewCalls

    def url(
        self, port: int, *, expires: float | str = "1h", service: str | None = None, keep_host: bool = False
    ) -> str:
        """A new address at which anyone who has it reaches `port`, over HTTP and WebSockets.

        A visit resumes a frozen sandbox. The guest sees the `Host` `localhost:PORT`, which development
        servers expect; with `keep_host` it sees the URL's own.
        """
        return run_sync(self._async.url(port, expires=expires, service=service, keep_host=keep_host))

    def urls(self) -> list[Preview]:
        """Its preview URLs that have not expired, oldest first. The URLs themselves are not kept."""
        return run_sync(self._async.urls())

    def revoke_url(self, url: str) -> None:
        """End a preview URL and its open connections. Give the URL, or its `id`."""
        run_sync(self._async.revoke_url(url))

    def revoke_urls(self) -> None:
        """End all its preview URLs and their open connections."""
        run_sync(self._async.revoke_urls())
