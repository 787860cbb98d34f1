"""`verify` names every record that has lost bytes, and no other."""

import json
import shutil

import pytest

from sandfleet.models.secrets import SecretSpec
from sandfleet_cli.host import doctor
from sandfleet_scheduler.scheduling.removal import Pruner
from sandfleet_store.backends import open_backends
from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.ledger.connection import new_id
from sandfleet_store.ledger.storage.shared_builds import NewSharedBuild
from sandfleet_store.ledger.storage.volumes import NewVersion
from sandfleet_store.objects import ObjectStore
from sandfleet_store.secrets.rotation import rotate
from tests.support.backups import contents, flip, problems, settings_for
from tests.support.ledger import join, submit
from tests.support.ledger_bench import Bench
from tests.support.stand_in import retention


async def fill(fleet):
    """Return the record that each object belongs to. No two records share one."""
    ledger, owners = fleet.ledger, {}

    def own(kind, name, *folders):
        owners.update(dict.fromkeys(fleet.files(*folders) - owners.keys(), (kind, name)))

    async def stock_part():
        part = await fleet.store_stock("first", fleet.content(4))
        return (await fleet.hosts["first"]._chunks.namespace(FLEET)).part(part.sha256)

    archived = await fleet.job()
    await retention(fleet.backends, archive_after=0).archive()
    own("job", archived, "jobs")
    own("archive", *fleet.files("expiry"))
    own("job", await fleet.job())
    own("upload", await fleet.upload(b"input"))
    own("template", (await fleet.version("a", fleet.content(4))).ref)
    saved = await fleet.snapshot("b", fleet.content(1), fleet.content(1), fleet.content(1))
    await ledger.snapshots.keep(saved.id, 3600)
    own("snapshot", saved.id)
    await fleet.cache_step("a", "first", "step", fleet.content(1))
    own("build step", "step")
    await ledger.shared_builds.publish(
        [NewSharedBuild("base@1", "digest", "{}", [await stock_part()], False)]
    )
    own("shared build", "base@1 (build 1)")

    writer = await fleet.begin(await submit(ledger, "a", volumes=[{"name": "data", "path": "/data"}]))
    version = NewVersion(new_id("ver"), "{}", [await stock_part()])
    await ledger.volumes.stage(writer.claim.job, writer.claim.token, {"data": version})
    await writer.end()
    own("volume", "data")

    box, token = await Bench(ledger, await join(ledger, "w", compat="x")).sandbox()
    await ledger.snapshots.publish(box, token, last := new_id("snap"), "0" * 64, [await stock_part()])
    await ledger.sandboxes.mark_frozen(box, token, again=False)
    await ledger.connection.call("HSET", f"sf:snapshot:{last}", "hidden", 1)  # or it is listed too
    own("sandbox", box)
    await fleet.backends.trail.seal("a")
    await ledger.audit.note("a", "secret.set", "x", "test")
    await fleet.backends.trail.seal("a")
    own("audit", "a")
    return owners


