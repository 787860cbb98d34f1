"""Pulls from a real container registry through a worker's cache."""

import hashlib
import json
import os
import secrets
from contextlib import asynccontextmanager

import pytest

from sandfleet_workers.network.packages import indexes
from tests.support.oci import Layout, Registry, needs_image_tools
from tests.support.package_cache import LocalCache
from tests.support.token_registry import BASIC, TokenRegistry
from tests.support.vms import archive

pytestmark = [needs_image_tools, pytest.mark.xdist_group("image-registry")]

INDEX = "application/vnd.oci.image.index.v1+json"


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def new_image(folder, size=100):
    """With a layer that no other has."""
    (layer := folder / "layer.tar").write_bytes(archive(("file", os.urandom(size), {})))
    return Layout(folder / secrets.token_hex(4)).add_layer(layer)


def under_an_index(image):
    entry = image.descriptor | {"platform": {"os": "linux", "architecture": "amd64"}}
    index = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    (image.folder / "blobs" / digest_of(index).replace(":", "/")).write_bytes(index)
    top = image.descriptor | {"mediaType": INDEX, "digest": digest_of(index), "size": len(index)}
    (image.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
    return image


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    with TokenRegistry(folder := tmp_path_factory.mktemp("hub")) as hub:
        hub.push(under_an_index(new_image(folder)), "team/app:1", "--all")
        hub.push(new_image(folder, 2 << 20), "team/app:2", "--format=v2s2")
        hub.push(new_image(folder), "private/app:1")
        yield hub


@pytest.fixture
def hub(shared_hub):
    shared_hub.tokens.requests.clear()
    shared_hub.blobs.requests.clear()
    shared_hub.tokens.answer, shared_hub.lifetime = None, 3600
    return shared_hub


@asynccontextmanager
async def guest_of(hub, folder, rules=None, login=None, **settings):
    async with LocalCache(folder, **hub.settings(login) | settings) as cache:
        guest = await cache.guest(rules, ["hub"], private=["hub"])
        guest.cache = cache
        yield guest


async def pull(guest, name, reference):
    """As Docker does. Returns the digests, from the top to the last layer."""
    head = (await guest.head(f"/v2/{name}/manifests/{reference}")).raise_for_status()
    digests = [head.headers["docker-content-digest"]]
    while True:
        answer = (await guest.get(f"/v2/{name}/manifests/{digests[-1]}")).raise_for_status()
        assert digest_of(answer.content) == digests[-1]
        if answer.headers["content-type"] != INDEX:
            break
        assert int(head.headers["content-length"]) == len(answer.content)
        digests.append(answer.json()["manifests"][0]["digest"])
    for blob in (answer.json()["config"], *answer.json()["layers"]):
        content = (await guest.get(f"/v2/{name}/blobs/{blob['digest']}")).raise_for_status().content
        assert digest_of(content) == blob["digest"]
        digests.append(blob["digest"])
    return digests


async def refusal(guest, path, method="GET"):
    answer = await guest.request(method, f"/v2/{path}")
    return answer.status_code, answer.json()["errors"][0]["message"]


async def test_a_pull_takes_one_token_which_no_other_host_sees_and_is_recorded_under_its_tag(hub, tmp_path):
    async with guest_of(hub, tmp_path) as guest:
        assert (await guest.get("/v2/")).headers["docker-distribution-api-version"] == "registry/2.0"
        digests = await pull(guest, "team/app", "1")
    assert len(digests) == 4
    assert hub.tokens.requests == [
        ({"scope": ["repository:team/app:pull"], "service": ["registry.test"]}, None)
    ]
    assert [headers["authorization"] for _, headers in hub.blobs.requests] == [None, None]
    recorded = {(each.registry, each.name, each.version, f"sha256:{each.sha256}") for each in guest.records}
    assert recorded == {("hub", "team/app", "1", digest) for digest in digests}


async def test_dockers_own_format_keeps_its_type(hub, tmp_path):
    async with guest_of(hub, tmp_path) as guest:
        answer = await guest.get("/v2/team/app/manifests/2")
    assert answer.headers["content-type"] == "application/vnd.docker.distribution.manifest.v2+json"


async def test_a_moved_tag_is_followed_and_what_is_cached_outlasts_an_outage(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "FRESH_FOR", 0.0)
    async with guest_of(hub, tmp_path) as guest:
        hub.push(new_image(tmp_path), "moving:latest")
        first = await pull(guest, "moving", "latest")
        hub.push(new_image(tmp_path), "moving:latest")
        second = await pull(guest, "moving", "latest")
        assert first[0] != second[0]
        hub.registry.stop()
        try:
            assert await pull(guest, "moving", "latest") == second
            assert await pull(guest, "moving", first[0]) == first
            assert (await refusal(guest, "moving/manifests/other"))[0] == 502
        finally:
            hub.registry.start()


async def test_an_expired_token_is_replaced(hub, tmp_path):
    async with guest_of(hub, tmp_path) as guest:
        hub.lifetime = -1800
        assert (await refusal(guest, "team/app/manifests/1"))[0] == 424
        hub.lifetime = 3600
        await pull(guest, "team/app", "1")
    assert len(hub.tokens.requests) == 2


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"token": 3}', b'{"token": "a\\r\\nb: c"}'])
async def test_a_token_service_that_sends_no_token_is_named(hub, tmp_path, body):
    hub.tokens.answer = body
    async with guest_of(hub, tmp_path) as guest:
        status, message = await refusal(guest, "team/app/manifests/1")
    assert (status, "token service of the hub upstream sent no token" in message) == (502, True)


