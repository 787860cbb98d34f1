"""The decision alone: nothing here resolves a name or opens a socket."""

from ipaddress import ip_address, ip_network

import httpx
import pytest

from sandfleet_workers.network.addresses import may_dial
from sandfleet_workers.webhooks import WebhookRefused, allowed_addresses

PUBLIC = "93.184.216.34"


def wrapped(address):
    """An IPv4 address, and the IPv6 addresses that lead to it."""
    digits = ip_address(address).packed.hex(":", 2)
    return [
        ip_address(form) for form in (address, f"::ffff:{digits}", f"64:ff9b::{digits}", f"2002:{digits}::")
    ]


def resolving_to(*addresses):
    async def resolver(host, port):
        resolver.asked.append((host, port))
        return addresses

    resolver.asked = []
    return resolver


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "10.0.0.1", "172.31.255.255", "192.168.0.1", "100.100.100.200"),
        *("169.254.169.254", "168.63.129.16", "192.0.0.192", "198.19.0.1", "224.0.0.1", "255.255.255.255"),
    ],
)
def test_an_inner_address_is_refused_in_every_wrapping(address):
    assert [may_dial(form, []) for form in wrapped(address)] == [False] * 4


@pytest.mark.parametrize(
    "address",
    ["::", "::1", "::7f00:1", "fe80::1%eth0", "fd00:ec2::254", "ff0e::1", "2001::1", "64:ff9b:1::1"],
)
def test_an_inner_ipv6_address_is_refused(address):
    assert not may_dial(ip_address(address), [])


def test_a_public_address_needs_no_grant():
    assert all(may_dial(form, []) for form in [*wrapped(PUBLIC), ip_address("2606:2800:220:1::1")])


def test_a_grant_opens_its_range_and_no_more():
    granted = [ip_network("10.1.0.0/16"), ip_network("fd00:1::/32")]
    addresses = ("10.1.255.255", "fd00:1::5", "10.2.0.0", "fd00:2::5")
    assert [may_dial(ip_address(each), granted) for each in addresses] == [True, True, False, False]


async def test_a_name_is_looked_up_once_and_only_its_allowed_addresses_are_kept():
    resolver = resolving_to("10.0.0.1", PUBLIC, "::1")
    assert await allowed_addresses(httpx.URL("https://bücher.test/hook"), [], resolver) == [PUBLIC]
    assert resolver.asked == [("xn--bcher-kva.test", 443)]


async def test_a_name_with_only_inner_addresses_is_refused_without_telling_them():
    with pytest.raises(WebhookRefused, match="SANDFLEET_WEBHOOK_ALLOW") as caught:
        await allowed_addresses(httpx.URL("http://hook.test"), [], resolving_to("10.0.0.1"))
    assert "10.0.0.1" not in str(caught.value)
