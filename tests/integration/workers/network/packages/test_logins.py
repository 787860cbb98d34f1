"""Who may read through the login that a worker's host has for a registry."""

import os
from contextlib import asynccontextmanager

import pytest

from tests.support.package_cache import LocalCache
from tests.support.registries import SUITE, Registries
from tests.support.tls import make_certificates

LOGIN = "Basic bWU6aHVudGVyMg=="
ALL = ("pypi", "npm", "apt")
PATHS = {
    "pypi": ["/pypi/simple/ours/", "/pypi/packages/ours/ours-1.0-py3-none-any.whl"],
    "npm": ["/npm/ours", "/npm/ours/-/ours-1.0.0.tgz"],
    "apt": [f"/apt/debian/dists/{SUITE}/Release", "/apt/debian/pool/main/ours_1.0_all.deb"],
}


@pytest.fixture
def registries():
    with Registries(LOGIN) as registries:
        registries.add_wheel("ours", "1.0")
        registries.add_npm("ours", "1.0.0")
        registries.add_deb("ours", "1.0")
        yield registries


@pytest.fixture
def host_npm(tmp_path, monkeypatch, registries):
    """Gives the host an .npmrc, and an npm whose built-in registry is the test's."""

    def write(*lines):
        for name in [name for name in os.environ if name.lower().startswith("npm_config_")]:
            monkeypatch.delenv(name)
        (tmp_path / "npm").write_text(f"#!/bin/sh\necho registry={registries.url}/npm/\n")
        (tmp_path / "npm").chmod(0o755)
        (tmp_path / "npmrc").write_text("\n".join(lines))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setenv("npm_config_userconfig", str(tmp_path / "npmrc"))

    return write


@asynccontextmanager
async def guests(folder, *grants, **settings):
    """A guest of one worker for each list of granted registries."""
    async with LocalCache(folder, **settings) as cache:
        yield [await cache.guest(private=private) for private in grants]


async def statuses(guest, paths):
    return [(await guest.get(path)).status_code for path in paths]


async def assert_refused(guest, registry, paths):
    for path in paths:
        answer = await guest.get(path)
        assert (answer.status_code, f"private_packages has {registry}" in answer.text) == (403, True), path


def with_login(registries):
    return {name: value.replace("//", "//me:hunter2@") for name, value in registries.settings.items()}


@pytest.mark.parametrize("registry", ALL)
async def test_only_a_granted_tenant_reads_through_a_login_even_once_cached(registries, tmp_path, registry):
    registries.public_files.update(registries.files)  # a stranger's packages, with the same names
    others = [each for each in ALL if each != registry]
    async with guests(tmp_path, [registry], others, **with_login(registries)) as (granted, other):
        await assert_refused(other, registry, PATHS[registry])
        assert not registries.requests
        assert await statuses(granted, PATHS[registry]) == [200, 200]
        await assert_refused(other, registry, PATHS[registry])


async def test_what_a_login_fetched_stays_closed_after_the_login_is_removed(registries, tmp_path):
    paths = [path for each in PATHS.values() for path in each]
    async with guests(tmp_path, ALL, **with_login(registries)) as [granted]:
        assert set(await statuses(granted, paths)) == {200}
    registries.__exit__()  # in an outage, the cache serves whatever it has
    async with guests(tmp_path, [], **registries.settings) as [other]:
        assert 200 not in await statuses(other, paths)


@pytest.mark.parametrize("kind", ["netrc", "client certificate"])
async def test_a_login_of_the_hosts_pip_needs_the_grant(registries, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PIP_INDEX_URL", f"{registries.url}/simple")
    if kind == "netrc":
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    else:
        tls = make_certificates(tmp_path)
        (tmp_path / "both.pem").write_text(tls.cert.read_text() + tls.key.read_text())
        monkeypatch.setenv("PIP_CLIENT_CERT", str(tmp_path / "both.pem"))
        registries.public_files.update(registries.files)
    async with guests(tmp_path, ["pypi"], []) as (granted, other):
        assert await statuses(granted, PATHS["pypi"]) == [200, 200]
        await assert_refused(other, "pypi", PATHS["pypi"])


async def test_the_public_registry_is_read_without_the_hosts_login_for_it(registries, host_npm, tmp_path):
    registries.add_npm("open", "1.0.0")
    registries.public_files.update({path: data for path, data in registries.files.items() if "open" in path})
    host_npm(f"//127.0.0.1:{registries.port}/:_auth={LOGIN.split()[1]}")
    async with guests(tmp_path, ["npm"], []) as (granted, other):
        assert await statuses(granted, PATHS["npm"]) == [200, 200]
        registries.requests.clear()
        assert await statuses(other, [*PATHS["npm"], "/npm/open", "/npm/open/-/open-1.0.0.tgz"]) == [
            404,
            404,
            200,
            200,
        ]
        assert "private_packages has npm" in (await other.get("/npm/ours")).text
    assert not any(headers["authorization"] for _, headers in registries.requests)


async def test_a_private_scope_is_never_served_from_the_public_registry(registries, host_npm, tmp_path):
    registries.add_npm("@acme/ours", "1.0.0")
    registries.public_files.update(registries.files)
    private = f"//127.0.0.1:{registries.port}/private/"
    host_npm(f"@acme:registry=http:{private}", f"{private}:_authToken=secret")
    async with guests(tmp_path, []) as [other]:
        await assert_refused(other, "npm", ["/npm/@acme/ours", "/npm/@acme/ours/-/ours-1.0.0.tgz"])
        assert not registries.requests
        assert await statuses(other, PATHS["npm"]) == [200, 200]
