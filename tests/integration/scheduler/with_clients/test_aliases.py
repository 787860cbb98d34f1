"""Image aliases through the SDK, the command line, HTTP and the Inspect provider."""

import asyncio
import json
import subprocess

import pytest

from sandfleet import AsyncClient, Client, Forbidden, InvalidRequest, NotFound, TooLarge
from sandfleet.adapters.builds import TaskBuilder
from sandfleet.inspect import _plan
from sandfleet.inspect._config import describe
from sandfleet.models.fleet import TenantRules
from sandfleet.transfer.builds import submission as builds
from sandfleet_scheduler import image_aliases
from sandfleet_scheduler.scheduling.recount import recount
from tests.integration.scheduler.with_clients.test_sdk import call
from tests.support.cluster import SANDFLEET, clean_environment

IMAGE = "registry.test/team/app:1"


class Pulled(Exception):
    pass


@pytest.fixture(autouse=True)
def no_registry(monkeypatch):
    def pull(source, **_):
        raise Pulled(source)

    monkeypatch.setattr(builds, "packed", pull)


@pytest.fixture
async def admin(connect, worker):
    """Its tenant has app@1 and app@2."""
    admin = await connect("acme", ["admin"])
    for _ in range(2):
        await worker.build(admin, "app")
    return admin


@pytest.fixture
async def sdk(cluster, admin):
    async with cluster.client(token=admin.token.token, kind=AsyncClient) as sdk:
        yield sdk


@pytest.fixture
def bases(sdk, tmp_path):
    """The templates that a build of this Dockerfile is pinned to."""

    async def bases(dockerfile):
        (tmp_path / "Dockerfile").write_text(dockerfile)
        job = await sdk.build_template("made", context=tmp_path)
        return (await sdk.spec(job.id))["bases"]

    return bases


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_an_alias_is_set_replaced_listed_removed_and_audited(cluster, admin, sdk, kind):
    client = cluster.client(token=admin.token.token, kind=kind)
    made = await call(client.alias_template, "library/python", "app")
    assert dict(made) == {"image": "python:latest", "template": "app", "resolved": "app@2"}
    for _ in range(2):  # a repeat is no further event
        replaced = await call(client.alias_template, "python:latest", "app@1")
    other = await call(client.alias_template, IMAGE, "base")
    assert await call(client.template_aliases) == [replaced, other]
    asked = ("python", "python:3", "no image")
    assert [await call(client.template_aliases, name) for name in asked] == [[replaced], [], []]
    assert await call(client.unalias_template, "python") == replaced
    with pytest.raises(NotFound, match="python:latest has no alias"):
        await call(client.unalias_template, "python")
    await call(client.close)
    events = [each async for each in sdk.audit("app") if "image" in each]
    assert [(each["event"], each["template"]) for each in events] == [
        ("template.aliased", "app"),
        ("template.aliased", "app@1"),
        ("template.unaliased", "app@1"),
    ]
    assert {(each["image"], each["actor"]) for each in events} == {
        ("python:latest", f"token {admin.token.id}")
    }


async def test_a_wrong_alias_is_refused(sdk):
    for image, template, error, says in [
        ("Python", "app", InvalidRequest, "not the name of an image"),
        ("library/scratch", "app", InvalidRequest, "empty image"),
        (IMAGE, "app:1", InvalidRequest, "template: "),
        (IMAGE, "other", NotFound, "no template other"),
        (IMAGE, "app@3", NotFound, "no template app@3"),
        (IMAGE, "base@99", NotFound, "no template base@99"),
    ]:
        with pytest.raises(error, match=says):
            await sdk.alias_template(image, template)
    assert await sdk.template_aliases() == []


async def test_a_name_follows_the_current_version_and_a_version_stays(sdk, bases):
    await sdk.alias_template(IMAGE, "app")
    await sdk.alias_template("python", "app@2")
    dockerfile = f"FROM {IMAGE}\nCOPY --from=library/python:latest /a /a\n"
    assert await bases(dockerfile) == {IMAGE: "app@2", "library/python:latest": "app@2"}
    mounts = f"--mount=from=python,target=/a --mount=type=cache,from={IMAGE},target=/b"
    assert await bases(mounting := f"FROM scratch\nRUN {mounts} true") == {"python": "app@2", IMAGE: "app@2"}
    await sdk.rollback_template("app")
    assert await bases(mounting) == {"python": "app@2", IMAGE: "app@1"}
    assert await bases(dockerfile) == {IMAGE: "app@1", "library/python:latest": "app@2"}
    with pytest.raises(Pulled):
        await bases("FROM registry.test/team/app:2")


async def test_an_alias_comes_before_a_template_only_where_an_image_is_named(sdk, bases):
    await sdk.alias_template("app", "app@1")
    assert await bases("FROM app\nCOPY --from=app@2 /a /a") == {"app": "app@1", "app@2": "app@2"}
    assert await bases("FROM scratch AS app\nFROM app") == {}
    based = await sdk.build_template("made", base="app")
    assert list((await sdk.spec(based.id))["bases"].values()) == ["app@2"]
    assert (await (await sdk.submit("true", template="app")).status()).template == "app@2"


