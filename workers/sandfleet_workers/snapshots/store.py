"""Uploads snapshots and fetches them."""

from dataclasses import dataclass
from pathlib import Path

from sandfleet_store.runtime.aio import for_each_concurrently, in_thread
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.parts.store import PartStore
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from sandfleet_workers.vm.driver import as_fault

_AT_ONCE = 4  # parts of one snapshot
_MAX_MANIFEST = 16 << 20
_LAZY_FROM = 16 << 20  # a smaller layer comes whole in about the time of its first reads


@dataclass(frozen=True)
class StoredSnapshot:
    manifest: str  # its hash
    parts: list[str]  # the records of all that the snapshot needs, the manifest included


@dataclass(frozen=True)
class SnapshotStore:
    """An outage of the store or the ledger comes through as it is, and the call can be made again."""

    parts: PartStore

    async def upload(self, snapshot: LocalSnapshot) -> StoredSnapshot:
        parts, names = snapshot.manifest.parts(), []

        async def upload(role: str) -> None:
            names.append(await self.parts.upload(own.pins, role, parts[role]))

        with snapshot.share() as own, as_fault("the snapshot could not be uploaded", self.parts.cache.folder):
            size = (await in_thread(own.pins.path(own.sha256).stat)).st_size
            parts["manifest"] = Part(sha256=own.sha256, size=size)
            await for_each_concurrently(_AT_ONCE, upload, parts)
        return StoredSnapshot(snapshot.sha256, list(dict.fromkeys(names)))

    async def fetch(self, tenant: str, manifest: str, *, disk_only: bool = False) -> LocalSnapshot:
        """With `disk_only`, leave out the memory and the kit, which then need not even be sound.

        Of its image and of large layers, only the lists of chunks are kept. Those of its memory go straight
        into the file that a VMM maps.
        """

        async def fetch(role: str) -> None:
            part = parts[role]
            is_large_layer = part in (*content.disk[1:], *content.memory) and part.size >= _LAZY_FROM
            is_lazy = is_large_layer or part == content.image or part.listed
            await (self.parts.open if is_lazy else self.parts.fetch)(pins, role, part)

        pins = Pins(self.parts.cache, tenant)
        try:
            with as_fault("the snapshot could not be fetched", self.parts.cache.folder):
                # Nothing records a manifest's size, so a limit stands for it.
                path = await self.parts.fetch(pins, "manifest", Part(sha256=manifest, size=_MAX_MANIFEST))
                content = SnapshotManifest.parse(await in_thread(path.read_bytes), manifest)
                await for_each_concurrently(_AT_ONCE, fetch, parts := content.parts(disk_only=disk_only))
                snapshot = LocalSnapshot(manifest, content, pins)
                if not (disk_only or all(isinstance(snapshot.source(each), Path) for each in content.memory)):
                    await snapshot.lay_out_memory()
        except BaseException:
            pins.release()
            raise
        return snapshot
