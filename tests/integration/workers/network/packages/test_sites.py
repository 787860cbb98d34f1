"""The cache under the public registries' names, which these tests learn as a worker does."""

import asyncio
import base64
import hashlib
import json
import os
import shutil

import httpx
import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandfleet.errors import HostError
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.network.packages.registries import plain
from sandfleet_workers.network.packages.upstreams import host_apt, tool_defaults
from tests.support.package_cache import LocalCache
from tests.support.registries import (
    Registries,
    integrity,
    npm_tarball,
    publish_npm,
    publish_python,
    sha256,
    wheel,
)

JSON = {"accept": "application/vnd.pypi.simple.v1+json"}
FILE = "tiny-1.0-py3-none-any.whl"
COREPACK = """
    url: "https://npm.test/npm/-/npm-{}.tgz", url: "https://yarn.test/yarn/-/yarn-{}.tgz",
    url: "https://releases.test/{}/packages/yarnpkg-cli/bin/yarn.js"
"""


@pytest.fixture(scope="module")
def pypi():
    return tool_defaults.pip(Settings.load())


@pytest.fixture
def mirror():
    with Registries() as mirror:
        yield mirror


@pytest.fixture
async def cache(mirror, tmp_path):
    async with LocalCache(tmp_path, **mirror.settings) as cache:
        yield cache


@pytest.fixture
async def without_node(mirror, tmp_path, monkeypatch):
    """The cache of a host that has neither Node nor a stock template."""
    monkeypatch.setenv("PATH", str(tmp_path))
    mirror.add_npm("corepack", "1.0.0", {"dist/lib/corepack.cjs": COREPACK})
    async with LocalCache(tmp_path, cache=tmp_path / "stock", **mirror.settings) as cache:
        yield cache


def publish(mirror, project="tiny", file=FILE, data=None, metadata=None):
    """Return the path that the file has at PyPI."""
    folder = f"{mirror.url}/store/pypi"
    url = publish_python(
        mirror.files, "/simple", folder, project, file, data or wheel("tiny", "1.0"), metadata
    )
    return "packages" + url.removeprefix(folder)


async def test_an_index_has_what_a_lock_file_records_and_nothing_of_the_mirror(cache, mirror, pypi):
    data = wheel("tiny", "1.0")
    path, guest = publish(mirror, data=data, metadata=b"Name: tiny\n"), await cache.guest()
    [file] = (await guest.get(f"{pypi.site}simple/Tiny/", headers=JSON)).json()["files"]
    assert (file["url"], file["size"], file["hashes"]) == (
        pypi.files + path,
        len(data),
        {"sha256": sha256(data)},
    )
    assert file["upload-time"] == "2024-05-06T07:08:09.123456Z"
    assert f'href="{pypi.files}{path}#sha256=' in (await guest.get(f"{pypi.site}simple/tiny/")).text
    assert (await guest.get(file["url"] + ".metadata")).content == b"Name: tiny\n"


async def test_a_mirror_without_pypis_folders_gets_the_links_from_which_pypi_redirects(cache, mirror, pypi):
    data, guest = mirror.add_wheel("tiny", "1.0"), await cache.guest()
    [file] = (await guest.get(f"{pypi.site}simple/tiny/", headers=JSON)).json()["files"]
    assert file["url"] == f"{pypi.files}packages/py3/t/tiny/{FILE}"
    assert (await guest.get(file["url"])).content == data


@pytest.mark.parametrize(
    ("project", "file", "version"),
    [
        ("tiny", FILE, "1.0"),
        ("a-b", "A.b-1.0.tar.gz", "1.0"),
        ("tiny-3d", "tiny-3d-1.0.zip", "1.0"),
        ("tiny", "tiny-1.0-2.tar.gz", "1.0-2"),
    ],
)
async def test_a_file_can_be_the_first_request_and_is_ruled_and_recorded(
    cache, mirror, pypi, project, file, version
):
    publish(mirror, project, file, b"content")
    url = f"{pypi.files}packages/le/ak/leak/{file}"
    denied = await cache.guest({"deny": [f"pypi:{project}"]})
    assert ((await denied.get(url)).status_code, denied.records[0].name) == (403, project)
    guest = await cache.guest({"allow": [f"pypi:{project}"]})
    assert (await guest.get(url)).content == b"content"
    assert [(each.name, each.version, each.sha256) for each in guest.records] == [
        (project, version, sha256(b"content"))
    ]
    assert not any("leak" in path for path, _ in mirror.requests)


