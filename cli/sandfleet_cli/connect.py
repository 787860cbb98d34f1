"""The SDK's core, for the commands that need more than its public surface."""

import sys
from typing import Any

from sandfleet.jobs import Core
from sandfleet.models.local import config
from sandfleet.transport.connections import BlockingTransport, run_sync
from sandfleet.transport.session import ApiSession

from .embedded import layout

_PATIENCE = 120.0


def connect() -> Core:
    return Core(ApiSession(BlockingTransport, None, None, None, _PATIENCE))


def connect_to_submit() -> Core:
    """An embedded fleet whose disk has filled could still accept a job, only to stop before running it."""
    if sys.platform == "linux" and not config.setting("url"):
        layout.check_free_space(config.home())
    return connect()


def call(method: str, path: str, **request: Any) -> Any:
    return run_sync(connect().session.call(method, path, **request))