async def test_an_image_whose_template_is_removed_is_not_pulled(sdk, admin, worker, bases):
    await sdk.alias_template(IMAGE, "app")
    await sdk.alias_template("python", "app@2")
    await sdk.remove_template("app")
    assert [each.resolved for each in await sdk.template_aliases()] == [None, None]
    with pytest.raises(InvalidRequest, match=f"{IMAGE} is an alias for the template app, which was removed"):
        await bases(f"FROM {IMAGE}")
    await worker.build(admin, "app")
    assert [each.resolved for each in await sdk.template_aliases()] == [None, "app@3"]
    await sdk.unalias_template(IMAGE)
    with pytest.raises(Pulled):
        await bases(f"FROM {IMAGE}")


async def test_an_alias_is_its_tenants_alone_and_passes_no_policy(sdk, connect, bases):
    await sdk.alias_template(IMAGE, "base")
    rival, build = await connect("rival"), {"recipe": {"dockerfile": f"FROM {IMAGE}"}}
    assert (await rival.json("GET", "/v1/aliases", params={"image": IMAGE}))["aliases"] == []
    assert "no template" in await rival.refusal(422, "POST", "/v1/templates/made/builds", json=build)
    await connect("acme", policy={"templates": ["made", "registry*"]})
    with pytest.raises(Forbidden, match="base"):
        await bases(f"FROM {IMAGE}")


async def test_aliases_are_bounded_versioned_and_counted(cluster, fleet, sdk, monkeypatch):
    async def used():
        await fleet.trail.seal("acme")
        await recount(fleet)
        return (await sdk.tenant("acme")).ledger_bytes

    before, catalog = await used(), image_aliases.AliasCatalog(fleet.ledger, "acme")
    monkeypatch.setattr(image_aliases, "MAX_ALIASES", 2)
    for image, template in (("a", "app"), ("b", "app"), ("a", "app@1")):
        await catalog.put(image, template, "somebody")
    with pytest.raises(TooLarge, match="has 2 image aliases"):
        await catalog.put("c", "app", "somebody")
    with cluster.redis.client() as redis:
        assert json.loads(redis.hget("sf:aliases:acme", "a:latest")) == {"format": 1, "template": "app@1"}
    assert await used() > before
    await fleet.ledger.tenants.put("acme", TenantRules(max_ledger=0))
    with pytest.raises(TooLarge, match="`max_ledger`"):
        await sdk.alias_template("c", "app")
    await sdk.alias_template("a", "app")
    for image in "ab":
        await sdk.unalias_template(image)
    assert await used() == before


async def test_a_long_listing_comes_in_pages(cluster, admin, sdk):
    images = [f"{'a' * 200}:{number:04}" for number in range(2001)]
    with cluster.redis.client() as redis:
        redis.hset("sf:aliases:acme", mapping=dict.fromkeys(images, '{"format":1,"template":"base"}'))
    assert (await admin.json("GET", "/v1/aliases"))["next"] == images[-2]
    assert [each.image for each in await sdk.template_aliases()] == images


async def test_inspect_runs_an_aliased_image_and_builds_again_when_its_version_changes(
    sdk, admin, worker, tmp_path, monkeypatch
):
    async def build(self, name, *_):
        await worker.build(admin, name)
        return f"{name}@1"

    monkeypatch.setattr(TaskBuilder, "_build", build)
    (config := tmp_path / "sandfleet.yaml").write_text(f"image: '{IMAGE}'")
    (dockerfile := tmp_path / "Dockerfile").write_text("ARG TAG=1\nFROM registry.test/team/app:$TAG\n")

    async def templates():
        return [await _plan.template_for(sdk, describe(str(each)).config) for each in (config, dockerfile)]

    unaliased = await templates()
    await sdk.alias_template(IMAGE, "app")
    second = await templates()
    await sdk.alias_template("unrelated", "app")
    assert await templates() == second
    await sdk.rollback_template("app")
    first = await templates()
    assert (first[0], second[0]) == ("app@1", "app@2")
    assert len({unaliased[1], first[1], second[1]}) == 3


async def test_the_commands_print_text_or_json(cluster, admin):
    env = clean_environment() | {
        "SANDFLEET_URL": cluster.servers[0].url,
        "SANDFLEET_TOKEN": admin.token.token,
    }

    async def template(*words):
        return await asyncio.to_thread(
            subprocess.check_output, [*SANDFLEET, "template", *words], env=env, text=True
        )

    alias = {"image": "python:latest", "template": "app", "resolved": "app@2"}
    assert json.loads(await template("alias", "python", "app", "--json")) == alias
    assert (await template("aliases")).split() == ["IMAGE", "TEMPLATE", "GIVES", *alias.values()]
    assert await template("unalias", "library/python") == "removed the alias of python:latest\n"
    assert json.loads(await template("aliases", "--json")) == []
