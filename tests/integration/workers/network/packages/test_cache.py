"""The cache between a test registry and an HTTP client, with no VM in the way."""

import asyncio
from contextlib import AsyncExitStack

import httpx
import pytest
from structlog.testing import capture_logs

from sandfleet.models.spec.network import PackageRules
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.address_discovery import AddressDiscovery
from sandfleet_workers.network.packages.errors import PackageDenied
from sandfleet_workers.network.packages.rules import VersionRules
from sandfleet_workers.network.packages.upstreams.client import EgressGuard
from sandfleet_workers.vm.disk_space import OldestFirst
from tests.support.package_cache import LocalCache, workers
from tests.support.registries import SUITE, Registries, sha256

WHEEL = "/pypi/packages/tiny/tiny-1.0-py3-none-any.whl"


@pytest.fixture
def registries():
    with Registries() as registries:
        yield registries


@pytest.fixture
async def connect(registries, tmp_path):
    async with AsyncExitStack() as stack:

        async def connect(rules=None, enabled=("pypi", "npm", "apt"), private=(), **settings):
            cache = await stack.enter_async_context(
                LocalCache(tmp_path, **{**registries.settings, **settings})
            )
            return await cache.guest(rules, enabled, private)

        yield connect


async def test_many_who_ask_at_once_share_one_download_which_is_recorded(connect, registries):
    wheel, guest = registries.add_wheel("tiny", "1.0", padding=1 << 20), await connect()
    answers = await asyncio.gather(*(guest.get(WHEEL) for _ in range(8)))
    assert {answer.content for answer in answers} == {wheel}
    assert [path.rpartition(".")[2] for path, _ in registries.requests] == ["/simple/tiny/", "whl"]
    assert {(each.name, each.version, each.sha256) for each in guest.records} == {
        ("tiny", "1.0", sha256(wheel))
    }


async def test_nothing_of_a_guests_request_but_a_packages_name_reaches_the_upstream(connect, registries):
    registries.add_wheel("tiny", "1.0")
    guest = await connect(
        pypi_url=registries.url.replace("//", "//me:hunter2@") + "/simple", enabled=["pypi"], private=["pypi"]
    )
    page = await guest.get("/pypi/simple/tiny/?leak=1", headers={"x-leak": "1", "cookie": "leak"})
    assert (page.status_code, str(registries.port) in page.text) == (200, False)
    for method, path, status in [
        ("PUT", WHEEL, 405),
        ("GET", "/pypi/packages/tiny/leak", 404),
        ("GET", "/pypi/simple/%2e%2e/leak", 404),
        ("GET", "/npm/leak", 404),
    ]:
        assert (await guest.request(method, path)).status_code == status, path
    [(path, headers)] = registries.requests
    assert ("leak" in f"{path} {headers}", headers["authorization"]) == (False, "Basic bWU6aHVudGVyMg==")


async def test_a_file_that_does_not_match_its_index_is_neither_served_nor_kept(connect, registries):
    wheel, guest = registries.add_wheel("tiny", "1.0"), await connect()
    [path] = [path for path in registries.files if path.endswith(".whl")]
    registries.files[path] = wheel[:-1] + b"x"
    assert (await guest.get(WHEEL)).is_error
    registries.files[path] = wheel
    assert (await guest.get(WHEEL)).content == wheel


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"deny": ["pypi:Ti*"]}, "deny list"),
        ({"deny": ["pypi:tiny==1.0.0"]}, "deny list"),
        ({"allow": ["pypi:other", "npm:tiny"]}, "not on the tenant's allow list"),
        ({"pin": ["pypi:tiny==2.*"]}, "pins pypi:tiny to version 2.*"),
        ({"max_size": "1M"}, "max_size"),
    ],
)
async def test_rules_hold_also_for_a_file_that_another_tenant_has_cached(connect, registries, rules, cause):
    registries.add_wheel("tiny", "1.0", padding=2 << 20)
    assert (await (await connect()).get(WHEEL)).is_success
    guest = await connect(rules)
    answer = await guest.get(WHEEL)
    assert (answer.status_code, cause in answer.text, cause in guest.records[0].denied) == (403, True, True)


async def test_npm_and_apt_files_are_ruled_by_their_true_version(connect, registries):
    registries.add_npm("tiny", "1.0.0")
    registries.add_deb("tiny", "1.0")
    guest = await connect({"deny": ["npm:tiny==1.*", "apt:tiny==1.0"]})
    assert (await guest.get(f"/apt/debian/dists/{SUITE}/Release")).is_success
    for path in ("/npm/tiny/-/tiny-1.0.0.tgz", "/apt/debian/pool/main/tiny_1.0_all.deb"):
        assert (await guest.get(path)).status_code == 403
    assert not any(path.endswith((".tgz", ".deb")) for path, _ in registries.requests)


