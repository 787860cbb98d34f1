"""Which faults a tenant can cause at will. Those must not let it take a worker away from the others."""

from typing import Any

from sandfleet._templates import BuildSpec
from sandfleet_store.ledger.attempts import Claim

from ..guest import GuestError, GuestLost
from ..vm import VmFault


def is_crash(error: BaseException | None) -> bool:
    return isinstance(error, VmFault) and error.crashed


def may_be_the_guests(error: BaseException, claim: Claim[Any]) -> bool:
    """A VM that did not start has the guest's failure as its cause, but a stock template's is the host's."""
    tenants_own = claim.origin or claim.templates or isinstance(claim.spec, BuildSpec)
    at_start = is_crash(error.__cause__) or isinstance(error.__cause__, GuestLost | GuestError)
    return is_crash(error) or bool(tenants_own and at_start)
