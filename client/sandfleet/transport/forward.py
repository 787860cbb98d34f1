"""A local TCP port whose connections lead, through the server, to a port of a sandbox."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass

from ..errors import HostError, InvalidRequest, SandfleetError, Undelivered
from ..models.guest.processes import ConnectionSpec
from . import streams
from .connections import AsyncTransport
from .session import ApiSession

OnError = Callable[[SandfleetError], object]


@dataclass(frozen=True)
class Forward:
    """The local address of a forwarded port."""

    host: str
    port: int

    @property
    def url(self) -> str:
        """For a port that speaks HTTP."""
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


@asynccontextmanager
async def forwarding(
    session: ApiSession,
    sandbox_route: str,
    port: int,
    service: str | None,
    local: Forward,
    on_error: OnError | None,
) -> AsyncIterator[Forward]:
    """It has connections of its own to the server, so that a blocking client can run it in a thread."""
    ConnectionSpec.parse({"port": port, "service": service})
    if not 0 <= local.port <= 65535:
        raise InvalidRequest("the local port must be from 0, for any, to 65535")
    tasks: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        spec = ConnectionSpec(port=port, service=service)
        connection = _ForwardedConnection(session, sandbox_route, spec, reader, writer)
        task = asyncio.create_task(connection.serve(on_error))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    session = session.with_transport(AsyncTransport)
    try:
        server = await asyncio.start_server(accept, local.host, local.port, limit=streams.INPUT_CHUNK)
    except OSError as error:
        raise HostError(f"cannot listen on {local.host}:{local.port}: {error.strerror}") from None
    try:
        yield Forward(*server.sockets[0].getsockname()[:2])
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await session.transport.close()


class _ForwardedConnection:
    def __init__(
        self,
        session: ApiSession,
        sandbox_route: str,
        spec: ConnectionSpec,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._session, self._spec, self._reader, self._writer = session, spec, reader, writer
        self._all = f"{sandbox_route}/connections"
        self._route = f"{self._all}/{spec.id}"

    async def serve(self, on_error: OnError | None) -> None:
        try:
            await self._session.call("POST", self._all, body=self._spec.model_dump(exclude_none=True))
            async with asyncio.TaskGroup() as group:
                group.create_task(self._inwards())
                group.create_task(self._outwards())
            self._writer.close()
        except* SandfleetError as errors:
            if on_error and isinstance(first := errors.exceptions[0], SandfleetError):
                on_error(first)
        except* OSError:
            pass  # either end reset it
        finally:
            if not self._writer.is_closing():
                self._writer.transport.abort()
            await self._release()

    async def _release(self) -> None:
        """Even when the forward is closing: an open connection would keep the sandbox awake."""
        request = asyncio.create_task(self._session.call("DELETE", self._route, deadline=0))
        with suppress(SandfleetError):
            try:
                await asyncio.shield(request)
            finally:
                await request

    async def _inwards(self) -> None:
        input = streams.InputWriter(self._session, f"{self._route}/input")
        while data := await self._reader.read(streams.INPUT_CHUNK):
            if not await input.send(data):
                return
        await input.send(b"", close=True)

    async def _outwards(self) -> None:
        output = streams.OutputReader(self._session, f"{self._route}/output")
        async with aclosing(output.read(follow=True)) as chunks:
            async for chunk in chunks:
                if chunk.stream == "notice":  # a stream with a gap must not pass for a whole one
                    raise Undelivered(
                        f"the connection to port {self._spec.port} broke: {chunk.data.decode()}"
                    )
                self._writer.write(chunk.data)
                await self._writer.drain()
        if output.end and output.end.get("error"):
            raise ConnectionResetError(output.end["error"])
        self._writer.write_eof()
