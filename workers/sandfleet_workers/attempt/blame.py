"""Which faults no tenant can cause. Any other must not let one take a worker away from the rest."""

from typing import Any

from sandfleet._templates import BuildSpec
from sandfleet_store.ledger.attempts import Claim

from ..vm import VmFault


def is_crash(error: BaseException | None) -> bool:
    return isinstance(error, VmFault) and error.crashed


def is_the_hosts(error: BaseException, claim: Claim[Any], *, started: bool) -> bool:
    """Until it has `started`, a VM of a stock template has run nothing of a tenant's."""
    if not isinstance(error, VmFault):
        return False
    tenants_own = claim.origin or claim.templates or isinstance(claim.spec, BuildSpec)
    cause = error.__cause__  # of a VM that did not start
    return error.by_host or (isinstance(cause, VmFault) and cause.by_host) or not (started or tenants_own)
