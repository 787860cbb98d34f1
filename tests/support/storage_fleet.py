"""Workers and a server that store small made-up files through the real ledger, parts and retention."""

import contextlib
import itertools
import os
from typing import NamedTuple

import pytest

from sandfleet.models.fleet import TenantRules
from sandfleet.models.spec.job import JobSpec
from sandfleet_scheduler.scheduling.removal import Pruner
from sandfleet_store.audit.trail import AuditTrail
from sandfleet_store.backends import Backends
from sandfleet_store.chunks import cutting
from sandfleet_store.chunks.cutting import BLOCK
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.submission import StartSource, Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, AttemptReport, Outcome
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.ledger.storage.costs import CostReader
from sandfleet_store.objects import open_store
from sandfleet_store.records import Records
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.secrets.keys import KeyStore
from sandfleet_store.secrets.vault import Vault
from sandfleet_workers.attempt.builds.layer_cache import LayerCache
from sandfleet_workers.parts import store as part_store_module
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from sandfleet_workers.snapshots.store import SnapshotStore, StoredSnapshot
from tests.support.interruptions import until_through
from tests.support.ledger import HOUR, join, start
from tests.support.parts import add
from tests.support.snapshots import part_store
from tests.support.stand_in import SUCCESS, retention

TENANTS = ("a", "b")
HOSTS = ("first", "second", "third")

_MANIFEST = {
    "format": 1,
    "host": dict.fromkeys(("vmm", "version", "accel", "cpu_model", "compat"), "x"),
    "shape": {"cpus": 1, "memory": 128, "disk": 64},
    "hostname": "x",
    "kit": "x",
    "synced": True,
    **dict.fromkeys(("tools", "base_memory", "devices", "channel")),
}
_TEMPLATE = {"name": "x", "version": 1, "digest": "x", "env": {}, "cwd": "/", "user": "root"}


def use_small_chunks(monkeypatch):
    """Of about two blocks, so that a file of 200 KiB has several packs. And nothing waits for the disk."""
    for name, value in {"_SMALLEST": BLOCK, "_ONE_IN": 2, "_GAP": bytes(2 * BLOCK)}.items():
        monkeypatch.setattr(cutting, name, value)
    monkeypatch.setattr(part_store_module, "LARGEST", 2 * BLOCK)
    monkeypatch.setattr(os, "fsync", lambda _: None)


class Run(NamedTuple):
    """An attempt that has been claimed."""

    tenant: str
    host: str
    job: str
    token: str


class Saved(NamedTuple):
    """A snapshot, or with `ref` a template's version."""

    tenant: str
    id: str
    files: dict  # the content of each part
    manifest: str | None = None
    ref: str | None = None


