"""Which snapshots hold which secrets in their memory. Starting from one needs those values to be allowed.

A grant names each value in its VM's memory by a keyed hash. So setting the same value again reopens it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from sandfleet.models.secrets import Closed

from .. import policy
from ..ledger.leases.grants import Grants
from ..policy import Grant
from .keys import Keyring
from .vault import StoredSecret


@dataclass(frozen=True)
class SecretValues:
    """Some of a tenant's secrets, as they are at one moment."""

    stored: Mapping[str, StoredSecret]  # without those that are gone
    keyring: Keyring
    salt: str  # the tenant's. It is only in Redis, while grants also go to the object store.

    def digest(self, name: str, generation: int | None = None) -> str:
        """All the values of one minter count as the same."""
        stored, generation = self.stored[name], self.keyring.newest if generation is None else generation
        text = json.dumps(["value", self.salt, name, stored.secret.minter, stored.value(self.keyring)])
        return f"{generation}.{self.keyring.derive(text, generation).hex()[:32]}"

    def delivered(self, name: str) -> bool:
        return name in self.stored and not self.stored[name].secret.hosts

    def violation(self, name: str, digest: str, template: str) -> str | None:
        """Why a VM of this template may not have that value."""
        if name not in self.stored:
            return f"the secret {name}, which has been removed or has expired"
        if digest != self.digest(name, int(digest.partition(".")[0])):
            return f"a value of the secret {name} that has been replaced"
        if not self.delivered(name):
            return f"the secret {name}, which is now brokered"
        if policy.secret_violation(self.stored[name].secret, template):
            return f"the secret {name}, which is no longer for the template {template}"
        return None

    def closed_by(self, grant: Grant, template: str) -> str | None:
        """What the memory with this grant holds and may not.

        A grant of release 0.1.0 does not say which of its secrets were brokered, so only a worker can tell.
        """
        held = grant.in_memory or {}
        return next(filter(None, (self.violation(name, held[name], template) for name in held)), None)


def closed_memory_message(origin: str | None, cause: str) -> str:
    return (
        f"the memory of {origin} holds {cause}; `disk_only` (--disk-only) starts from its files alone, "
        "and setting the secret as it was opens the memory again"
    )


async def closed_between(
    grants: Grants, tenant: str, name: str, old: SecretValues, new: SecretValues
) -> list[Closed]:
    """The memory that a change of one secret has closed."""
    if not old.delivered(name):
        return []
    closed, last = [], old.digest(name)
    async for memory in grants.exposed_memories(tenant):
        held = memory.grant.in_memory
        if not (digest := (dict.fromkeys(memory.grant.secrets, last) if held is None else held).get(name)):
            continue
        if new.violation(name, digest, memory.template) and not old.violation(name, digest, memory.template):
            closed.append(Closed(source=memory.source, snapshot=memory.snapshot))
    return list({(each.source, each.snapshot): each for each in closed}.values())
