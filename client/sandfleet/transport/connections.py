"""The two ways in which the SDK does I/O.

Its logic is written once, as coroutines. Under `AsyncTransport` they run on the caller's event loop.
`BlockingTransport` never suspends, so `run_sync` can run the same coroutines with no loop and no thread.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from typing import IO, Any, Protocol, TypeVar, cast

import httpx

T = TypeVar("T")
_CHUNK = 1024 * 1024
_POOL_SIZE = 32
_STARTED_AT_ONCE = 8


class Transport(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response:
        """Return at the response's head. The caller reads and closes it through this transport."""

    def body(self, response: httpx.Response) -> AsyncGenerator[bytes, None]: ...
    def content(self, file: IO[bytes]) -> Iterator[bytes] | AsyncIterator[bytes]: ...
    async def release(self, response: httpx.Response) -> None: ...
    async def blocking(self, work: Callable[[], T]) -> T: ...
    async def sleep(self, seconds: float) -> None: ...
    async def close(self) -> None: ...


MakeTransport = Callable[[str | None, dict[str, Any]], Transport]


class BlockingTransport:
    def __init__(self, socket: str | None, options: dict[str, Any]) -> None:
        transport = httpx.HTTPTransport(uds=socket, **options) if socket else None
        self._http = httpx.Client(transport=transport, trust_env=not socket, **options)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request, stream=True)

    async def body(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        for chunk in response.iter_bytes():
            yield chunk

    def content(self, file: IO[bytes]) -> Iterator[bytes]:
        return iter(lambda: file.read(_CHUNK), b"")

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def blocking(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._http.close()


class _ConnectionPool:
    """httpx looks at all connections of a pool for each request, so thousands of waits need many pools."""

    def __init__(
        self, socket: str | None, options: dict[str, Any], transport: httpx.AsyncBaseTransport | None
    ) -> None:
        if socket and not transport:
            transport = httpx.AsyncHTTPTransport(uds=socket, **options)
        self.http = httpx.AsyncClient(transport=transport, trust_env=not transport, **options)
        self._sending = 0
        self._responses: list[httpx.Response] = []

    def has_room(self) -> bool:
        self._responses = [response for response in self._responses if not response.is_closed]
        return self._sending + len(self._responses) < _POOL_SIZE

    async def send(self, request: httpx.Request) -> httpx.Response:
        self._sending += 1
        try:
            self._responses.append(response := await self.http.send(request, stream=True))
        finally:
            self._sending -= 1
        return response


class AsyncTransport:
    def __init__(
        self, socket: str | None, options: dict[str, Any], over: httpx.AsyncBaseTransport | None = None
    ) -> None:
        import asyncio

        self._starting = asyncio.Semaphore(_STARTED_AT_ONCE)
        self._arguments = socket, options, over
        self._pools = [_ConnectionPool(*self._arguments)]

    async def send(self, request: httpx.Request) -> httpx.Response:
        # Thousands that start in one round of the loop would keep each other waiting until all time out.
        async with self._starting:
            await self.sleep(0)
        if not (pool := next(filter(_ConnectionPool.has_room, self._pools), None)):
            self._pools.append(pool := _ConnectionPool(*self._arguments))
        return await pool.send(request)

    async def body(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        async for chunk in response.aiter_bytes():
            yield chunk

    async def content(self, file: IO[bytes]) -> AsyncIterator[bytes]:
        while chunk := await self.blocking(lambda: file.read(_CHUNK)):
            yield chunk

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def blocking(self, work: Callable[[], T]) -> T:
        import asyncio  # here, since a blocking client starts faster without it

        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)

    async def close(self) -> None:
        for pool in self._pools:
            await pool.http.aclose()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine of the SDK over a `BlockingTransport`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    coroutine.close()
    raise RuntimeError("the SDK suspended under a blocking transport")


def iter_sync(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield run_sync(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        run_sync(items.aclose())
