"""Which addresses the fleet may connect to when a tenant names them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Address = IPv4Address | IPv6Address
AddressRange = IPv4Network | IPv6Network
Resolver = Callable[[str, int], Awaitable[Sequence[str]]]

# A tenant's slow name server must not take the threads that VMs are started with.
_LOOKUPS = ThreadPoolExecutor(64, "lookup")
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_LOCAL = tuple(map(ip_network, ("127.0.0.0/8", "::1/128", "169.254.0.0/16", "fe80::/10")))
_NOT_PUBLIC = (
    IPv4Network("192.0.0.0/24"),  # older Pythons call all of it global but for a few addresses
    IPv4Network("168.63.129.16/32"),  # in a public range, but on Azure it is the host's own agent
    IPv4Network("224.0.0.0/4"),  # multicast
)


async def resolve(host: str, port: int, threads: Executor = _LOOKUPS) -> list[str]:
    """As the host's own programs would."""
    found = await asyncio.get_running_loop().run_in_executor(
        threads, lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one embeds, if any."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def may_dial(address: Address, granted: Iterable[AddressRange]) -> bool:
    """True for a public address, and for any other in a range that the operator granted."""
    address = unwrapped(address)
    if any(address in network for network in granted):
        return True
    if isinstance(address, IPv6Address):
        return address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def open_to_guests(address: Address, granted: Iterable[AddressRange], denied: Iterable[AddressRange]) -> bool:
    """Loopback, link-local and denied ranges need a grant within them: a broader one leaves them shut."""
    address = unwrapped(address)
    grants = [network for network in granted if address in network]
    guarded = [network for network in (*_LOCAL, *denied) if address in network]
    meant = all(any(grant.prefixlen >= network.prefixlen for grant in grants) for network in guarded)
    return meant and may_dial(address, grants)