async def test_head_and_ranges(cache, mirror, pypi):
    url, guest = pypi.files + publish(mirror, data=b"0123456789"), await cache.guest()
    head = await guest.head(url)
    assert (head.headers["content-length"], head.headers["accept-ranges"], guest.records) == (
        "10",
        "bytes",
        [],
    )
    for asked, expected in {
        "2-4": (206, "bytes 2-4/10", b"234"),
        "7-": (206, "bytes 7-9/10", b"789"),
        "-2": (206, "bytes 8-9/10", b"89"),
        "8-99": (206, "bytes 8-9/10", b"89"),
        "10-": (416, "bytes */10", b""),
        "0-1,4-5": (200, None, b"0123456789"),
    }.items():
        answer = await guest.get(url, headers={"range": f"bytes={asked}"})
        assert (answer.status_code, answer.headers.get("content-range"), answer.content) == expected
        assert guest.records[-1].sha256 == sha256(b"0123456789")


async def test_the_json_api_is_made_from_a_mirror_that_has_only_an_index(cache, mirror, pypi):
    path = publish(mirror, data=wheel("tiny", "1.0", requires=["other>=2"]))
    publish(mirror, file="tiny-2.0.tar.gz", data=b"source")
    guest = await cache.guest({"deny": ["pypi:tiny==2.0"]})
    release = (await guest.get(f"{pypi.site}pypi/tiny/1.0.0/json")).json()
    assert (release["info"]["version"], release["info"]["requires_dist"]) == ("1.0", ["other>=2"])
    assert [(each["url"], each["packagetype"]) for each in release["urls"]] == [
        (pypi.files + path, "bdist_wheel")
    ]
    assert list((await guest.get(f"{pypi.site}pypi/tiny/json")).json()["releases"]) == ["1.0"]
    assert (await guest.get(f"{pypi.site}pypi/tiny/2.0/json")).status_code == 403


async def test_the_json_api_groups_files_that_the_index_lists_apart(cache, mirror, pypi):
    for file in ("tiny-1.0.tar.gz", "tiny-2.0.tar.gz", "tiny-1.0.zip"):
        publish(mirror, file=file)
    found = (await (await cache.guest()).get(f"{pypi.site}pypi/tiny/json")).json()
    assert found["info"]["version"] == "2.0"
    assert {
        version: [each["filename"] for each in files] for version, files in found["releases"].items()
    } == {
        "1.0": ["tiny-1.0.tar.gz", "tiny-1.0.zip"],
        "2.0": ["tiny-2.0.tar.gz"],
    }


async def test_a_host_without_node_learns_npms_and_yarns_names_from_its_upstream(without_node, mirror):
    data, guest = mirror.add_npm("@acme/tiny", "1.0.0"), await without_node.guest()
    for path in ("@acme%2ftiny/1.0.0", "@acme/tiny/latest"):
        manifest = (await guest.get(f"https://yarn.test/{path}")).json()
        assert manifest["dist"]["tarball"] == "https://npm.test/@acme/tiny/-/tiny-1.0.0.tgz"
    assert (await guest.get("https://yarn.test/@acme/tiny/-/tiny-1.0.0.tgz")).content == data
    assert (
        await guest.post("https://npm.test/-/npm/v1/security/advisories/bulk", json={})
    ).status_code == 405


async def test_an_installer_gets_the_short_form_of_a_document(cache, mirror):
    mirror.add_npm("tiny", "1.0.0")
    document, guest = json.loads(mirror.files["/npm/tiny"]), await cache.guest()
    document["versions"]["1.0.0"] |= {"scripts": {"postinstall": "make"}, "dependencies": {"a": "1"}}
    mirror.files["/npm/tiny"] = json.dumps(document).encode()
    for accept, keys in {
        "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8": {"hasInstallScript"},
        "application/json": {"scripts"},
    }.items():
        found = (await guest.get("/npm/tiny", headers={"accept": accept})).json()["versions"]["1.0.0"]
        assert found.keys() == {"name", "version", "dist", "dependencies", *keys}


