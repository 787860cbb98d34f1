"""What becomes of a job whose command has ended, when its VM cannot be kept."""

import signal
from pathlib import Path
from unittest import mock

import pytest

from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_workers.attempt.jobs.freezer import JobFreezer
from sandfleet_workers.guest import GuestLost
from sandfleet_workers.vm.driver import DiskFull, VmFault
from sandfleet_workers.vm.process.exit_reason import with_blame

KILLED = with_blame(VmFault("the VMM was killed"), -signal.SIGKILL, guest_ran=True)
CRASHED = with_blame(VmFault("the VMM crashed"), -signal.SIGSEGV, guest_ran=True)


@pytest.fixture(params=["before the capture", "during it"])
def keep(request):
    def keep(error, *, has_faults_left):
        job = "job", 1, "token", "tenant", JobSpec(command="true"), "base@1", None, {}, 0
        vm = mock.Mock(capture=mock.AsyncMock(side_effect=error))
        vm.machine.guest.channel.failure = error if request.param == "before the capture" else None
        claim = Claim(*job, has_faults_left=has_faults_left)
        return JobFreezer(claim, None, None, None, None, may_suspend=False).keep(vm, lasting=False)

    return keep


async def test_a_killed_vmm_is_a_fault_only_while_the_job_may_run_again(keep):
    with pytest.raises(VmFault, match="killed"):
        await keep(KILLED, has_faults_left=True)
    assert await keep(KILLED, has_faults_left=False) == "the VMM was killed"


@pytest.mark.parametrize("error", [CRASHED, GuestLost("its kernel panicked"), DiskFull(Path("/home"))])
async def test_what_a_guest_can_cause_gains_it_no_further_try(keep, error):
    assert await keep(error, has_faults_left=True) == str(error)
