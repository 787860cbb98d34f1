"""The embedded fleet's port for visitors. It opens with the first link, and is the same after a restart."""

import asyncio
import errno
import socket
from contextlib import suppress
from pathlib import Path

import structlog

from sandfleet.errors import HostError
from sandfleet_store.runtime.http_server import listen

log = structlog.get_logger()

_TRIES = 20


class LoopbackPort:
    def __init__(self, home: Path) -> None:
        self._file = home / "preview.port"
        self._listeners: list[socket.socket] = []
        self._opened = asyncio.Event()

    def open(self) -> int:
        if not self._listeners:
            last = 0
            with suppress(OSError, ValueError):
                last = int(self._file.read_text()) % 65536
            self._listeners = _listen_at_first_free(last, *[0] * _TRIES)
            self._opened.set()
            if last and self._port != last:
                log.warning("the port of earlier previews and links is taken", was=last, now=self._port)
            with suppress(OSError):  # links then work only until the next restart
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(str(self._port))
        return self._port

    @property
    def _port(self) -> int:
        return int(self._listeners[0].getsockname()[1])

    async def listeners(self) -> list[socket.socket]:
        """Wait until it is open."""
        await self._opened.wait()
        return self._listeners


def _listen_at_first_free(*ports: int) -> list[socket.socket]:
    """On both addresses: browsers try `::1` first, and whoever listened there would learn the URLs."""
    for port in ports:
        with suppress(HostError):
            first = listen(f"127.0.0.1:{port}")
            try:
                return [first, listen(f"[::1]:{first.getsockname()[1]}")]
            except HostError as error:
                if getattr(error.__context__, "errno", None) != errno.EADDRINUSE:  # the host has no IPv6
                    return [first]
                first.close()
    raise HostError("cannot listen on loopback for previews and links: no port is free")
