"""Which addresses and ports a guest's connections, and the links of its packages, may lead to."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from sandfleet_store.runtime.settings import Settings

from .addresses import Address, AddressRange, open_to_guests, unwrapped


@dataclass(frozen=True)
class ProtectedAddresses:
    """The fleet's own addresses."""

    own: frozenset[Address] = frozenset()  # this host's
    hosts: frozenset[Address] = frozenset()  # those of Redis, the store, the servers and the other workers
    services: frozenset[tuple[Address, int]] = frozenset()
    shared: frozenset[Address] = frozenset()  # of a public store, which serves others too

    def serves(self, address: Address, port: int) -> bool:
        """A service on this host may listen at all of its addresses."""
        if self._is_here(address):
            return any(port == used and self._is_here(at) for at, used in self.services)
        return (address, port) in self.services

    def _is_here(self, address: Address) -> bool:
        return address.is_loopback or address.is_unspecified or address in self.own


def refusal(
    address: Address,
    port: int,
    protected: ProtectedAddresses,
    granted: Sequence[AddressRange],
    denied: Sequence[AddressRange],
) -> str | None:
    """Why it may not be dialled. The address is left out, as a job must not learn the private ones."""
    address = unwrapped(address)
    if address.is_unspecified or protected.serves(address, port):
        return "it leads to a service of the fleet itself"
    if not address.is_loopback and (address in protected.own or address in protected.hosts):
        denied = [*denied, ip_network(address)]
    is_granted = any(address in network for network in granted)
    if open_to_guests(address, granted, denied) and (is_granted or address not in protected.shared):
        return None
    return "its address is private or the fleet's own; an operator can grant it in SANDFLEET_EGRESS_ALLOW"


def filter_addresses(
    found: Sequence[str], port: int, protected: ProtectedAddresses, settings: Settings, *, by_proxy: bool
) -> tuple[list[str], str | None]:
    """Those of a name's addresses that may be dialled, or else why the name is refused."""
    reasons = {
        text: refusal(ip_address(text), port, protected, settings.egress_allow, settings.egress_deny)
        for text in found
    }
    allowed = [text for text, reason in reasons.items() if not reason]
    # A proxy is given the name, which its own rules need, and may pick any of the addresses.
    if (reason := next(filter(None, reasons.values()), None)) and (by_proxy or not allowed):
        return [], reason
    return allowed, None
