"""Serve an ASGI application on a server's or a worker's address, inside a running event loop."""

import asyncio
import os
import re
import socket
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import uvicorn

from sandfleet.errors import HostError

from .settings import Settings

UNIX = "unix:"
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 8
_UNSENT = 256 * 1024


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # our caller decides what a signal means

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio has one number for both the kernel's queue and the connections that it accepts at once."""
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)


def uvicorn_config(app: Any, **options: Any) -> uvicorn.Config:
    """Plain HTTP, with none of what uvicorn would add by itself."""
    return uvicorn.Config(app, access_log=False, lifespan="off", ws="none", proxy_headers=False, **options)


def _bind(address: str) -> socket.socket:
    if not address.startswith(UNIX):
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=_BACKLOG)
        # Accepted sockets inherit it. Without it, a response's body waits 40 ms behind its head.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Or the kernel keeps megabytes for each client that does not read, and hides a slow one's progress.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
        return listener
    path = address.removeprefix(UNIX)
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # before the bind, so that it is never open to others
    listener.bind(path)
    listener.listen(_BACKLOG)
    return listener


def listen(address: str) -> socket.socket:
    try:
        return _bind(address)
    except OSError as error:
        raise HostError(f"cannot listen on {address}: {error.strerror or error}") from None


def advertised(settings: Settings, listener: socket.socket) -> str:
    """The address at which servers reach a worker."""
    if settings.worker_listen.startswith(UNIX):
        return settings.worker_listen
    host = settings.worker_listen.rpartition(":")[0]
    place = settings.advertise or (socket.gethostname() if host in ("0.0.0.0", "[::]") else host)
    if not re.search(r":\d+$", place):
        place += f":{listener.getsockname()[1]}"
    return f"{'https' if settings.tls_cert else 'http'}://{place}"


@asynccontextmanager
async def serving(
    app: Any, address: str, settings: Settings, listener: socket.socket | None = None, protocol: Any = "auto"
) -> AsyncIterator[None]:
    """`listener` is from `listen(address)`, for a caller that had to know its port beforehand."""
    tls = not address.startswith(UNIX) and settings.tls_cert
    config = uvicorn_config(
        app,
        ssl_certfile=settings.tls_cert if tls else None,
        ssl_keyfile=settings.tls_key if tls else None,
        http=protocol,
        backlog=_ACCEPTED_AT_ONCE,
        log_config=None,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    try:
        config.load()
    except OSError as error:
        raise HostError(f"cannot load {settings.tls_cert} and {settings.tls_key} for TLS: {error}") from None
    listener = listener or listen(address)
    server = _UvicornServer(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