async def test_the_login_goes_only_to_the_token_service_and_serves_only_those_who_are_granted_it(
    hub, tmp_path
):
    async with guest_of(hub, tmp_path, login=Registry.LOGIN) as guest:
        digests = await pull(guest, "private/app", "1")
        stranger = await guest.cache.guest(None, ["hub"])
        for path in ("manifests/1", f"manifests/{digests[0]}", f"blobs/{digests[-1]}"):
            status, message = await refusal(stranger, f"private/app/{path}")
            assert (status, "private_packages has hub" in message) == (403, True)
    assert [login for _, login in hub.tokens.requests] == [BASIC]
    assert {headers["authorization"] for _, headers in hub.blobs.requests} == {None}


@pytest.mark.parametrize(("login", "said"), [(None, "wants a login"), ("tester:wrong", "refuses the login")])
async def test_a_missing_or_wrong_login_is_named(hub, tmp_path, login, said):
    async with guest_of(hub, tmp_path, login=login) as guest:
        assert f"{said} in SANDFLEET_REGISTRIES" in (await refusal(guest, "private/app/manifests/1"))[1]


async def test_a_registry_without_tokens_gets_the_login_itself(hub, tmp_path):
    with Registry(tmp_path / "plain", login=True) as registry:
        registry.push(new_image(tmp_path), "app:1")
        upstream = f"http://{Registry.LOGIN}@{registry.address}"
        sites = [{"url": "https://registry.test", "images": True, "upstream": upstream}]
        async with guest_of(hub, tmp_path, registries={"hub": sites}) as guest:
            assert len(await pull(guest, "app", "1")) == 3


async def test_other_hosts_of_the_upstream_follow_the_address_rules(hub, tmp_path):
    async with guest_of(hub, tmp_path, egress_allow=[]) as guest:
        assert "private address" in (await refusal(guest, "team/app/manifests/1"))[1]
    assert hub.tokens.requests == []
    async with guest_of(hub, tmp_path, egress_allow=hub.tokens.server_address[0]) as guest:
        layer = (await guest.get("/v2/team/app/manifests/2")).json()["layers"][0]["digest"]
        assert "private address" in (await refusal(guest, f"team/app/blobs/{layer}"))[1]
    assert hub.blobs.requests == []


