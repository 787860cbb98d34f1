"""A client of Firecracker's API, on one connection."""

import asyncio
import contextlib
import json
import socket

import h11

from sandfleet_workers.guest.errors import printable
from sandfleet_workers.vm.driver import VmFault, wait_for_vmm
from sandfleet_workers.vm.firecracker.requests import ApiRequest

_LONGEST_ANSWER = 1 << 16


class ApiClosed(VmFault):
    """Firecracker closed the socket, which means that it is ending."""


class ApiRefused(VmFault):
    pass


class ApiClient:
    """Sends one request at a time, and completes each even if its caller is cancelled."""

    def __init__(self, connection: socket.socket, deadline_scale: float) -> None:
        self._socket = connection
        self._scale = deadline_scale
        self._turn = asyncio.Lock()
        self._exchanges: set[asyncio.Task[None]] = set()

    async def call(self, request: ApiRequest, *, slowness: float = 1, **numbers: int) -> None:
        goal = request.name.lower().replace("_", " ")
        try:
            message = ApiRequest[request.name].encode(**numbers)  # so only a real member is ever sent
        except ValueError as error:
            raise VmFault(f"Firecracker cannot {goal}: {error}") from None
        exchange = asyncio.create_task(self._exchange(message, goal))
        self._exchanges.add(exchange)
        exchange.add_done_callback(self._forget)
        await wait_for_vmm(exchange, f"Firecracker did not {goal}", self._scale * slowness)
        exchange.result()

    def disconnect(self) -> None:
        """Fail every call, now and later, with ApiClosed."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.disconnect()
        while self._exchanges:
            await asyncio.wait(self._exchanges)
        self._socket.close()

    def _forget(self, exchange: "asyncio.Task[None]") -> None:
        self._exchanges.discard(exchange)
        if not exchange.cancelled():
            exchange.exception()

    async def _exchange(self, message: bytes, goal: str) -> None:
        async with self._turn:
            try:
                await asyncio.get_running_loop().sock_sendall(self._socket, message)
                status, body = await self._answer()
            except (OSError, EOFError):
                raise ApiClosed(f"Firecracker ended before it could {goal}") from None
            except h11.ProtocolError as error:
                raise VmFault(f"Firecracker's answer is not valid: {printable(str(error))}") from None
        if status >= 300:
            raise ApiRefused(f"Firecracker could not {goal}: {_fault_message(body)}")

    async def _answer(self) -> tuple[int, bytes]:
        parser = h11.Connection(h11.CLIENT)
        status, body, received = 0, b"", 0
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
            elif received > _LONGEST_ANSWER:
                raise h11.RemoteProtocolError("it is too long")
            elif event is h11.NEED_DATA:
                if not (data := await asyncio.get_running_loop().sock_recv(self._socket, 4096)):
                    raise EOFError
                received += len(data)
                parser.receive_data(data)
        return status, body


def _fault_message(body: bytes) -> str:
    try:
        return printable(str(json.loads(body)["fault_message"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        return printable(body.decode(errors="replace"))
