"""An attempt's gateway: what it lets through, and what the audit trail and the result learn of it."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from sandfleet.models.results import NetworkDecision, NetworkReport, Package
from sandfleet.models.spec.network import Network
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.runtime.aio import background
from sandfleet_store.secrets.keys import KeyStore
from sandfleet_store.secrets.vault import Vault

from ..guest import Guest, GuestError
from ..masking import Masks
from ..network.gateway import BrokeredSecret, Gateway, NetworkAccess
from ..network.gateway.gateway import GatewayFactory
from ..network.namespace import GuestNetwork
from .audit import AuditBuffer
from .secrets import AttemptSecrets, follow_brokered

_CONFIGURE_WITHIN = 300.0
_Entry = TypeVar("_Entry", bound=NetworkDecision | Package)


class Egress:
    def __init__(
        self,
        gateways: GatewayFactory,
        vault: Vault,
        keys: KeyStore,
        scale: float,
        claim: Claim[Any],
        secrets: AttemptSecrets,
        masks: Masks,
        audit: AuditBuffer,
    ) -> None:
        self._gateways, self._masks, self._audit, self._scale = gateways, masks, audit, scale
        self._from_snapshot = claim.origin is not None
        self._changed = claim.changed and self._from_snapshot  # its guest may have another network's files
        self._access = NetworkAccess(
            network=claim.spec.network,
            rate=claim.spec.network_rate,
            package_rules=claim.rules.policy.packages,
            private_packages=claim.rules.private_packages,
            brokered=[
                BrokeredSecret(
                    each.secret.name,
                    each.in_guest,
                    each.value,
                    tuple(each.secret.hosts),
                    each.secret.requests,
                )
                for each in secrets.opened
                if each.secret.hosts
            ],
            ca_seed=secrets.ca_seed,
            earlier_ca_seeds=secrets.earlier_ca_seeds,
            watch=self._note,
            job=claim.job,
        )
        self._follow = partial(
            follow_brokered, vault, keys, claim, secrets.opened, self._access.brokered, masks
        )
        self._open = AsyncExitStack()
        self._gateway: Gateway | None = None

    async def open(self, network: GuestNetwork | None, state: bytes | None) -> None:
        await self.close()
        opening = self._gateways.open(network, self._access, state)
        self._gateway = await self._open.enter_async_context(opening)
        if self._access.brokered:
            await self._open.enter_async_context(background(self._follow()))

    async def close(self) -> None:
        await self._open.aclose()

    @property
    def network(self) -> Network:
        return self._access.network

    async def set_network(self, network: Network) -> None:
        """The gateway follows at once, and the guest when it is configured again."""
        assert self._gateway
        await self._gateway.set_network(network)
        self._access, self._changed = replace(self._access, network=network), True

    async def configure_guest(self, guest: Guest, *, again: bool) -> dict[str, str]:
        """Return its commands' variables. A VM that has had the files resumes even with a full disk."""
        assert self._gateway
        try:
            with guest.deadline(_CONFIGURE_WITHIN * self._scale):
                await self._gateway.configure_guest(
                    guest, from_snapshot=self._from_snapshot, changed=self._changed
                )
        except GuestError:
            if not again:
                raise
        return self._gateway.setup.variables()

    async def configure_containers(self, guest: Guest, secrets: Mapping[str, str], *, again: bool) -> None:
        assert self._gateway
        with (
            suppress(GuestError) if again else nullcontext(),
            guest.deadline(_CONFIGURE_WITHIN * self._scale),
        ):
            has_earlier = self._from_snapshot or self._changed
            await self._gateway.setup.apply_to_containers(guest, secrets, has_earlier=has_earlier)

    async def withdraw(self, guest: Guest) -> list[str]:
        """Take the gateway's trust out of a build's VM, and return the paths to leave out of its layer."""
        assert self._gateway
        with guest.deadline(_CONFIGURE_WITHIN * self._scale):
            return await self._gateway.setup.withdraw(guest)

    def save(self) -> bytes | None:
        return self._gateway.save(self._report()) if self._gateway else None

    @property
    def sent_and_received(self) -> tuple[int, int]:
        return self._gateway.sent_and_received if self._gateway else (0, 0)

    @property
    def traffic(self) -> int:
        return sum(self.sent_and_received)

    def denied_since(self, moment: float) -> list[str]:
        return (
            [self._masks.text(each) for each in self._gateway.denied_since(moment)] if self._gateway else []
        )

    def report(self) -> dict[str, Any] | None:
        return report.model_dump(exclude_defaults=True) if (report := self._report()) else None

    def _report(self) -> NetworkReport | None:
        if not (report := self._gateway and self._gateway.report()):
            return None
        lists = {name: list(map(self._masked, getattr(report, name))) for name in ("decisions", "packages")}
        return report.model_copy(update=lists)

    def _note(self, entry: NetworkDecision | Package) -> None:
        if isinstance(entry, Package):
            event = "package.denied" if entry.denied else "package.served"
        else:
            event = "network.allowed" if entry.allowed else "network.denied"
        self._audit.note(event, **self._masked(entry).model_dump(exclude={"allowed", "count"}))

    def _masked(self, entry: _Entry) -> _Entry:
        """A guest can spell a secret as the name of a host or a package."""
        texts = {name: self._masks.text(value) for name, value in entry if isinstance(value, str)}
        return entry.model_copy(update=texts) if self._masks else entry  # type: ignore[return-value]
