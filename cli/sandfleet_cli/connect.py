"""The SDK's core, for the commands that need more than its public surface."""

from typing import Any

from sandfleet._core import Core
from sandfleet._session import Session
from sandfleet._transport import BlockingTransport, finish

_PATIENCE = 120.0


def connect() -> Core:
    return Core(Session(BlockingTransport, None, None, None, _PATIENCE))


def call(method: str, path: str, **request: Any) -> Any:
    return finish(connect().session.call(method, path, **request))
