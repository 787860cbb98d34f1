"""`key rotate` beside readers, writers and the collector, on a real Redis and store."""

import hashlib
import io
import json
import random
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from sandfleet.errors import Unavailable
from sandfleet.models.secrets import SecretSpec
from sandfleet_store.chunks import pack
from sandfleet_store.chunks.reader import ChunkReader
from sandfleet_store.chunks.store import ChunkStore
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.objects import open_store
from sandfleet_store.secrets.cipher import Decrypting
from sandfleet_store.secrets.rotation import rotate
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.parts.store import PartStore
from tests.support.s3 import S3Server
from tests.support.snapshots import TENANT, part_store, record_of


class Host:
    def __init__(self, fleet, folder):
        folder.mkdir()
        self.folder, self.pins, self._fleet = folder, Pins(PartCache(folder), TENANT), fleet
        self.parts = part_store(self.pins.parts, fleet.store, fleet.ledger.parts, fleet.keys.load)

    async def upload(self, content):
        (path := self.folder / hashlib.sha256(content).hexdigest()[:8]).write_bytes(content)
        await self.parts.upload(self.pins, "part", part := await self.pins.add(path))
        return part

    async def fetch(self, part):
        return (await self.parts.fetch(self.pins, "part", part)).read_bytes()

    async def record(self, part):
        return await record_of(self._fleet.ledger.parts, part, self._fleet.keys.load)


@pytest.fixture
def hosts(fleet, tmp_path):
    return Host(fleet, tmp_path / "writer"), Host(fleet, tmp_path / "reader")


async def opened_by(keyring, store):
    """For each stored part, whether the keyring opens it."""
    found = []
    async for each in store.list("parts/"):
        try:
            stored, name = await store.get_bytes(each.key), each.key[6:].partition("-")[0]
            if stored.startswith(pack.MAGIC):
                found.append(bool(pack.PackHead(stored, keyring, name).slots))
            else:
                found.append(bool(Decrypting(io.BytesIO(stored), keyring, name).read()))
        except ValueError:
            found.append(False)
    return found


