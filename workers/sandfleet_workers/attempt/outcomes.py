"""Which faults no tenant can cause. Any other must not let one take a worker away from the rest."""

import errno
from typing import Any

from sandfleet.errors import HostError
from sandfleet.models.templates import BuildSpec
from sandfleet.models.units import MIB
from sandfleet_store.ledger.leases.attempts import Claim

from ..vm.driver import DiskFull, VmFault

_FILLS_A_DISK = 32 * MIB


def is_crash(error: BaseException | None) -> bool:
    return isinstance(error, VmFault) and error.crashed


def is_the_hosts(error: BaseException, claim: Claim[Any], *, started: bool) -> bool:
    """Until it has `started`, a VM of a stock template has run nothing of a tenant's."""
    if not isinstance(error, VmFault):
        return False
    tenants_own = claim.origin or claim.templates or isinstance(claim.spec, BuildSpec)
    cause = error.__cause__  # of a VM that did not start
    return error.by_host or (isinstance(cause, VmFault) and cause.by_host) or not (started or tenants_own)


def would_recur(error: BaseException, written: int) -> bool:
    """On this host. A disk that something else has filled may have room again by the next attempt."""
    cause = error.__cause__
    if isinstance(error, DiskFull) or getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return written >= _FILLS_A_DISK
    return isinstance(error, HostError)
