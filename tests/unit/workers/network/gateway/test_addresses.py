"""The rules about addresses, with a stub resolver. Nothing here opens a connection."""

import asyncio
import os
from collections import defaultdict
from ipaddress import ip_address, ip_network

import pytest

from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network import address_discovery
from sandfleet_workers.network.address_discovery import AddressDiscovery, places_in
from sandfleet_workers.network.egress_policy import ProtectedAddresses, refusal
from sandfleet_workers.network.gateway import dialer
from sandfleet_workers.network.gateway.access import EgressDenied, EgressFailed

PUBLIC, OWN, WORKER = "93.184.215.14", "93.184.215.20", "10.1.0.7"
PROTECTED = ProtectedAddresses(
    own=frozenset({ip_address(OWN)}),
    hosts=frozenset({ip_address(WORKER)}),
    services=frozenset({(ip_address(WORKER), 8701), (ip_address("127.0.0.1"), 6379)}),
)


def allowed(address, port=443, granted=(), denied=()):
    ranges = ([ip_network(text) for text in texts] for texts in (granted, denied))
    return refusal(ip_address(address), port, PROTECTED, *ranges) is None


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.169.254"),
        *("168.63.129.16", "224.0.0.1", "255.255.255.255", "198.19.0.1", OWN, WORKER),
        *("::1", "::", "fe80::1", "fd00:ec2::254", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_only_public_addresses_that_are_not_the_fleets_are_open(address):
    assert (allowed(address), allowed(PUBLIC)) == (False, True)


def test_a_grant_opens_its_range_but_a_broad_one_opens_nothing_sensitive():
    assert allowed("10.1.0.8", granted=["10.1.0.0/16"])
    assert not allowed("10.2.0.8", granted=["10.1.0.0/16"])
    for address in ("127.0.0.1", "169.254.169.254", OWN, WORKER):
        assert not allowed(address, granted=["0.0.0.0/0"])
        assert allowed(address, granted=[f"{address}/32"])


def test_no_grant_opens_a_service_of_the_fleet():
    assert not allowed(WORKER, 8701, granted=[f"{WORKER}/32"])
    assert not allowed("127.9.9.9", 6379, granted=["127.0.0.0/8"])
    assert not allowed(OWN, 6379, granted=[f"{OWN}/32"])


def test_the_operator_can_close_a_public_range():
    assert not allowed(PUBLIC, denied=["93.184.215.0/24"])


def test_the_fleets_hosts_are_read_from_its_urls():
    assert places_in("rediss://:pass@r.test/0") == [("r.test", 6379)]
    assert ("b.test", 26380) in places_in("sentinel://a.test,b.test:26380/main/0")
    assert (places_in("unix:///run/redis.sock"), places_in("[::1]:8701")) == ([], [("::1", 8701)])


async def test_the_survey_knows_redis_and_the_other_workers():
    async def workers():
        return [f"http://{WORKER}:8701"]

    settings = Settings.load(redis_url="redis://10.1.0.2", egress_proxy="none")
    protected = await AddressDiscovery(settings, workers).protected()
    assert {(ip_address(WORKER), 8701), (ip_address("10.1.0.2"), 6379)} <= protected.services
    assert ip_address("127.0.0.1") in protected.own


@pytest.fixture
def store_at(tmp_path, monkeypatch):
    """Gives what a worker knows of a store with this AWS config file, where each name has one address."""

    async def nobody():
        return []

    async def store_at(config, addresses, **settings):
        async def resolve(host, port):
            return [addresses[host]]

        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        (tmp_path / "config").write_text(f"[default]\nregion = eu-west-1\n{config}")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setattr(address_discovery, "resolve", resolve)
        loaded = Settings.load(store_url="s3://jobs/fleet", egress_proxy="none", **settings)
        return await AddressDiscovery(loaded, nobody).protected()

    return store_at


@pytest.mark.parametrize(
    "config",
    [
        "endpoint_url = http://store.test:9000",
        "services = ours\n[services ours]\ns3 =\n  endpoint_url = http://store.test:9000",
    ],
)
async def test_a_store_that_only_the_aws_config_file_names_is_protected(store_at, config):
    protected, store = await store_at(config, {"store.test": "10.1.0.3"}), ip_address("10.1.0.3")
    assert refusal(store, 443, protected, [ip_network("10.0.0.0/8")], [])
    assert refusal(store, 9000, protected, [ip_network(store)], [])


async def test_a_buckets_own_host_name_is_protected(store_at):
    addresses = {"store.test": "10.1.0.3", "jobs.store.test": "10.1.0.4"}
    protected = await store_at("endpoint_url = https://store.test", addresses, s3_addressing="virtual")
    assert (ip_address("10.1.0.4"), 443) in protected.services


@pytest.mark.parametrize(("address", "is_open"), [(PUBLIC, True), ("10.1.0.3", False)])
async def test_amazon_s3_is_protected_only_at_a_private_endpoint(store_at, address, is_open):
    protected = await store_at("", defaultdict(lambda: address))
    assert (refusal(ip_address(address), 443, protected, [ip_network("10.0.0.0/8")], []) is None) == is_open


class Known:
    async def protected(self):
        return PROTECTED


@pytest.fixture
def dial(monkeypatch):
    """Gives the addresses that would be dialled, for a name with these answers in turn."""

    async def record(addresses, port):
        return addresses

    monkeypatch.setattr(dialer, "_connect", record)

    async def dial(*answers, **settings):
        answers = list(answers)

        async def resolver(host, port):
            return answers.pop(0)

        own = dialer.Dialer(Settings.load(**{"egress_proxy": "none", **settings}), Known(), resolver)
        return await own.dial("a.test", 443, asyncio.Semaphore())

    return dial


async def test_a_name_with_a_private_address_is_refused_before_dialling_unless_granted(dial):
    with pytest.raises(EgressDenied, match="SANDFLEET_EGRESS_ALLOW") as caught:
        await dial(["10.9.0.1"])
    assert "10.9" not in str(caught.value)
    assert await dial(["10.9.0.1"], egress_allow="10.9.0.0/24") == ["10.9.0.1"]


async def test_only_the_vetted_addresses_of_one_lookup_are_dialled(dial):
    assert await dial(["169.254.169.254", PUBLIC], ["127.0.0.1"]) == [PUBLIC]


async def test_a_proxy_is_not_given_a_name_that_has_any_private_address(dial):
    with pytest.raises(EgressDenied):
        await dial([PUBLIC, "10.9.0.1"], egress_proxy="http://proxy.test:3128")


async def test_a_name_without_an_address_fails(dial):
    with pytest.raises(EgressFailed, match="does not resolve"):
        await dial([])