def once_before(monkeypatch, owner, name, step):
    original = getattr(owner, name)

    async def call(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        await step()
        return await original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


async def test_an_interrupted_rotation_loses_nothing_and_goes_on_with_the_same_key(fleet, hosts, monkeypatch):
    (writer, reader), old = hosts, await fleet.keys.load()
    parts = {content: await writer.upload(content) for content in (b"%d" % n * 100 for n in range(9))}
    assert await opened_by(old, fleet.store) == [True] * 9

    async def fail():
        raise Unavailable("the store is away")

    for step in ("put_file", "delete"):
        once_before(monkeypatch, fleet.store, step, fail)
        with pytest.raises(Unavailable):
            await rotate(fleet)
    for content, part in parts.items():
        assert await reader.fetch(part) == content
    assert (await rotate(fleet)).damaged == []
    assert not any(await opened_by(old, fleet.store))
    assert (await fleet.keys.load()).newest == 1
    assert ((await rotate(fleet)).parts, (await fleet.keys.load()).newest) == (9, 2)


@pytest.mark.full
async def test_parts_in_a_bucket_are_encrypted_anew(fleet, tmp_path, monkeypatch):
    content, old = random.Random(1).randbytes(20 << 20), await fleet.keys.load()
    with S3Server(tmp_path / "s3") as s3:
        s3.wait_until_warm()
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        async with AsyncExitStack() as stack:
            fleet = replace(fleet, store=(store := open_store(s3.url("fleet"))))
            stack.push_async_callback(store.close)
            part = await Host(fleet, tmp_path / "writer").upload(content)
            assert (count := (await rotate(fleet)).parts) > 2
            assert await opened_by(old, store) == [False] * count
            assert await Host(fleet, tmp_path / "reader").fetch(part) == content


async def test_a_tenant_past_its_quota_is_rotated_and_charged_no_more(fleet, hosts, operator):
    part, old = await hosts[0].upload(random.Random(1).randbytes(2 << 20)), await fleet.keys.load()
    lane = json.dumps([50, "default", "base@1", 1, 128, 64])
    run = SandboxRun("sbx_1", "token", "default", "worker", "", lane, "{}", 0, "snap_1")
    await fleet.ledger.rescues.publish(run, part.sha256, [(await hosts[0].record(part)).name], "", "any")
    await operator.json("PATCH", "/v1/tenants/default", json={"max_stored": 1})
    before = await fleet.ledger.accounts.space("default")
    assert await fleet.ledger.accounts.stored_quota_error("default")
    assert (count := (await rotate(fleet)).parts) > 1
    assert await opened_by(old, fleet.store) == [False] * count
    assert (await fleet.ledger.accounts.space("default")).stored == before.stored


@pytest.mark.parametrize(
    ("size", "step"),
    [(7, (PartStore, "_expand")), (3 << 20, (ChunkStore, "open")), (3 << 20, (ChunkReader, "read"))],
)
async def test_a_reader_follows_a_part_that_is_replaced_under_it(fleet, hosts, monkeypatch, size, step):
    (writer, reader), content = hosts, random.Random(1).randbytes(size)
    part = await writer.upload(content)
    once_before(monkeypatch, *step, lambda: rotate(fleet))
    assert await reader.fetch(part) == content
    assert (await fleet.keys.load()).newest == 1


@pytest.mark.parametrize("step", ["put_bytes", "complete"])
async def test_an_upload_that_began_with_the_old_key_is_made_again(fleet, hosts, monkeypatch, step):
    (writer, reader), old = hosts, await fleet.keys.load()
    once_before(
        monkeypatch, fleet.store if step == "put_bytes" else fleet.ledger.parts, step, lambda: rotate(fleet)
    )
    part = await writer.upload(b"content")
    assert (await opened_by(old, fleet.store), await reader.fetch(part)) == ([False], b"content")


async def test_a_part_that_is_collected_meanwhile_does_not_come_back(fleet, hosts, monkeypatch):
    part = await hosts[0].upload(b"content")
    once_before(monkeypatch, fleet.ledger.parts, "begin", lambda: fleet.ledger.snapshots.collect(0, 0))
    await rotate(fleet)
    assert await hosts[0].record(part) is None
    assert await opened_by(await fleet.keys.load(), fleet.store) == []


async def test_an_object_that_the_ledger_does_not_know_is_reported_and_kept(fleet, hosts):
    name = (await hosts[0].record(await hosts[0].upload(b"content"))).name
    with fleet.ledger.connection.redis() as redis:
        await redis.delete(f"sf:part:{name}")
    [report] = (await rotate(fleet)).damaged
    assert name in report
    assert await opened_by(await fleet.keys.load(), fleet.store) == [True]


async def test_a_secret_that_is_set_during_a_rotation_gets_the_new_key(fleet, monkeypatch):
    once_before(monkeypatch, fleet.vault, "_change", lambda: rotate(fleet))
    await fleet.vault.put("default", "KEY", SecretSpec(value="hunter2"), "test")
    [stored] = await fleet.vault.get("default", ["KEY"])
    assert stored.sealed.split(".")[1] == "1"


async def test_old_webhook_secrets_sign_until_their_overlap_ends(fleet):
    tenant = await fleet.ledger.tenants.get("default")
    [first] = await fleet.webhook_keys(tenant)
    await rotate(fleet)
    second, kept = await fleet.webhook_keys(tenant)
    await rotate(fleet)
    third, *both = await fleet.webhook_keys(tenant)
    assert (kept, set(both)) == (first, {first, second})
    assert (await rotate(fleet, overlap=0)).overlap_ends <= datetime.now(UTC)
    [last] = await fleet.webhook_keys(tenant)
    assert len({first, second, third, last}) == 4
