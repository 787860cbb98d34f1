"""A TCP connection to a port on a guest's loopback."""

from collections.abc import AsyncIterator

from sandfleet_templates.agent import messages
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError


class GuestConnection:
    """Each direction ends by itself. Whoever opened the connection must `close` it."""

    def __init__(self, call: GuestCall) -> None:
        self.number = call.number
        self._call = call
        self._drained = False

    @classmethod
    async def opened(cls, call: GuestCall) -> "GuestConnection":
        try:
            if await call.receive() != (messages.OPENED, b""):
                raise call.violated("it neither opened nor refused a connection")
        except BaseException:
            call.close()
            raise
        return cls(call)

    async def write(self, data: bytes) -> None:
        """Wait while the peer is behind with reading. Raise GuestError once it is known to be gone."""
        if await self._call.write(data) < len(data):
            raise GuestError("the connection was closed in the guest")

    def close_input(self) -> None:
        self._call.end_input()

    async def output(self) -> AsyncIterator[bytes]:
        """Yield what the peer sends until it closes its side. A reset raises GuestError."""
        while not self._drained:
            kind, data = await self._call.receive() or (None, b"")
            if kind == messages.DATA and data:
                yield data
            elif kind == messages.CLOSED:
                self._drained = True
            else:
                raise self._call.violated("it sent something else as a connection's data")

    def close(self) -> None:
        """What has been written is still delivered if `close_input` came first."""
        self._call.close()
