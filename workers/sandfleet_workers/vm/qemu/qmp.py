"""A client of QEMU's machine protocol, on one end of a socket pair."""

import asyncio
import contextlib
import json
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from sandfleet_workers.vm.driver import VmFault, wait_for_vmm

_LONGEST_LINE = 4 << 20


class QmpClosed(VmFault):
    """QEMU closed the socket, which means that it is ending."""


class Qmp:
    """QEMU answers in order, so commands need no ids, and may be sent without waiting for earlier ones."""

    def __init__(
        self,
        sock: socket.socket,
        on_event: Callable[[str, dict[str, Any]], None],
        deadline_scale: float,
        stalled: Callable[[], float] = float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._on_event = on_event
        self._scale, self._stalled = deadline_scale, stalled
        self._answers: deque[asyncio.Future[dict[str, Any] | None]] = deque()
        self._partial = b""
        self._closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock, self._read)
        self.send("qmp_capabilities")

    def send(
        self, command: str, arguments: object = None, fd: int | None = None
    ) -> asyncio.Future[dict[str, Any] | None]:
        """Return a future for the answer, which is None if QEMU closes the socket first."""
        answer = self._loop.create_future()
        self._answers.append(answer)
        line = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        try:
            if fd is None:
                self._socket.sendall(line, socket.MSG_NOSIGNAL)  # a few short commands never fill the buffer
            else:
                socket.send_fds(self._socket, [line], [fd], socket.MSG_NOSIGNAL)
        except OSError:
            self.close()
        return answer

    async def call(self, command: str, arguments: object = None) -> Any:
        pending = self.send(command, arguments)
        await wait_for_vmm(pending, f"QEMU did not answer {command}", self._scale, self._stalled)
        if (answer := pending.result()) is None:
            raise QmpClosed(f"QEMU ended before it answered {command}")
        if "error" in answer:
            raise VmFault(f"QEMU refused {command}: {answer['error']['desc']}")
        return answer["return"]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._socket)
            self._socket.close()
        while self._answers:
            self._answers.popleft().set_result(None)

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._socket.recv(65536)
        if not data or len(self._partial) > _LONGEST_LINE:
            self.close()
            return
        *lines, self._partial = (self._partial + data).split(b"\n")
        for message in map(json.loads, lines):
            if "event" in message:
                self._on_event(message["event"], message.get("data", {}))
            elif "QMP" not in message and self._answers:
                self._answers.popleft().set_result(message)
