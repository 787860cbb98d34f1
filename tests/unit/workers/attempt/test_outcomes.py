"""Whose fault an attempt's end is, and whether one tenant's can get a worker quarantined."""

import errno
from pathlib import Path

import pytest

from sandfleet.errors import HostError
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Claim, HeldVersion, Origin, Outcome
from sandfleet_workers.attempt.outcomes import blame, without_artifacts, would_recur
from sandfleet_workers.attempt.stats import AttemptStats
from sandfleet_workers.guest import GuestError
from sandfleet_workers.vm.driver import DiskFailed, DiskFull, VmFault

JOB = JobSpec(command="true")
STOCK = {}
OWN_TEMPLATE = {"templates": {"own@1": HeldVersion("id", "{}")}}
SNAPSHOT = {"origin": Origin("manifest", own=False, disk_only=False)}
HUNG = VmFault("QEMU did not answer within 120 s")


def claim_of(spec, **source):
    return Claim("job", 1, "token", "tenant", spec, "base@1", None, {}, 0, **source)


def blamed(error, source, *, started, tmp_path):
    stats = AttemptStats("qemu", "tcg", {}, start="pool" if started else None)
    outcome = blame(error, claim_of(JOB, **source), stats, tmp_path, command_started=False)
    assert outcome.state == FAULT
    return "tenant" if outcome.by_tenant else "host"


def at_start(cause):
    fault = VmFault(f"a VM did not start: {cause}")
    fault.__cause__ = cause
    return fault


@pytest.mark.parametrize(
    ("error", "source", "started", "whose"),
    [
        (HostError("the minter exited with status 1"), STOCK, False, "tenant"),
        (KeyError("an input that meets a bug"), STOCK, True, "tenant"),
        (HUNG, STOCK, True, "tenant"),
        (at_start(HUNG), OWN_TEMPLATE, False, "tenant"),
        (at_start(HUNG), SNAPSHOT, True, "tenant"),
        (at_start(HUNG), STOCK, False, "host"),
        (at_start(DiskFailed("the host could not read a VM's disk")), OWN_TEMPLATE, False, "host"),
        (DiskFull(Path("/home")), SNAPSHOT, True, "host"),
        (OSError(errno.ENOSPC, "No space left on device"), STOCK, True, "host"),
    ],
)
async def test_a_fault_is_the_hosts_only_if_no_tenant_can_cause_it(error, source, started, whose, tmp_path):
    assert blamed(error, source, started=started, tmp_path=tmp_path) == whose


@pytest.mark.parametrize(
    ("spec", "command_started", "state"),
    [(JOB, True, "failed"), (JOB, False, "errored"), (SandboxSpec(), False, "failed")],
)
def test_a_job_can_have_failed_only_if_its_command_ran(spec, command_started, state, tmp_path):
    stats = AttemptStats("qemu", "tcg", {}, start="pool")
    assert blame(GuestError("no such user"), claim_of(spec), stats, tmp_path, command_started).state == state


def store_is_full():
    error = HostError("The disk that holds the object store is full.")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    return error


@pytest.mark.parametrize("error", [DiskFull(Path("/home")), store_is_full()])
def test_a_full_disk_ends_only_the_job_that_filled_it(error):
    assert would_recur(error, written=100 << 20)
    assert not would_recur(error, written=1 << 20)


def test_what_a_host_lacks_it_lacks_for_the_next_attempt_too():
    assert would_recur(HostError("the minter cannot be run"), written=0)
    assert not would_recur(HUNG, written=100 << 20)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (Outcome("succeeded", exit_code=0), ("failed", None, False)),
        (Outcome("failed", exit_code=3), ("failed", 3, False)),
        (Outcome("timed_out"), ("timed_out", None, False)),
        (Outcome(FAULT, "a drain cut its connections", 3, anywhere=True), (FAULT, 3, True)),
    ],
)
def test_artifacts_that_are_not_collected_turn_only_a_success_into_a_failure(outcome, expected):
    found = without_artifacts(outcome, "the guest took too long")
    assert (found.state, found.exit_code, found.anywhere) == expected
    assert found.reason.endswith("its artifacts were not all collected: the guest took too long")