async def test_yarns_releases_come_from_its_npm_package_under_the_same_rules(without_node, mirror):
    for version in ("4.0.0", "4.1.0"):
        mirror.add_npm("@yarnpkg/cli-dist", version, {"bin/yarn.js": f"yarn {version}"})
    guest = await without_node.guest({"deny": ["npm:@yarnpkg/cli-dist==4.1.*"]})
    url = "https://releases.test/{}/packages/yarnpkg-cli/bin/yarn.js"
    tags = (await guest.get("https://releases.test/tags")).json()
    assert (tags["aliases"]["stable"], tags["tags"]) == ("4.0.0", ["4.0.0"])
    assert (await guest.get(url.format("4.0.0"))).text == "yarn 4.0.0"
    assert (await guest.get(url.format("4.1.0"))).status_code == 403
    assert [each.sha256 for each in guest.records] == [sha256(b"yarn 4.0.0"), None]


@pytest.mark.skipif(not shutil.which("corepack"), reason="this host has no corepack")
async def test_corepack_finds_the_registrys_signature_and_keys(mirror, tmp_path):
    manifest = {"name": "pnpm", "version": "9.0.0", "bin": {"pnpm": "bin/pnpm.cjs"}}
    data = npm_tarball(
        "pnpm", "9.0.0", {"package.json": json.dumps(manifest), "bin/pnpm.cjs": "console.log(42)"}
    )
    key = ec.generate_private_key(ec.SECP256R1())
    signature = key.sign(f"pnpm@9.0.0:{integrity(data)}".encode(), ec.ECDSA(hashes.SHA256()))
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    keys = [{"keyid": "ours", "key": base64.b64encode(public).decode()}]
    signatures = [{"keyid": "ours", "sig": base64.b64encode(signature).decode()}]
    publish_npm(mirror.files, f"{mirror.url}/npm", "pnpm", "9.0.0", data, signatures=signatures)
    mirror.files["/npm/-/npm/v1/keys"] = json.dumps({"keys": keys}).encode()
    (tmp_path / "package.json").write_text('{"packageManager": "pnpm@9.0.0"}')
    async with LocalCache(tmp_path, package_hosts={"npm": ["127.0.0.1"]}, **mirror.settings) as cache:
        guest = await cache.guest(enabled=["npm"], scheme="http")
        served = (await guest.get(f"{guest.address}/-/npm/v1/keys")).json()["keys"]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "COREPACK_NPM_REGISTRY": guest.address}
        env["COREPACK_INTEGRITY_KEYS"] = json.dumps({"npm": served})
        corepack = await asyncio.create_subprocess_exec("corepack", "pnpm", cwd=tmp_path, env=env, stdout=-1)
        assert (await corepack.communicate())[0] == b"42\n"
    assert [each.sha256 for each in guest.records] == [hashlib.sha256(data).hexdigest()]


async def test_a_vm_has_the_names_of_its_own_registries_alone(cache, mirror, pypi):
    publish(mirror)
    guest = await cache.guest(enabled=["apt"])
    assert not guest.sites.ports(httpx.URL(pypi.site).host)
    assert (await guest.get(f"{pypi.site}simple/tiny/")).status_code == 404
    mirrors = {archive: httpx.URL(url).host for archive, url in reversed(host_apt.built_in())}
    domain = mirrors["debian"].partition(".")[2]
    for host in (*mirrors.values(), f"de.{mirrors['ubuntu']}", f"ftp.de.{domain}"):
        assert guest.sites.ports(host) == {80, 443}
    assert not guest.sites.ports(f"salsa.{domain}")
    assert not mirror.requests


async def test_a_link_in_an_upstreams_answer_adds_no_name(cache, mirror):
    mirror.files["/simple/tiny/"] = f'<a href="https://other.test/{FILE}">x</a>'.encode()
    assert "other.test" not in (await (await cache.guest()).get("/pypi/simple/tiny/")).text
    assert not (await cache.guest()).sites.ports("other.test")


