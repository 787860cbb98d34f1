"""Freezes a job's VM: to suspend its command for a more urgent job or a drain, or to keep it afterwards."""

import asyncio
from dataclasses import dataclass
from functools import partial

import structlog

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.runtime.retries import retry_while_unavailable

from ...guest import GuestLost
from ...host.lease_gate import LeaseGate
from ...vm.driver import VmFault
from ..outcomes import runs_again_to_keep_vm
from ..publisher import SnapshotPublisher
from ..vm import AttemptVm
from .command import JobCommand
from .output import JobOutput

log = structlog.get_logger()


@dataclass(frozen=True)
class JobFreezer:
    _claim: Claim[JobSpec]
    _output: JobOutput
    _publisher: SnapshotPublisher
    _ledger: Ledger
    _gate: LeaseGate
    may_suspend: bool

    async def set_preemptible(self, now: bool) -> None:
        """A job can give way at once only while its command runs, so the scheduler is told when that is."""
        claim, attempts = self._claim, self._ledger.attempts
        if claim.spec.may_be_preempted:
            mark = attempts.mark_preemptible if now else attempts.unmark_preemptible
            await retry_while_unavailable("telling the scheduler", lambda: mark(claim.job, claim.token))

    async def suspend(self, vm: AttemptVm, command: JobCommand) -> bool:
        """False if it runs on."""
        claim = self._claim
        # Paused, it is not asked to flush its disk first. Nobody opens this disk alone, and at a low
        # priority the flush could keep the urgent job waiting.
        await vm.machine.pause()
        try:
            snapshot = await vm.capture(command=command.save)
        except VmFault as error:
            if claim.spec.max_faults and not claim.spec.may_be_preempted:
                raise  # a drain need not wait for a job that may start again
            log.warning("cannot be suspended, and runs on", cause=str(error))
            await self._gate.wait_open()
            await vm.machine.resume()
            await self.set_preemptible(False)
            return False
        self._output.notice("suspended; it will go on from here")
        with snapshot:  # the slow upload comes last, so that the next job can start meanwhile
            await vm.close_session()
            await asyncio.shield(vm.retire())
            free = partial(self._ledger.attempts.free_resources, claim.job, claim.token)
            await retry_while_unavailable("freeing resources", free)
            await self._publisher.publish(snapshot)
        return True

    async def keep(self, vm: AttemptVm, *, lasting: bool) -> str | None:
        """Return why it could not be kept, or raise a fault after which the job is to run again."""
        if failure := vm.machine.guest.channel.failure:
            return self._give_up(failure)
        if lasting and (cause := await retry_while_unavailable("reading a quota", self._over_quota)):
            return cause
        try:
            snapshot = await vm.capture()
        except (VmFault, GuestLost) as error:
            return self._give_up(error)
        with snapshot:
            vm.retire()
            await self._publisher.publish(snapshot)
        return None

    def _give_up(self, error: Exception) -> str:
        if runs_again_to_keep_vm(error, self._claim):
            raise error
        return str(error)

    async def _over_quota(self) -> str | None:
        tenant = await self._ledger.tenants.get(self._claim.tenant)
        assert tenant
        return await self._ledger.snapshots.over_quota(tenant)
