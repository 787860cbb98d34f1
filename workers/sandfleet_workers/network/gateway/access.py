"""What one VM may reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sandfleet.models.results import NetworkDecision, Package
from sandfleet.models.spec.network import Destination, Network, PackageRules, permits


class EgressError(Exception):
    """The message is for the job's user, and may reach the guest."""

    def __init__(self, reason: str, host: str | None = None) -> None:
        super().__init__(reason)
        self.host = host  # if it is not the one that the guest connected to


class EgressDenied(EgressError):
    """The rules forbid it."""


class EgressFailed(EgressError):
    """It is allowed, but did not work."""


@dataclass
class BrokeredSecret:
    """A secret of which the guest has only the placeholder. `hosts` are as in `Network.allow`."""

    name: str
    placeholder: str
    value: str = field(repr=False)  # read for each request, since it follows the stored secret
    hosts: tuple[str, ...]
    requests: Sequence[str] | None = None  # the only ones that may carry it. It follows the secret too.


@dataclass(frozen=True)
class NetworkAccess:
    network: Network
    rate: float | None  # MiB/s each way
    package_rules: PackageRules
    brokered: Sequence[BrokeredSecret]
    ca_seed: bytes = field(repr=False)  # the same for a tenant on every host
    watch: Callable[[NetworkDecision | Package], None]  # told of each distinct one, once
    private_packages: Sequence[str] = ()  # the registries that it may read with this host's login
    job: str = ""
    earlier_ca_seeds: Sequence[bytes] = field(default=(), repr=False)  # from before key rotations

    @cached_property
    def destinations(self) -> list[Destination]:
        return [Destination.parse(text) for text in self.network.allow]

    def ports(self, host: str) -> set[int]:
        return {port for each in self.destinations if each.names(host) for port in each.ports}

    def names(self, host: str, port: int) -> bool:
        """Whether it is granted by its own name, and not only by a wildcard."""
        return any(each.host == host and port in each.ports for each in self.destinations)

    def refusal(self, host: str, port: int | None) -> str | None:
        """Why `host` may not be reached at that port or, with no port, be looked up."""
        if not (ports := self.ports(host)):
            return "not in network.allow" if self.network else "the job has no network"
        return None if port is None or port in ports else "this port is not in network.allow"

    def secrets_for(self, host: str, port: int) -> list[BrokeredSecret]:
        return [secret for secret in self.brokered if permits(list(secret.hosts), host, port)]
