"""Bring a sandbox to run, with a timeout that counts from then, as E2B's does."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.requests import ClientDisconnect

from sandfleet import AsyncSandbox, SandboxStatus
from sandfleet.errors import Forbidden

from . import labels
from .context import Session

DEFAULT_TIMEOUT = 300
_CLOSE_ENOUGH = 1.0
_SHORTEST = 0.001
_PAUSE_WITHIN = 3.0


def lifetime_of(timeout: float) -> float:
    return max(timeout, _SHORTEST)


async def first_lifetime(session: Session, timeout: float) -> float:
    """Long enough for the start. It also ends a sandbox whose server dies before it has answered."""
    services = session.front.services
    most = (await services.ledger.tenants.known(session.caller.tenant)).rules.policy.lifetime
    return max(timeout, min(services.settings.e2b_wait + 10, most or math.inf))


async def start_timeout(box: AsyncSandbox, status: SandboxStatus, timeout: float, waited: float) -> None:
    """For one that has just begun to run with its `first_lifetime`."""
    left = (status.expires_at - datetime.now(UTC)).total_seconds()
    if waited > _CLOSE_ENOUGH or left > timeout + _CLOSE_ENOUGH:
        with suppress(Forbidden):  # its tenant's policy ends it sooner
            await box.extend(lifetime_of(timeout))


async def resume(
    session: Session, box: AsyncSandbox, timeout: float, *, disk_only: bool = False
) -> SandboxStatus:
    """For one that is paused. If it finds no room, it stays paused."""
    began, lifetime = time.monotonic(), await first_lifetime(session, timeout)
    try:
        async with session.waiting_for(box):
            status = await box.resume(disk_only=disk_only, lifetime=lifetime)
    except ClientDisconnect:  # others may wait for it too; if not, the end of its lifetime pauses it
        raise
    except Exception:
        await _pause_again(box)
        raise
    await start_timeout(box, status, timeout, time.monotonic() - began)
    return status


async def _pause_again(box: AsyncSandbox) -> None:
    """So that it leaves the queue, and the next `connect` waits for it anew."""
    with suppress(Exception):
        async with asyncio.timeout(_PAUSE_WITHIN):
            await box.pause()


def resumes_on_use(status: SandboxStatus) -> bool:
    return status.paused == "memory" and labels.AUTO_RESUME in status.labels