class StorageFleet:
    """Each step goes on after an outage, as a worker or a server would."""

    def __init__(self, folder, url):
        self.folder, self.ledger = folder, Ledger(url, timeout=60)
        self.store = store = open_store(f"file://{folder}/store")
        ledger, keys = self.ledger, KeyStore(self.ledger.connection, "k" * 64)
        vault, trail = Vault(ledger.connection, keys), AuditTrail(ledger, store)
        self.backends = Backends(
            Settings.load(), ledger, store, Records(ledger, store), None, keys, vault, trail
        )
        self.hosts, self.leases, self._numbers, self._drafts = {}, {}, itertools.count(), {}

    async def __aenter__(self):
        await self.ledger.open()
        for tenant in TENANTS:
            await self.ledger.tenants.put(tenant, TenantRules())
        for name in HOSTS:
            room = ResourceVector(8, 8, 1 << 20, 1 << 20)
            self.leases[name] = await join(self.ledger, name, capacity=room, compat="x")
            await self.start_host(name)
        return self

    async def __aexit__(self, *_):
        await self.store.close()
        await self.ledger.close()

    async def start_host(self, name):
        """With what an earlier one of that name has left on its disk."""
        if name in self.hosts:
            await self.hosts[name].cache.settle()
        cache = PartCache(self.folder / name)
        await cache.sweep()
        self.hosts[name] = part_store(cache, self.store, self.ledger.parts, self.backends.keys.load)
        return self.hosts[name]

    async def submit(self, tenant, origin=None):
        """A job that starts from that snapshot or version."""
        ref = origin and origin.ref
        submission = Submission(
            JobSpec(command="true", max_faults=0),
            ref or "base@1",
            StartSource(origin.id if origin and not ref else None),
            versions=ref and {ref: origin.id},
        )
        return (await self.ledger.jobs.enter(tenant, submission, SubmitSettings(0))).id

    async def claim(self, tenant, host="first", origin=None):
        job = await self.submit(tenant, origin)
        return Run(tenant, host, job, await start(self.ledger, job, host, self.leases[host]))

    async def end(self, run):
        """End the attempt if it was killed, and return what it has saved."""
        if await self.ledger.attempts.commit(run.job, run.token, Outcome(FAULT, "killed")):
            return None
        saved = self._drafts.pop(run.job)  # its job may have been pruned already
        for name in await self.ledger.templates.names(run.tenant):
            for number, id in (await self.ledger.connection.hash("versions", run.tenant, name)).items():
                if id == saved.id:
                    return saved._replace(ref=f"{name}@{number}")
        return saved

    async def version(self, tenant, image):
        await self.build(run := await self.claim(tenant), image)
        return await self.end(run)

    async def snapshot(self, tenant, origin, disk, memory):
        run = await self.claim(tenant, origin=origin if isinstance(origin, Saved) else None)
        await self.freeze(run, origin, disk, memory)
        return await self.end(run)

    async def build(self, run, image):
        parts = self.hosts[run.host]
        with Pins(parts.cache, run.tenant) as pins:
            part = await self._add(pins, image)

            async def upload():
                name = await parts.upload_file(run.tenant, "image", part, pins.path(part.sha256))
                return StoredSnapshot(part.sha256, [name])

            version = {"name": f"app{next(self._numbers) % 3}", "document": "{}", "details": "{}"}
            await self._save(run, upload, {part: image}, AttemptReport({}, version=version))

    async def freeze(self, run, origin, disk, memory):
        """`origin` is a snapshot, a version, or the content of a stock image."""
        store = SnapshotStore(parts := self.hosts[run.host])
        with contextlib.ExitStack() as stack:
            if isinstance(origin, Saved) and origin.manifest:
                parent = stack.enter_context(await until_through(store.fetch, run.tenant, origin.manifest))
                pins, files, fields = parent.pins, dict(origin.files), dict(parent.manifest)
            else:
                pins, is_stock = stack.enter_context(Pins(parts.cache, run.tenant)), isinstance(origin, bytes)
                files = (
                    {await self._add(pins, origin, shared=True): origin} if is_stock else dict(origin.files)
                )
                [image] = files
                await until_through(parts.open, pins, "image", image)
                files[state := await self._add(pins, b"state")] = b"state"
                fields = _MANIFEST | {"image": image, "host_state": state, "disk": (), "memory": ()}
                fields["template"] = _TEMPLATE | {"identity": "" if is_stock else origin.id}
            for name, content in (("disk", disk), ("memory", memory)):
                files[part := await self._add(pins, content)] = content
                fields[name] = (*fields[name][:1], part)
            manifest = SnapshotManifest.model_validate(fields)
            own = await self._add(pins, manifest.model_dump_json().encode())
            files = {part: files[part] for part in manifest.parts().values()}
            await self._save(run, lambda: store.upload(LocalSnapshot(own.sha256, manifest, pins)), files)

    async def store_stock(self, host, image):
        parts = self.hosts[host]
        with Pins(parts.cache, "") as pins:
            part = await self._add(pins, image, shared=True)
            await until_through(parts.upload, pins, "image", part)
        return part

    async def cache_step(self, tenant, host, step, layer):
        parts = self.hosts[host]
        with Pins(parts.cache, tenant) as pins:
            assert await self.steps(tenant, parts).add(step, pins, await self._add(pins, layer))

    def steps(self, tenant, parts):
        return LayerCache(tenant, self.ledger.templates, parts, self.backends.settings)

    async def remove(self, saved):
        if not saved.ref:
            return await until_through(self.ledger.snapshots.remove, saved.id)
        name, _, number = saved.ref.partition("@")
        templates = self.ledger.templates
        others = [each for each in await templates.numbers(saved.tenant, name) if each != int(number)]
        if others:
            await templates.choose(saved.tenant, await templates.find(saved.tenant, name, others[0]), "test")
        assert await templates.remove(saved.tenant, name, int(number) if others else None, "test")
        return None

    async def collect(self, keep_shared=HOUR):
        await until_through(self.ledger.snapshots.collect, 0, keep_shared)
        await until_through(retention(self.backends).collect_uploads)

    async def collect_all(self):
        """Unused stock and cached steps too."""
        await self.collect(0)

    async def prune(self, tenant):
        return await until_through(Pruner(self.backends, tenant, "test").prune, 0)

    async def reconcile(self, host):
        parts = self.hosts[host]
        files = parts.cache.idle()
        parts.cache.reconcile(files, await until_through(parts.needed, {file.key for file in files}))
        await parts.cache.settle()

    async def cost(self, saved):
        async def take_turn():
            pass

        return await CostReader(self.ledger.connection, take_turn).of(saved.id)

    async def _add(self, pins, content, **options):
        return await add(pins, self.folder / f"file{next(self._numbers)}", content, **options)

    async def _save(self, run, upload, files, report=None):
        name, reply = self.ledger.snapshots.new_id(), "missing"
        while reply == "missing":
            stored = await until_through(upload)
            publish = self.ledger.snapshots.publish
            reply = await until_through(publish, run.job, run.token, name, stored.manifest, stored.parts)
        self._drafts[run.job] = Saved(run.tenant, name, files, None if report else stored.manifest)
        await until_through(self.ledger.attempts.commit, run.job, run.token, SUCCESS, report)


@pytest.fixture(name="fleet")
async def storage_fleet(server, redis, tmp_path, monkeypatch):
    use_small_chunks(monkeypatch)
    async with StorageFleet(tmp_path, server.url) as fleet:
        yield fleet
