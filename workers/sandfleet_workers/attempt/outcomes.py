"""Decides how an attempt has ended, and whose failure that is. No I/O here."""

import errno
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandfleet.errors import HostError, SandfleetError
from sandfleet.models.results import NOT_ALL_COLLECTED
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.spec.units import MIB
from sandfleet.models.templates import BuildSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Claim, Outcome

from ..guest import GuestError, GuestLost
from ..parts.part import PartDamaged
from ..vm.driver import DiskFull, VmFault
from ..vm.startup import Unstartable
from .secrets import StartRefused
from .stats import AttemptStats

CANCELLED = Outcome("cancelled", "cancelled on request")
SUSPENDED = Outcome("suspended")
RETURNED = Outcome(FAULT, "its worker stopped first", anywhere=True, returned=True)

_FILLS_A_DISK = 32 * MIB
_GUEST_ERRORS = (GuestLost, GuestError, Unstartable)


def _is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_bug(error: Exception) -> bool:
    expected = isinstance(error, (StartRefused, *_GUEST_ERRORS, VmFault, SandfleetError))
    return not (expected or _is_disk_full(error))


def blame(
    error: Exception, claim: Claim[Any], stats: AttemptStats, spool: Path, command_started: bool
) -> Outcome:
    """The one place that tells a job's own failures from the fleet's."""
    if is_bug(error):
        reason = f"the worker failed with {type(error).__name__}; its log has the cause"
        return Outcome(FAULT, reason, by_tenant=True)
    if isinstance(error, StartRefused):
        return Outcome("cancelled", str(error))
    if isinstance(error, _GUEST_ERRORS):
        if isinstance(claim.spec, JobSpec) and not command_started:  # only a command that ran can have failed
            return Outcome("errored", f"the command never ran: {error}")
        return Outcome("failed", str(error))
    if _is_disk_full(error):
        error = DiskFull(spool)
    fault = Outcome(
        FAULT,
        str(error),
        lasting=would_recur(error, stats.usage.disk_used_bytes if stats.usage else 0),
        anywhere=isinstance(error, PartDamaged),
        by_tenant=not _is_host_fault(error, claim, vm_started=bool(stats.start)),
    )
    if command_started and isinstance(error, VmFault) and error.crashed:
        return replace(fault, state="failed", reason=f"the guest brought its VM down: {error}")
    return fault


def would_recur(error: Exception, written: int) -> bool:
    """On this host. A disk that something else has filled may have room again by the next attempt."""
    if isinstance(error, DiskFull) or _is_disk_full(error.__cause__):
        return written >= _FILLS_A_DISK
    return isinstance(error, HostError)


def _is_host_fault(error: Exception, claim: Claim[Any], *, vm_started: bool) -> bool:
    """Whether no tenant can cause it. Otherwise one tenant could get a worker quarantined for all."""
    if not isinstance(error, VmFault):
        return False
    cause = error.__cause__  # of a VM that did not start
    # Until it has started, a VM of a stock template has run nothing of a tenant's.
    ran_tenant_code = vm_started or claim.origin or claim.templates or isinstance(claim.spec, BuildSpec)
    return error.by_host or (isinstance(cause, VmFault) and cause.by_host) or not ran_tenant_code


def can_be_returned(spec: MachineSpec, command_started: bool) -> bool:
    """Whether it loses nothing by starting again, so that a drain need not wait for it."""
    if isinstance(spec, BuildSpec):
        return spec.max_faults > 0  # it cannot be suspended, and its finished steps are cached
    return isinstance(spec, JobSpec) and not command_started


def is_final(outcome: Outcome, claim: Claim[JobSpec]) -> bool:
    retried = outcome.state == "failed" and outcome.exit_code and not claim.last_try
    return not retried and outcome.state != FAULT


def keeps_vm(outcome: Outcome, claim: Claim[JobSpec]) -> bool:
    """As a snapshot that its tenant sees. One that only a grader needs goes with that."""
    if not is_final(outcome, claim):
        return False
    after = claim.spec.after
    return after == "freeze" or (after == "freeze-on-failure" and outcome.state != "succeeded")


def runs_again_to_keep_vm(error: Exception, claim: Claim[JobSpec]) -> bool:
    """After `error` has kept its VM from being saved. Only a host's mishap is unlikely to come again."""
    is_mishap = isinstance(error, VmFault) and error.by_host and not isinstance(error, DiskFull)
    return is_mishap and claim.has_faults_left


def grades_its_processes(spec: JobSpec) -> bool:
    return spec.grade is not None and spec.grade.sees == "machine"


def with_reason(outcome: Outcome, more: str) -> Outcome:
    return replace(outcome, reason=f"{outcome.reason}; {more}" if outcome.reason else more)


def after_disturbance(outcome: Outcome) -> Outcome:
    """A suspension that the job had not agreed to may be why it failed, so that is the fleet's fault."""
    if outcome.state != "failed":
        return outcome
    event = "a suspension that cut its connections, or outlasted its minted secrets"
    fault = replace(outcome, state=FAULT, anywhere=True)
    return with_reason(fault, f"it exited with {outcome.exit_code} after {event}")


def undelivered(outcome: Outcome, problem: str) -> Outcome:
    """A success becomes a failure, and a fault of the fleet stays one."""
    if outcome.state == "succeeded":
        outcome = Outcome("failed", outcome.reason)
    return with_reason(outcome, problem)


def without_artifacts(outcome: Outcome, problem: str) -> Outcome:
    return undelivered(outcome, f"{NOT_ALL_COLLECTED}: {problem}")