async def test_apt_installs_though_the_cache_has_yielded_its_files_since_the_update(
    connect, registries, tmp_path
):
    registries.add_deb("tiny", "1.0")
    guest = await connect()
    assert (await guest.get(f"/apt/debian/dists/{SUITE}/Release")).is_success
    assert OldestFirst(tmp_path / "cache").delete(1 << 30)
    assert (await guest.get("/apt/debian/pool/main/tiny_1.0_all.deb")).status_code == 200


async def test_a_list_is_fetched_from_the_folder_that_apt_asks_for(connect, registries):
    """Though another has the same hash, and the mirror has only an old copy of that."""
    folder, new = f"/debian/dists/{SUITE}", b"the same for all architectures"
    listed = "".join(f" {sha256(new)} {len(new)} main/binary-{each}/Packages\n" for each in ("all", "amd64"))
    registries.files[f"{folder}/InRelease"] = f"Suite: a\nAcquire-By-Hash: yes\nSHA256:\n{listed}".encode()
    registries.files[f"{folder}/main/binary-all/Packages"] = b"old"
    registries.files[f"{folder}/main/binary-amd64/Packages"] = new
    guest, path = await connect(), f"/apt{folder}/main/binary-{{}}/by-hash/SHA256/{sha256(new)}"
    with capture_logs() as logged:
        assert (await guest.get(path.format("all"))).status_code == 403
    stale = f"dists/{SUITE}/main/binary-all/Packages"
    assert guest.records[0].denied.startswith(f"{stale} from the apt upstream does not have the sha256")
    assert [(each["file"], each["found"]) for each in logged] == [(stale, sha256(b"old"))]
    assert (await guest.get(path.format("amd64"))).content == new


async def test_the_cache_stays_within_its_size(connect, registries, tmp_path):
    guest = await connect(package_cache="3M")
    for number in range(5):
        wheel = registries.add_wheel(f"big{number}", "1.0", padding=1 << 20)
        assert (await guest.get(WHEEL.replace("tiny", f"big{number}"))).content == wheel
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/*")) <= 3 << 20


def guard(*found, **settings):
    """For an upstream at 10.0.0.1, where any other name has these addresses. It never dials."""

    async def resolver(host, port):
        return ["10.0.0.1"] if host == "index.test" else list(found)

    loaded = Settings.load(egress_proxy="none", **settings)
    return EgressGuard(loaded, httpx.URL("https://index.test/"), AddressDiscovery(loaded, workers), resolver)


async def test_a_link_from_the_upstream_to_a_private_address_is_not_followed():
    assert await guard().allowed_addresses("index.test", 443) == ["10.0.0.1"]
    assert await guard("10.0.0.1").allowed_addresses("files.test", 443) == ["10.0.0.1"]
    with pytest.raises(PackageDenied):
        await guard("10.0.0.2").allowed_addresses("files.test", 443)
    assert await guard("10.0.0.2", egress_allow="10.0.0.0/8").allowed_addresses("files.test", 443) == [
        "10.0.0.2"
    ]


@pytest.mark.parametrize("granted", ["0.0.0.0/0", "10.0.0.0/8"])
@pytest.mark.parametrize("address", ["127.0.0.2", "169.254.0.9", "10.0.0.7", "10.9.0.1"])
async def test_a_broad_grant_opens_no_more_to_a_link_than_to_a_guest(address, granted):
    with pytest.raises(PackageDenied):
        await guard(address, egress_allow=granted, egress_deny="10.9.0.0/16").allowed_addresses(
            "files.test", 443
        )


@pytest.mark.parametrize("other", ["10.0.0.1", "10.8.0.1"])
async def test_a_proxy_is_not_given_a_link_that_has_any_private_address(other):
    mixed = guard(other, "10.0.0.2", egress_allow="10.8.0.0/16")
    assert await mixed.allowed_addresses("files.test", 443) == [other]
    with pytest.raises(PackageDenied):
        await mixed.allowed_addresses("files.test", 443, by_proxy=True)


def test_a_python_name_cannot_slip_past_a_rule_by_its_spelling():
    assert VersionRules.of(PackageRules(deny=["pypi:bad-name"]), "pypi", "Bad_.Name").refusal(None)
