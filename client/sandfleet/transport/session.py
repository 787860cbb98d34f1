"""Requests to one server: address, token, errors, and retries while it is unreachable."""

import copy
import json
import math
import random
import re
import secrets
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import httpx
from pydantic import BaseModel

from ..errors import BY_CODE, InvalidRequest, NotFound, Pending, RateLimited, SandfleetError, Unavailable
from ..models.local import config, embedded
from ..models.spec.validation import RequestModel
from .connections import MakeTransport
from .tracing import submit_headers, trace_headers

Model = TypeVar("Model", bound=BaseModel)

LONG_POLL = 25.0
# The server remembers a request id for 15 minutes, and a later retry could double the job.
_SUBMIT_WINDOW = 600.0
_GATEWAY_ERRORS = {502, 503, 504}
# A server speaks at least every 30 s, in a wait as in a log stream.
_TIMEOUT = httpx.Timeout(60.0, connect=5.0, pool=None)
# It answers an upload only once the object store has all of it, and `usage` once it has read every row.
_LONG_TIMEOUT = httpx.Timeout(60.0, connect=5.0, read=3600.0, pool=None)
_SLOW_PATHS = ("/v1/uploads", "/v1/usage")
# A server that never answered is more likely a wrong address than a restart.
_FIRST_CONTACT = 10.0
# A refused tether holds its job for 30 s, so the pauses between refused calls stay well below that.
_LONGEST_BACKOFF = 8.0
# A refused call goes on past its deadline, or a busy tenant could not tidy up after an interrupt.
_OVERTIME = 30.0


class Retries:
    """Pauses between tries of one operation, until the outage has outlasted the session's patience."""

    def __init__(self, session: "ApiSession", deadline: float = math.inf) -> None:
        self._session = session
        self._deadline = deadline
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._pause = 0.05
        self._backoff = 0.0
        self._overdue_since = math.inf

    async def after(self, error: Unavailable | Pending) -> None:
        if isinstance(error, RateLimited):
            return await self._back_off(error)
        now, patience = time.monotonic(), self._session.patience
        if isinstance(error, Pending):  # the server is well, and has done the waiting
            self.reset()
            patience = math.inf
        self._since = self._since or now
        if now >= min(self._since + patience, self._deadline):
            raise error
        await self._session.transport.sleep(self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, 2.0)
        return None

    async def _back_off(self, error: RateLimited) -> None:
        """The server is well, so this uses up no patience."""
        self._since, now = None, time.monotonic()
        advised = error.retry_after or 1.0
        self._backoff = min(max(self._backoff * 1.5, 2 * advised), max(_LONGEST_BACKOFF, advised))
        pause = random.uniform(advised, self._backoff)
        if now < self._deadline:
            pause = min(pause, self._deadline - now)
        else:
            self._overdue_since = min(self._overdue_since, now)
            if now - self._overdue_since >= _OVERTIME:
                raise error
        await self._session.transport.sleep(pause)