@pytest.mark.parametrize(
    "harm", ["deleted", *(pytest.param(each, marks=pytest.mark.full) for each in ("cut", "changed"))]
)
async def test_the_loss_of_any_object_names_its_record_and_no_other(fleet, harm):
    owners = await fill(fleet)
    assert (len(set(owners.values())), await problems(fleet.backends)) == (11, {})
    for key, owner in owners.items():
        whole = (path := fleet.folder / "store" / key).read_bytes()
        if harm == "changed" and "/log-v1/" in key:
            continue  # a folder keeps no checksum, and a log has none of its own
        if harm == "deleted":
            path.unlink()
        elif harm == "cut":
            path.write_bytes(whole[: len(whole) // 2])
        else:
            flip(path, 0 if key.endswith("record.json") or key.startswith("expiry/") else -3)
        is_quick = harm == "deleted" or (harm == "cut" and not key.startswith("audit/"))
        found = await problems(fleet.backends, quick=is_quick)
        assert found == {owner: {"missing" if harm == "deleted" else "damaged"}}, key
        path.write_bytes(whole)


async def test_a_damaged_chunk_harms_only_the_records_that_need_it(fleet):
    image = fleet.content(40)
    first = await fleet.version("a", image)
    packs = fleet.files("parts")
    second = await fleet.version("a", image[: 37 * BLOCK])
    found = []
    for key in packs:
        flip(path := fleet.folder / "store" / key)
        found.append(frozenset(name for _, name in await problems(fleet.backends)))
        flip(path)
    assert set(found) == {frozenset([first.ref]), frozenset([first.ref, second.ref])}
    assert found.count(frozenset([first.ref])) >= 2  # its list, and the pack with its last chunk


async def test_a_secret_that_does_not_decrypt_and_a_long_list_of_artifacts(fleet, redis):
    await fleet.backends.vault.put("a", "TOKEN", SecretSpec(value="long enough"), "test")
    stored = json.loads(redis.hget("sf:secrets:a", "TOKEN"))
    redis.hset("sf:secrets:a", "TOKEN", json.dumps(stored | {"sealed": "1.0.AAAA" + stored["sealed"][8:]}))
    job = await fleet.job()
    redis.hset(f"sf:job:{job}", "result", json.dumps({"artifact_list": f"jobs/a/{job}/artifacts-v1.json"}))
    assert await problems(fleet.backends) == {("secret", "TOKEN"): {"damaged"}, ("job", job): {"missing"}}


async def test_a_job_that_its_tenant_removed_from_the_archive_is_not_missing(fleet):
    removed, lost, _ = [await fleet.job() for _ in range(3)]
    await retention(fleet.backends, archive_after=0).archive()
    await Pruner(fleet.backends, "a", "test").remove_job(removed)
    await fleet.store.delete_prefix(f"jobs/a/{lost}/")
    assert await problems(fleet.backends) == {("job", lost): {"missing"}}


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("what", ["collected", pytest.param("rotated", marks=pytest.mark.full)])
async def test_what_goes_between_the_read_of_a_record_and_of_its_object_is_no_problem(
    fleet, redis, monkeypatch, what, step
):
    async def collect():
        for name in await fleet.ledger.templates.names("a"):
            await fleet.ledger.templates.remove("a", name, None, "test")
        await fleet.ledger.volumes.remove("a", "data", "test")
        for kind, name in set(owners.values()):
            if kind == "snapshot":
                await fleet.ledger.snapshots.remove(name)
            elif kind == "sandbox":
                await fleet.ledger.jobs.cancel("default", name)
        await fleet.prune("a")
        await retention(fleet.backends, keep_parts=0, keep_uploads=0, keep_jobs=-1, keep_audit=-1).clean()

    read, countdown = ObjectStore.read, -1

    async def read_late(store, key, **options):
        nonlocal countdown
        if (countdown := countdown - 1) == 0:
            await (collect() if what == "collected" else rotate(fleet.backends))
            met.append(await store.stat(key))
        async for chunk in read(store, key, **options):
            yield chunk

    monkeypatch.setattr(ObjectStore, "read", read_late)
    met = []
    for point in range(1, 22, step):
        redis.flushall()
        shutil.rmtree(fleet.folder / "store", ignore_errors=True)
        await fleet.__aenter__()
        owners, countdown = await fill(fleet), point
        assert await problems(fleet.backends) == {}, point
    assert None in met


async def test_what_it_lists_is_mended_by_the_next_who_has_the_same_content(fleet):
    image = fleet.content()
    await fleet.version("a", image)
    await fleet.upload(b"input")
    for key in fleet.files("parts", "uploads"):
        flip(fleet.folder / "store" / key)
    assert len(await problems(fleet.backends)) == 2
    await fleet.version("a", image)
    await fleet.upload(b"input")
    await retention(fleet.backends).collect_uploads()
    assert (await problems(fleet.backends), len(fleet.files("uploads"))) == ({}, 1)


async def test_a_job_that_was_queued_before_its_upload_was_mended_gets_the_new_copy(fleet):
    sha256 = await fleet.upload(b"input")
    job = await submit(fleet.ledger, "a", inputs=[{"source": f"upload:{sha256}", "path": "in"}])
    [key] = fleet.files("uploads")
    flip(fleet.folder / "store" / key)
    assert await problems(fleet.backends) == {("upload", sha256): {"damaged"}}
    await fleet.upload(b"input")
    await retention(fleet.backends).collect_uploads()
    assert await fleet.store.get_bytes((await fleet.begin(job)).claim.uploads[sha256]) == b"input"


async def test_doctor_with_a_wrong_store_marks_nothing_as_damaged(fleet, server, redis, tmp_path):
    await fleet.version("a", fleet.content())
    await fleet.upload(b"input")
    before = contents(redis)
    status, _ = await doctor._look_at_records(settings_for(server.url, tmp_path / "mistyped"))
    assert (status, contents(redis)) == ("problem", before)


@pytest.mark.parametrize(
    ("others", "quick"),
    [([], True), (["parts/theirs-0123456789ab"], False)],
    ids=["empty", "another fleet's"],
)
async def test_a_wrong_store_changes_nothing_in_the_ledger(fleet, server, redis, tmp_path, others, quick):
    version, sha256 = await fleet.version("a", fleet.content()), await fleet.upload(b"input")
    async with open_backends(settings_for(server.url, tmp_path / "mistyped")) as wrong:
        for key in others:
            await wrong.store.put_bytes(key, b"theirs")
        before = contents(redis)
        found = await problems(wrong, quick)
    assert found == {("template", version.ref): {"missing"}, ("upload", sha256): {"missing"}}
    assert contents(redis) == before


async def test_what_was_only_missing_is_relied_on_again_once_it_is_found(fleet, redis):
    async def is_relied_on():
        return redis.hgetall("sf:chunks") == index, await fleet.ledger.uploads.keep("a", sha256) is not None

    await fleet.job()
    await fleet.version("a", fleet.content())
    sha256, index = await fleet.upload(b"input"), redis.hgetall("sf:chunks")
    for folder in ("parts", "uploads"):
        (fleet.folder / "store" / folder).rename(fleet.folder / f"away-{folder}")
    assert (len(await problems(fleet.backends)), await is_relied_on()) == (2, (False, False))
    for folder in ("parts", "uploads"):
        (fleet.folder / f"away-{folder}").rename(fleet.folder / "store" / folder)
    assert (await problems(fleet.backends), await is_relied_on()) == ({}, (True, True))


async def test_a_quick_check_takes_back_no_mark_of_wrong_bytes(fleet, redis):
    await fleet.version("a", fleet.content())
    sha256 = await fleet.upload(b"input")
    for key in fleet.files("parts", "uploads"):
        flip(fleet.folder / "store" / key)
    assert (len(await problems(fleet.backends)), await problems(fleet.backends, quick=True)) == (2, {})
    assert (redis.hlen("sf:chunks"), await fleet.ledger.uploads.keep("a", sha256)) == (0, None)