async def test_what_does_not_match_its_digest_is_neither_served_nor_kept(hub, tmp_path):
    hub.push(new_image(tmp_path), "damaged:1")
    async with guest_of(hub, tmp_path / "first") as guest:
        manifest, _, layer = await pull(guest, "damaged", "1")
    whole = {digest: hub.file_of(digest).read_bytes() for digest in (manifest, layer)}
    hub.file_of(layer).write_bytes(whole[layer][::-1])
    hub.file_of(manifest).write_bytes(whole[manifest].replace(layer.encode(), digest_of(b"").encode()))
    async with guest_of(hub, tmp_path / "second") as guest:
        for path in ("manifests/1", f"manifests/{manifest}", f"blobs/{layer}"):
            status, message = await refusal(guest, f"damaged/{path}")
            assert (status, "does not have the" in message) == (403, True), path
        for digest, content in whole.items():
            hub.file_of(digest).write_bytes(content)
        assert (await pull(guest, "damaged", "1"))[-1] == layer


async def test_only_reads_of_images_reach_the_upstream(hub, tmp_path):
    writes = [("POST", "blobs/uploads/"), ("PUT", "manifests/3"), ("DELETE", "manifests/1")]
    others = ["_catalog", "team/app/tags/list", "Team/app/manifests/1", "team/%2e%2e/app/manifests/1"]
    others += ["team/app/blobs/1", "team/app/manifests/md5:00", "a" * 256 + "/manifests/1"]
    async with guest_of(hub, tmp_path, login=Registry.LOGIN) as guest:
        for method, path in writes:
            assert await refusal(guest, f"team/app/{path}", method) == (
                405,
                "sandfleet: the package cache is read-only",
            )
        assert {(await refusal(guest, path))[0] for path in others} == {404}
    assert hub.tokens.requests == []


async def test_a_refused_name_or_tag_is_recorded_and_never_asked_for(hub, tmp_path):
    rules = {"allow": ["hub:team/*"], "deny": ["hub:team/app==2"]}
    async with guest_of(hub, tmp_path, rules) as guest:
        assert "not on the tenant's allow list" in (await refusal(guest, "private/app/manifests/1"))[1]
        assert "deny list" in (await refusal(guest, "team/app/manifests/2"))[1]
    assert [(each.name, each.version) for each in guest.records if each.denied] == [
        ("private/app", "1"),
        ("team/app", "2"),
    ]
    assert hub.tokens.requests == []


@pytest.mark.parametrize(
    "rules",
    [
        {"pin": ["hub:team/app==1"]},
        {"allow": ["hub:team/app==1*"]},
        {"deny": ["hub:team/app==2"]},
        {"deny": ["hub:team/app==SECOND"]},
    ],
    ids=str,
)
async def test_no_digest_gets_round_a_rule_even_for_what_is_cached(hub, tmp_path, rules):
    async with guest_of(hub, tmp_path) as free:
        manifest, _, layer = await pull(free, "team/app", "2")
        guest = await free.cache.guest(json.loads(json.dumps(rules).replace("SECOND", manifest)), ["hub"])
        await pull(guest, "team/app", "1")
        for path in ("manifests/2", f"manifests/{manifest}", f"blobs/{layer}"):
            assert (await refusal(guest, f"team/app/{path}"))[0] == 403, path
        assert (await refusal(free, f"private/app/blobs/{layer}"))[0] == 424


async def test_a_rule_can_pin_a_digest_or_limit_the_size_of_a_layer(hub, tmp_path):
    async with guest_of(hub, tmp_path) as free:
        digests, large = await pull(free, "team/app", "1"), (await pull(free, "team/app", "2"))[-1]
        pinned = await free.cache.guest({"pin": [f"hub:team/app=={digests[0]}"]}, ["hub"])
        assert await pull(pinned, "team/app", digests[0]) == digests
        assert (await refusal(pinned, "team/app/manifests/2"))[0] == 403
        limited = await free.cache.guest({"max_size": "1M"}, ["hub"])
        await pull(limited, "team/app", "1")
        assert "the tenant's max_size" in (await refusal(limited, f"team/app/blobs/{large}"))[1]