class ApiSession:
    def __init__(
        self,
        make_transport: MakeTransport,
        url: str | None,
        token: str | None,
        ca_file: str | Path | None,
        patience: float,
        untrusted: str | None = None,
    ) -> None:
        self.untrusted = untrusted
        url = url or config.setting("url")
        self._home = None if url else config.home()
        self._base = _base_url(url) if url else "http://embedded"
        self._name = f"the server at {self._base}" if url else "the embedded fleet"
        self._headers = _authorization(token or config.setting("token")) if url else {}
        self._patience = patience
        self._answered = False
        self._upload_limit: int | None = None
        socket = None
        if self._home:
            embedded.make_private_folder(embedded.socket_folder(self._home))
            socket = str(embedded.api_socket(self._home))
        # Every wait holds a connection, so a cap on them would let waits starve submits. Idle ones are
        # dropped before the server would drop them.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=20)
        self._transport_arguments = socket, {"verify": _trust(self._base, ca_file), "limits": limits}
        self.transport = make_transport(*self._transport_arguments)

    def with_transport(self, make_transport: MakeTransport) -> Self:
        """The same server and token, over connections of its own."""
        twin = copy.copy(self)
        twin.transport = make_transport(*self._transport_arguments)
        return twin

    @property
    def patience(self) -> float:
        return self._patience if self._answered else min(self._patience, _FIRST_CONTACT)

    async def call(self, method: str, path: str, *, deadline: float = math.inf, **request: Any) -> Any:
        """Make a request that is safe to repeat, and return its JSON."""
        retries = Retries(self, deadline)
        while True:
            try:
                async with aclosing(self.stream(method, path, **request)) as body:
                    text = b"".join([chunk async for chunk in body])
                return json.loads(text) if text else None
            except (Unavailable, Pending) as error:
                await retries.after(error)
                if wait := (request.get("params") or {}).get("wait"):  # a long poll still ends on time
                    left = round(min(max(deadline - time.monotonic(), 0), wait), 3)
                    request["params"] = {**request["params"], "wait": left}
            except UnicodeEncodeError:  # as from a file's name or an argument in another encoding
                raise InvalidRequest("an argument holds text that is not valid UTF-8") from None
            except ValueError:
                raise SandfleetError(f"{self._name} did not answer in JSON; is it Sandfleet?") from None

    async def fetch(self, model: type[Model], method: str, path: str, **request: Any) -> Model:
        return model.model_validate(await self.call(method, path, **request))

    async def create(
        self, path: str, request: RequestModel, headers: Mapping[str, str] = {}, deadline: float = math.inf
    ) -> Any:
        """A POST that carries a request id, so that a retry makes no second object."""
        headers = {"sandfleet-request-id": secrets.token_hex(16), **headers}
        return await self.call("POST", path, body=request.request_body(), headers=headers, deadline=deadline)

    async def submit(self, path: str, request: RequestModel, traceparent: str | None = None) -> str:
        """Queue a job or a build, and return its id."""
        headers = submit_headers(traceparent)
        return str((await self.create(path, request, headers, deadline_after(_SUBMIT_WINDOW)))["id"])

    async def ping(self) -> None:
        """Return once the server answers and accepts the token."""
        self._upload_limit = (await self.call("GET", "/v1/limits"))["upload"]

    async def upload_limit(self) -> int:
        while self._upload_limit is None:
            await self.ping()
        return self._upload_limit

    async def pages(
        self, kind: str, model: type[Model], limit: int | None, **params: Any
    ) -> AsyncGenerator[Model, None]:
        """The entries of the listing of `jobs`, `batches`, `sandboxes`, `snapshots` or `volumes`."""
        cursor, left = None, math.inf if limit is None else limit
        while left > 0:
            paging = {"limit": min(left, 100), "cursor": cursor}
            page = await self.call("GET", f"/v1/{kind}", params={**params, **paging})
            for entry in page[kind]:
                yield model.model_validate(entry)
            if (cursor := page.get("next")) is None:
                return
            left -= len(page[kind])

    async def listing(self, path: str, field: str, model: type[Model], **params: Any) -> list[Model]:
        """All pages of a listing that takes no `limit`."""
        page = await self.call("GET", path, params=params)
        entries: list[Any] = page[field]
        while cursor := page.get("next"):
            page = await self.call("GET", path, params={**params, "cursor": cursor})
            entries += page[field]
        return [model.model_validate(entry) for entry in entries]

    async def lines(
        self, path: str, params: Mapping[str, Any], *, method: str = "GET", body: object = None
    ) -> AsyncGenerator[bytes, None]:
        """The whole lines of one answer."""
        rest = b""
        async with aclosing(self.stream(method, path, params=params, body=body)) as chunks:
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line

    async def stream(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        body: object = None,
        file: IO[bytes] | None = None,
        content: bytes | Iterable[bytes] | AsyncIterable[bytes] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Make one request and yield its body. A lost connection is `Unavailable`."""
        if file:
            file.seek(0)
        headers = headers or {}
        trace = {} if "traceparent" in headers else trace_headers()
        request = httpx.Request(
            method,
            self._base + path,
            params={name: value for name, value in (params or {}).items() if value is not None},
            headers={**self._headers, **trace, **headers},
            json=body,
            content=self.transport.content(file) if file else content,
            extensions={"timeout": (_LONG_TIMEOUT if file or path in _SLOW_PATHS else _TIMEOUT).as_dict()},
        )
        try:
            response = await self._send(request)
            try:
                async with aclosing(self.transport.body(response)) as chunks:
                    if not response.is_success:
                        raise self._problem(response, b"".join([chunk async for chunk in chunks]))
                    async for chunk in chunks:
                        yield chunk
            finally:
                await self.transport.release(response)
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SandfleetError(f"cannot trust {self._name}: {error}; see SANDFLEET_CA_FILE") from None
            raise Unavailable(f"cannot reach {self._name}: {str(error) or type(error).__name__}") from None

    async def send_once(self, method: str, target: str, body: bytes) -> httpx.Response:
        """Send a raw request with our token, and no retry. This does not start the embedded fleet."""
        headers = {**self._headers, "content-type": "application/json"}
        limits = {"timeout": _TIMEOUT.as_dict()}
        request = httpx.Request(method, self._base + target, headers=headers, content=body, extensions=limits)
        try:
            return await self.transport.send(request)
        except httpx.TransportError as error:
            cause = "`sandfleet up` or the next job starts it" if self._home else str(error) or "it is silent"
            raise Unavailable(f"cannot reach {self._name}: {cause}") from None

    async def _send(self, request: httpx.Request) -> httpx.Response:
        try:
            response = await self.transport.send(request)
        except httpx.ConnectError:
            if (home := self._home) is None:
                raise
            await self.transport.blocking(lambda: embedded.start(home))
            response = await self.transport.send(request)
        self._answered = True
        return response

    def _problem(self, response: httpx.Response, body: bytes) -> SandfleetError:
        fallback = Unavailable if response.status_code in _GATEWAY_ERRORS else SandfleetError
        try:
            problem = json.loads(body)
            kind, detail = BY_CODE.get(problem["code"], fallback), problem["detail"]
            subcode = problem.get("subcode")
        except (ValueError, KeyError, TypeError):
            kind, detail = fallback, f"{self._name} answered {response.status_code} {response.reason_phrase}"
            subcode = None
        advice = response.headers.get("retry-after", "")
        return kind(detail, retry_after=float(advice) if advice.isdecimal() else None).with_subcode(subcode)


def deadline_after(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def route_of(kind: str, collection: str, id: str) -> str:
    """An id that could change the route's meaning belongs to nothing."""
    if not isinstance(id, str) or not re.fullmatch(r"[\w-]{1,64}", id, re.ASCII):
        raise NotFound(f"no {kind} has the id {id!r:.80}")
    return f"/v1/{collection}/{id}"


def _base_url(url: str) -> str:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise InvalidRequest(f"the server's URL is not valid: {error}") from None
    if parsed.userinfo:
        raise InvalidRequest("the server's URL must not hold a password; give the token as SANDFLEET_TOKEN")
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidRequest(f"the server's URL {url!r} must start with http:// or https://")
    return str(parsed).rstrip("/")


def _authorization(token: str | None) -> dict[str, str]:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("the token has characters that no token has; copy it again")
    return {"authorization": f"Bearer {token}"} if token else {}


def _trust(base: str, ca_file: str | Path | None) -> ssl.SSLContext:
    if not base.startswith("https:"):
        # Trusts nobody, and spares plain HTTP the time that loading the system's certificates takes.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca_file = ca_file or config.setting("ca_file")
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
    except OSError as error:
        raise InvalidRequest(f"cannot load certificates from {ca_file}: {error}") from None
