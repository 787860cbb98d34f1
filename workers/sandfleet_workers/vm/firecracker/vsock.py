"""One byte stream to the agent, over vsock connections that come and go. The link resends what they lose."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from sandfleet_store.runtime.aio import stop
from sandfleet_templates.agent.link import MAX_PAYLOAD
from sandfleet_templates.agent.ports import VSOCK_PORT

_CHUNK = 256 * 1024
_RECONNECT_AFTER = 0.02


class VsockRelay:
    """The host always opens the connection, so there is nothing that a guest's command could connect to."""

    def __init__(self) -> None:
        self.channel, self._inner = socket.socketpair()
        self._inner.setblocking(False)
        self.from_guest = self.to_guest = 0  # bytes
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._was_used = False

    def open(self, connect: Callable[[], socket.socket]) -> None:
        """Connect until the agent answers, and again whenever the connection ends."""
        self._task = self._task or asyncio.create_task(self._reconnect_forever(connect))

    async def disconnect(self) -> None:
        if task := self._task:
            self._task = None
            await stop(task)

    async def close(self) -> None:
        await self.disconnect()
        self._inner.close()

    async def _reconnect_forever(self, connect: Callable[[], socket.socket]) -> None:
        while True:
            with contextlib.suppress(OSError), connect() as connection:
                await self._loop.sock_sendall(connection, b"CONNECT %d\n" % VSOCK_PORT)
                # The link skips this "OK" with its port, like all that is no frame.
                if greeting := await self._loop.sock_recv(connection, _CHUNK):
                    # The host may be waiting for the rest of a frame that was cut: fill that up first.
                    filling, self._was_used = bytes(MAX_PAYLOAD if self._was_used else 0), True
                    await self._loop.sock_sendall(self._inner, filling + greeting)
                    await self._relay(connection)
            await asyncio.sleep(_RECONNECT_AFTER)

    async def _relay(self, connection: socket.socket) -> None:
        downward = asyncio.create_task(self._send(connection))
        try:
            while data := await self._loop.sock_recv(connection, _CHUNK):
                self.from_guest += len(data)
                await self._loop.sock_sendall(self._inner, data)
                await asyncio.sleep(0)  # those two yield only if they must wait
        finally:
            await stop(downward)

    async def _send(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := await self._loop.sock_recv(self._inner, _CHUNK):
                await self._loop.sock_sendall(connection, data)
                self.to_guest += len(data)
