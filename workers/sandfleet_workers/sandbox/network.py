"""Keeps a running sandbox's network as the ledger has it."""

import asyncio
from collections.abc import Awaitable, Callable

from sandfleet.errors import Conflict, Pending
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import repeat_forever

from ..attempt.lifecycle import Attempt
from ..attempt.vm import AttemptVm
from ..guest import GuestError, GuestLost
from ..vm.driver import VmFault

_CONFIGURE_WITHIN = 120.0


class NetworkFollower:
    """The gateway changes first, and never waits for the guest, which may have a reason to stall."""

    def __init__(
        self,
        attempt: Attempt[SandboxSpec],
        vm: AttemptVm,
        read_record: Callable[[], Awaitable[JobRecord | None]],
        keep_grant: Callable[[JobRecord], Awaitable[None]],
        scale: float,
    ) -> None:
        """`read_record` gives None once this run is over."""
        self._attempt, self._vm, self._read_record, self._keep_grant = attempt, vm, read_record, keep_grant
        self._patience = _CONFIGURE_WITHIN * scale
        self._switching = asyncio.Lock()
        self._configuring: asyncio.Task[None] | None = None
        self._gains_access = False  # since the guest was last configured

    @property
    def is_busy(self) -> bool:
        return self._switching.locked() or bool(self._configuring and not self._configuring.done())

    async def run(self) -> None:
        """Until cancelled. This covers a server that dies between its change of the ledger and its call."""
        changed = self._attempt.signals.changed

        async def follow() -> None:
            await changed.wait()
            changed.clear()
            try:
                await self._switch(retry=False)
            except Exception:
                changed.set()
                raise

        try:
            await repeat_forever("changing a sandbox's network", follow, longest_pause=1.0)
        finally:
            if self._configuring:
                await stop(self._configuring)

    async def catch_up(self, seconds: float) -> None:
        """Return when the gateway and the guest both have the present network."""
        await self._switch(retry=True)
        if not (work := self._configuring):
            return
        await asyncio.wait([work], timeout=seconds)
        if not work.done() or work.cancelled():
            raise Pending(
                f"sandbox {self._attempt.claim.job} has its new network, and is being set up for it"
            )
        work.result()

    async def _switch(self, *, retry: bool) -> None:
        egress = self._vm.egress
        async with self._switching:
            if not (record := await self._read_record()) or self._vm.teardown:
                return
            work, network = self._configuring, record.grant.network
            if network != egress.network:
                self._gains_access |= not egress.network.covers(network)
                await egress.set_network(network)
            elif not (retry and work and work.done() and (work.cancelled() or work.exception())):
                return
            if not self._vm.teardown:
                self._configuring = asyncio.create_task(self._configure(record, work))

    async def _configure(self, record: JobRecord, earlier: asyncio.Task[None] | None) -> None:
        attempt, name = self._attempt, f"sandbox {record.id}"
        if earlier:
            await stop(earlier)
        try:
            await self._keep_grant(record)
            await self._configure_guest()
        except (GuestError, GuestLost, VmFault) as error:
            if not self._vm.machine.alive:
                raise Pending(f"{name} has left this worker") from None
            cause = attempt.masks.text(str(error))
            raise Conflict(f"{name} has its new network, but not the settings for it: {cause}") from None
        self._vm.renew_variables(attempt.claim)
        self._gains_access = False

    async def _configure_guest(self) -> None:
        """One that has only lost access needs no files, so it cannot make that fail by refusing them."""
        try:
            async with asyncio.timeout(self._patience):
                await self._vm.configure(self._attempt.secrets, again=not self._gains_access)
        except TimeoutError:
            if self._gains_access:
                raise GuestError("the guest took too long") from None
