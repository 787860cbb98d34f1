"""A worker's lease: the right to its attempts, for as long as it keeps renewing."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial

import structlog

from sandfleet.errors import HostError, Unavailable
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.leases.workers import WorkerRegistration
from sandfleet_store.runtime.retries import RetryBackoff, repeat_forever, retry_while_unavailable

from ..pool.warm_pool import WarmPool
from ..running import RunningAttempts
from .lease_gate import LeaseGate

log = structlog.get_logger()

_RENEW_AFTER = 0.2  # of the lease's time
_PAUSE_AFTER = 0.75


class Lease:
    def __init__(
        self,
        registration: WorkerRegistration,
        ledger: Ledger,
        pool: WarmPool,
        gate: LeaseGate,
        running: RunningAttempts,
        consuming: Callable[[], bool],
        unused_memory: Callable[[], Mapping[str, int]],
    ) -> None:
        self._registration, self._workers, self._pool = registration, ledger.workers, pool
        self._gate, self._running, self._consuming = gate, running, consuming
        self._unused_memory = unused_memory
        self._name, self._lease_time = registration.name, registration.lease_time
        self.nudges = ledger.nudges(registration.name)
        self.id = secrets.token_hex(8)
        self.leaving = False
        self.draining = False
        self._safe_until = time.monotonic() + registration.lease_time * _PAUSE_AFTER

    def renew_now(self) -> None:
        self.nudges.wake("renew")

    async def acquire(self) -> None:
        """Waiting one lease tells a dead holder of the name from a live one."""
        give_up, backoff = time.monotonic() + 1.25 * self._lease_time, RetryBackoff("registering")
        register = partial(self._workers.register, self._registration, self.id)
        while not await retry_while_unavailable("registering", register):
            error = HostError(f"another worker named {self._name} is online; give this one a --name")
            if time.monotonic() > give_up:
                raise error
            await backoff.wait(error)

    async def keep(self) -> None:
        """Renew until cancelled."""
        period = self._lease_time * _RENEW_AFTER
        with self.nudges.watch(["renew"]) as nudged:

            async def step() -> None:
                await self._renew()
                await nudged.wait(period)

            await repeat_forever("renewing the lease", step, longest_pause=min(period, 1.0))

    async def _renew(self) -> None:
        asked, claimed = time.monotonic(), self._running.claimed()
        try:
            # A connection to a Redis that has vanished may hang for longer than the lease lasts.
            async with asyncio.timeout(self._lease_time / 2):
                renewal = await self._workers.renew(
                    self._name,
                    self.id,
                    consuming=self._consuming(),
                    draining=self.leaving,
                    warm=self._pool.warm(),
                    bases=self._pool.bases(),
                    unused=self._unused_memory(),
                )
        except TimeoutError:
            raise Unavailable("Redis did not answer in time") from None
        if renewal is None:
            await self._start_over()
            return
        self.draining = renewal.draining
        for sandbox in renewal.resets:
            self._running.reset(sandbox, self.id)
        await self._running.reconcile(claimed, renewal.attempts, draining=renewal.draining)
        # Counted from the question, since the ledger extended the lease no earlier than that.
        self._safe_until = asked + self._lease_time * _PAUSE_AFTER
        if not self._gate.is_open and time.monotonic() < self._safe_until:
            log.info("lease renewed; VMs continue", attempts=len(self._running))
            self._gate.open()

    async def _start_over(self) -> None:
        log.warning("lease lost; its attempts belong to other workers now", attempts=len(self._running))
        await self._running.abandon()
        self.id = secrets.token_hex(8)
        await self.acquire()
        self.renew_now()

    async def guard(self) -> None:
        """Pause every VM before the lease can run out. Runs apart from renewal, which may be stuck."""
        while True:
            left = self._safe_until - time.monotonic()
            if left <= 0 and self._gate.is_open:
                log.warning("lease not renewed; VMs are paused", attempts=len(self._running))
                self._gate.close()
            await asyncio.sleep(left if left > 0 else self._lease_time * _RENEW_AFTER / 2)

    async def resign(self) -> None:
        try:
            await self._workers.resign(self._name, self.id)
        except Unavailable as error:
            log.warning("the lease is left to run out", cause=str(error))
