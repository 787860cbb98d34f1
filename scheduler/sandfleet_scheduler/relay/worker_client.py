"""Requests from this server to the workers that run sandboxes."""

import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from sandfleet.errors import SandfleetError, Unavailable
from sandfleet_store.ledger.jobs.record import SandboxLocation
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.http_server import UNIX
from sandfleet_store.runtime.peer_auth import TOKEN_HEADER, worker_host
from sandfleet_store.secrets.keys import KeyStore

from .connections import WorkerConnections

_CONNECT_WITHIN = 3.0
# A worker speaks every few seconds in a stream of events, and no action waits for longer than this.
_READ_WITHIN = 45.0
_WRITE_WITHIN = 120.0
_CONTROL_WITHIN = 3600.0


class SandboxNotOnWorker(Exception):
    """The worker does not have the sandbox, or has shut it for a freeze. Ask where it runs now."""


class WorkerUnreachable(SandboxNotOnWorker):
    """No connection could be made, so nothing was sent."""


class WorkerConnectionBroken(Unavailable):
    """The connection failed after the request was sent, so the worker may have acted on it."""


_ERRORS: dict[str, type[Exception]] = {error.code: error for error in SandfleetError.__subclasses__()}
_ERRORS["not_here"] = SandboxNotOnWorker


class WorkerClient:
    def __init__(self, keys: KeyStore, deadline_scale: float = 1.0) -> None:
        self._connections = WorkerConnections(keys)
        connect, write = _CONNECT_WITHIN * deadline_scale, _WRITE_WITHIN * deadline_scale
        self._traffic = httpx.Timeout(_READ_WITHIN * deadline_scale, connect=connect, write=write)
        self._control = httpx.Timeout(_CONTROL_WITHIN * deadline_scale, connect=connect)

    async def close(self) -> None:
        await self._connections.close()

    async def control(
        self, location: SandboxLocation, action: str, body: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Ask for a step in the sandbox's life cycle."""
        content = json.dumps(body).encode()
        chunks = self.stream(location, f"control/{action}", {}, content, timeout=self._control)
        answer: dict[str, Any] = json.loads(b"".join([chunk async for chunk in chunks]))
        return answer

    async def stream(
        self,
        location: SandboxLocation,
        action: str,
        query: Mapping[str, Any],
        body: bytes | AsyncIterable[bytes] = b"",
        *,
        timeout: httpx.Timeout | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Make one request, and yield the body of its answer."""
        # An address's scheme is that of the worker's probes. This traffic is never in the clear.
        host = "worker" if location.address.startswith(UNIX) else location.address.partition("://")[2]
        timeout, trace = timeout or self._traffic, tracing.current()
        request = httpx.Request(
            "POST",
            f"https://{host}/sandboxes/{location.sandbox}/{action}",
            params=query or None,
            headers={TOKEN_HEADER: location.token, **(trace.headers if trace else {})},
            content=body,
            extensions={
                "timeout": timeout.as_dict(),
                "sni_hostname": worker_host(location.worker),
            },
        )
        with _translated(location):
            async with self._connections.send(location, request) as response:
                if not response.is_success:
                    problem = json.loads(await response.aread())
                    error = _ERRORS.get(problem["code"], SandfleetError)(problem["detail"])
                    if isinstance(error, SandfleetError):
                        error.subcode = problem.get("subcode")
                    raise error
                async for chunk in response.aiter_raw():
                    yield chunk


@contextmanager
def _translated(location: SandboxLocation) -> Iterator[None]:
    worker = f"worker {location.worker} at {location.address}"
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        if str(error).startswith("[SSL"):
            raise WorkerUnreachable(
                f"what answers at {location.address} did not prove that it is worker {location.worker}: "
                f"{error}; check that worker's --advertise, and that it has been upgraded like this server"
            ) from None
        raise WorkerUnreachable(f"the server cannot reach {worker}: {str(error) or 'no answer'}") from None
    except (httpx.TransportError, ssl.SSLError) as error:
        raise WorkerConnectionBroken(
            f"the connection to {worker} broke: {str(error) or type(error).__name__}"
        ) from None
