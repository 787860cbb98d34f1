"""Tags of templates, and the uploads and drafts of a request that is put together in steps."""

import asyncio
import hashlib
import subprocess

import pytest

from sandfleet import AsyncClient, Forbidden, InvalidRequest, NotFound, QuotaExceeded, TooLarge
from sandfleet_store.ledger.storage import tags as stored_tags
from tests.support.cluster import SANDFLEET, clean_environment


@pytest.fixture
async def admin(connect):
    return await connect("acme", ["admin"])


@pytest.fixture
async def sdk(cluster, admin):
    async with cluster.client(token=admin.token.token, kind=AsyncClient) as sdk:
        yield sdk


@pytest.fixture
async def colleague(cluster, connect):
    async with cluster.client(token=(await connect("acme", ["submit"])).token.token, kind=AsyncClient) as sdk:
        yield sdk


@pytest.fixture
def build(sdk, worker):
    async def build(**request):
        job = await sdk.enqueue_build("app", {"recipe": {"dockerfile": "FROM scratch"}, **request})
        await worker.end_build(job.id, "app")
        return await job.status()

    return build


async def tags(sdk):
    return {each.tag: each.version for each in await sdk.template_tags("app")}


async def test_a_build_moves_its_tags_and_may_leave_the_current_version(sdk, build):
    await build(tags=["stable", "next"], current=False)
    assert (await build(tags=["next"], current=False, labels={"run": "7"})).labels == {"run": "7"}
    assert await tags(sdk) == {"next": 2, "stable": 1}
    pinned = [
        (await (await sdk.submit("true", template=ref)).status()).template for ref in ("app", "app:next")
    ]
    assert pinned == ["app@1", "app@2"]
    with pytest.raises(InvalidRequest, match="no tag 'old'"):
        await sdk.submit("true", template="app:old")


async def test_a_tag_is_moved_and_removed_and_ends_with_its_version(sdk, build):
    for _ in range(3):
        await build()
    for ref, tag in ("app", "a"), ("app@1", "a"), ("app@2", "b"), ("app", "c"), ("app", "d"):
        await sdk.tag_template(ref, tag)
    assert (await sdk.untag_template("app", "d")).version == 3
    await sdk.remove_template("app@2")
    assert await tags(sdk) == {"a": 1, "c": 3}
    for call in (sdk.tag_template("app@2", "b"), sdk.untag_template("app", "d")):
        with pytest.raises(NotFound):
            await call
    await sdk.remove_template("app")
    await build()
    assert await tags(sdk) == {}


async def test_tags_are_changed_by_who_may_change_the_template(sdk, colleague, build):
    await build(tags=["stable"])
    for call in (
        colleague.tag_template("app", "x"),
        colleague.untag_template("app", "stable"),
        sdk.tag_template("base", "x"),
    ):
        with pytest.raises(Forbidden):
            await call
    assert await tags(colleague) == {"stable": 1}


async def test_a_template_has_only_so_many_tags(fleet, build, monkeypatch):
    monkeypatch.setattr(stored_tags, "MOST_TAGS", 1)
    await build(tags=["a"])
    await fleet.ledger.tags.put("acme", "app", "a", 1, "me")
    with pytest.raises(QuotaExceeded, match="remove some"):
        await fleet.ledger.tags.put("acme", "app", "b", 1, "me")


@pytest.mark.full
async def test_the_commands_tag_list_and_untag(cluster, admin, build):
    env = clean_environment() | {
        "SANDFLEET_URL": cluster.servers[0].url,
        "SANDFLEET_TOKEN": admin.token.token,
    }

    async def template(*words):
        return await asyncio.to_thread(
            subprocess.check_output, [*SANDFLEET, "template", *words], env=env, text=True
        )

    await build()
    assert await template("tag", "app", "stable") == "app:stable is now app@1\n"
    assert (await template("tags", "app")).split() == ["TAG", "VERSION", "stable", "1"]
    assert await template("untag", "app", "stable") == "removed the tag app:stable\n"


async def test_an_upload_may_be_streamed_before_its_hash_is_known(cluster, admin, sdk):
    async def pieces():
        yield b"one "
        yield b"two"

    source = f"upload:{hashlib.sha256(b'one two').hexdigest()}"
    assert not await sdk.has_upload(source)
    assert await sdk.upload(pieces()) == await sdk.upload(b"one two") == source
    assert await sdk.has_upload(source)
    with cluster.client(token=admin.token.token) as blocking:
        assert await asyncio.to_thread(blocking.upload, iter([b"one ", b"two"]), size=7) == source


async def test_a_draft_is_small_and_only_its_tokens(sdk, colleague):
    await sdk.save_draft("plan", {"steps": [1]})
    assert (await sdk.draft("plan"), await colleague.draft("plan")) == ({"steps": [1]}, None)
    await colleague.save_draft("plan", {})
    with pytest.raises(TooLarge):
        await sdk.save_draft("plan", {"steps": "x" * 20000})
    assert await sdk.draft("plan") == {"steps": [1]}
