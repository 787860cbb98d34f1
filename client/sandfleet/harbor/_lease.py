"""A sandbox that lives for as long as this process cares for it."""

import asyncio
import logging
import time
from typing import Any, Self

from .. import AsyncClient, AsyncSandbox, Conflict, QuotaExceeded, SandfleetError

# A task's services must run on while the model thinks, so the sandbox never freezes. Instead it ends
# when nobody renews its lifetime, as after `kill -9`.
_LIFETIME, _RENEW_EVERY = 1800, 300
_KEPT_FOR = "1d"


class LeasedSandbox:
    def __init__(self, box: AsyncSandbox, log: logging.Logger) -> None:
        self.box, self._log = box, log
        self._renewing = asyncio.create_task(self._renew())

    @classmethod
    async def create(cls, fleet: AsyncClient, fields: dict[str, Any], log: logging.Logger) -> Self:
        """Waits for the fleet's capacity and the tenant's quota."""

        def waiting(why: object) -> None:
            log.debug("Waiting for Sandfleet: %s", why)

        while True:
            expires = time.monotonic() + _LIFETIME
            try:
                box = await fleet.sandbox(on_waiting=waiting, lifetime=_LIFETIME, idle_timeout=0, **fields)
                return cls(box, log)
            except QuotaExceeded as error:
                waiting(error)
                await asyncio.sleep(error.retry_after or 5)
            except Conflict:
                if time.monotonic() < expires:  # otherwise its lifetime ran out in the queue
                    raise

    async def _renew(self) -> None:
        while True:
            try:
                await self.box.extend(_LIFETIME)
            except SandfleetError as error:
                self._log.warning("Could not extend the life of the sandbox %s: %s", self.box.id, error)
            await asyncio.sleep(_RENEW_EVERY)

    async def release(self, *, keep: bool) -> None:
        """A failure is only logged: the trial's result stands, and the lifetime ends the sandbox."""
        self._renewing.cancel()
        try:
            if keep:
                await self.box.extend(_KEPT_FOR)
                await self.box.freeze()
                self._log.info("Kept for a day. To enter it: sandfleet sandbox shell %s", self.box.id)
            else:
                await self.box.destroy()
        except SandfleetError as error:
            self._log.warning("Could not %s %s: %s", "keep" if keep else "destroy", self.box.id, error)
