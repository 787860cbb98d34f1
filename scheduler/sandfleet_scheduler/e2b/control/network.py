"""E2B's rules for what a sandbox may reach, as a `network`. E2B's open internet is what the operator set."""

import ipaddress
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from sandfleet.models.spec.network import ANY, Network

from ...scheduling.wait_reasons import networkless
from ..context import Current, Session
from ..errors import Unsupported
from ..messages import Message

router = APIRouter()

_Rules = Annotated[list[str], Field(max_length=256)]


class EgressRules(Message):
    allow_out: _Rules = Field([])
    deny_out: _Rules = Field([])


class _Update(EgressRules):
    allow_internet_access: bool = True


def _range(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None


def _destination(rule: str) -> str:
    if (addresses := _range(rule)) is None:
        return rule
    if addresses.version == 4 and addresses.prefixlen in (0, 32):
        return str(addresses.network_address) if addresses.prefixlen else ANY
    raise Unsupported(f"the range {rule} in allowOut", "name hosts or single IPv4 addresses")


def network_of(rules: EgressRules, default: Network, *, internet: bool) -> Network:
    """What is allowed comes first, as on E2B. All else is denied anyway, unless the default has it."""
    ranges = [_range(rule) for rule in rules.deny_out]
    if None in ranges:
        raise Unsupported(
            f"the name {rules.deny_out[ranges.index(None)]!r:.80} in denyOut", "E2B takes only addresses"
        )
    if not internet or any(each and each.version == 4 and not each.prefixlen for each in ranges):
        default = Network()
    elif ranges and default.allow:
        raise Unsupported(
            "denyOut for only some addresses", "deny all traffic, and list the rest in allowOut"
        )
    allow = dict.fromkeys([*default.allow, *map(_destination, rules.allow_out)])
    return Network.parse({"allow": list(allow), "packages": default.packages})


async def default_network(session: Session) -> Network:
    """The operator's, less what the tenant's policy forbids: nobody asked for that, so it refuses nothing."""
    services = session.front.services
    if networkless((await services.view.read(max_age=1.0)).hosts):
        return Network()
    offered = Network.parse(
        {"allow": services.settings.e2b_allow, "packages": services.settings.e2b_packages}
    )
    policy = (await services.ledger.tenants.known(session.caller.tenant)).rules.policy
    allow = offered.allow if policy.destinations is None else policy.destinations
    packages = offered.packages if policy.registries is None else policy.registries
    return offered.within(Network.model_construct(allow=allow, packages=packages))


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def update_network(sandbox_id: str, asked: _Update, session: Current) -> None:
    box, _ = await session.find(sandbox_id)
    network = network_of(asked, await default_network(session), internet=asked.allow_internet_access)
    await box.set_network(network)