async def test_a_project_may_name_the_operators_mirror_itself(mirror, tmp_path):
    own, data = mirror.url.replace("127.0.0.1", "localhost"), mirror.add_npm("tiny", "1.0.0")
    async with LocalCache(tmp_path, npm_url=f"{own}/npm") as cache:
        guest = await cache.guest(enabled=["npm"], scheme="http")
        assert guest.sites.ports("localhost") == {mirror.port}
        tarball = (await guest.get(f"{own}/npm/tiny")).json()["versions"]["1.0.0"]["dist"]["tarball"]
        assert (tarball, (await guest.get(tarball)).content) == (f"{own}/npm/tiny/-/tiny-1.0.0.tgz", data)


async def test_the_addresses_in_a_snapshot_of_the_last_release_still_answer(cache, mirror):
    python, node, guest = (
        mirror.add_wheel("tiny", "1.0"),
        mirror.add_npm("tiny", "1.0.0"),
        await cache.guest(scheme="http"),
    )
    old = "http://packages.sandfleet.internal"
    assert f'href="{old}/_pypi/' in (await guest.get(f"{old}/_pypi/simple/tiny/")).text
    assert (await guest.get(f"{old}/_pypi/files/tiny/{FILE}")).content == python
    assert (await guest.get(f"{old}/tiny/-/tiny-1.0.0.tgz")).content == node


@pytest.mark.parametrize("chunk", [1, 7, 64])
async def test_an_added_registrys_index_names_its_url_wherever_a_chunk_ends(
    mirror, tmp_path, monkeypatch, chunk
):
    monkeypatch.setattr(plain, "CHUNK", chunk)
    text = "".join(f"{'.' * gap}{{0}}/a {mirror.url}/more " for gap in range(20)) + "{0}"
    mirror.files["/m/list"] = text.format(f"{mirror.url}/m").encode()
    sites = [{"url": "https://index.test", "upstream": f"{mirror.url}/m", "indexes": ["list"]}]
    async with LocalCache(tmp_path, registries={"mods": sites}) as cache:
        guest = await cache.guest(enabled=["mods"])
        assert (await guest.get("https://index.test/list")).text == text.format("https://index.test")


async def test_an_added_registry_serves_its_paths_alone_with_rules_and_records(mirror, tmp_path):
    mirror.files["/m/index/config.json"] = f'{{"dl": "{mirror.url}/m/files"}}'.encode()
    mirror.files |= {
        "/m/files/a.test/!big/v1.zip": b"one",
        "/m/files/a.test/!big/v2.zip": b"two",
        "/m/files/x": b"x",
    }
    sites = [
        {"url": "https://index.test", "upstream": f"{mirror.url}/m/index", "indexes": ["config.json"]},
        {
            "url": "https://files.test/f",
            "upstream": f"{mirror.url}/m/files",
            "files": ["{name/}/{version}.zip"],
        },
    ]
    async with LocalCache(tmp_path, registries={"mods": sites}) as cache:
        guest = await cache.guest({"deny": ["mods:a.test/Big==v2"]}, ["mods"])
        assert (await guest.get("https://index.test/config.json?leak")).json() == {
            "dl": "https://files.test/f"
        }
        for method, path, status in [
            *[("GET", "a.test/!big/v1.zip", 200)] * 2,
            ("GET", "a.test/!big/v2.zip", 403),
            ("GET", "x", 404),
            ("GET", "%2e%2e/v1.zip", 404),
            ("PUT", "a.test/!big/v1.zip", 405),
        ]:
            assert (await guest.request(method, f"https://files.test/f/{path}")).status_code == status, path
        with pytest.raises(HostError, match="other is not among this worker's"):
            await cache.guest(enabled=["other"])
    assert [path for path, _ in mirror.requests] == ["/m/index/config.json", "/m/files/a.test/!big/v1.zip"]
    assert {(each.registry, each.name, each.version, each.sha256) for each in guest.records} == {
        ("mods", "a.test/Big", "v1", sha256(b"one")),
        ("mods", "a.test/Big", "v2", None),
    }
