"""Uploads snapshots and fetches them, moving only the parts that the other side lacks."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandfleet.errors import NotFound
from sandfleet_store.ledger.storage.snapshots import PartCatalog
from sandfleet_store.objects import Corrupt, ObjectStore
from sandfleet_store.runtime.aio import for_each_concurrently, in_bulk_thread, in_thread
from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.snapshots import codec
from sandfleet_workers.snapshots.errors import SnapshotDamaged
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import Part, SnapshotManifest
from sandfleet_workers.snapshots.part_cache import PartCache, Pins
from sandfleet_workers.vm.driver import as_fault

_AT_ONCE = 4  # parts of one snapshot
_MAX_MANIFEST = 16 << 20


@dataclass(frozen=True)
class StoredSnapshot:
    manifest: str
    parts: list[str]  # all that the snapshot needs, the manifest included


class SnapshotStore:
    """An outage of the store or the catalog comes through as it is, and the call can be made again."""

    def __init__(
        self,
        parts: PartCache,
        store: ObjectStore,
        catalog: PartCatalog,
        keyring: Callable[[], Awaitable[Keyring]],
        *,
        cache_size: int,
    ) -> None:
        """`cache_size` is in MiB."""
        self._parts, self._store, self._catalog, self._keyring = parts, store, catalog, keyring
        parts.limit(cache_size << 20)

    async def upload(self, snapshot: LocalSnapshot) -> StoredSnapshot:
        parts = _as_stored(snapshot)
        with snapshot.share() as own, as_fault("the snapshot could not be uploaded", self._parts.folder):
            await _each(parts, partial(self.upload_part, own.pins))
            await self.upload_part(own.pins, "manifest", _manifest_part(snapshot.sha256))
        names = [snapshot.sha256, *(part.sha256 for part in parts.values())]
        return StoredSnapshot(snapshot.sha256, list(dict.fromkeys(names)))

    async def fetch(self, manifest: str, *, disk_only: bool = False) -> LocalSnapshot:
        """With `disk_only`, leave out the memory and the kit, which then need not even be sound."""
        pins = Pins(self._parts)
        try:
            with as_fault("the snapshot could not be fetched", self._parts.folder):
                await self.fetch_part(pins, "manifest", _manifest_part(manifest))
                content = SnapshotManifest.parse(await in_thread(pins.path(manifest).read_bytes), manifest)
                await _each(content.parts(disk_only=disk_only), partial(self.fetch_part, pins))
        except BaseException:
            pins.release()
            raise
        return LocalSnapshot(manifest, content, pins)

    async def upload_part(self, pins: Pins, role: str, part: Part) -> None:
        async with self._parts.lock(("upload", part.sha256)):
            while not await self._catalog.find(part.sha256):
                if await self._upload(pins, role, part, await self._keyring()):
                    return

    async def _upload(self, pins: Pins, role: str, part: Part, keyring: Keyring) -> bool:
        # Room for the draft, and for its copy in a store that is a folder on the same disk.
        async with self._parts.draft(2 * pins.space(part.sha256)) as draft:
            try:
                size = await in_bulk_thread(
                    codec.compress, pins.path(part.sha256), draft, part.sha256, keyring
                )
            except ValueError as error:
                raise SnapshotDamaged(role, part.sha256, str(error)) from error
            key = await self._catalog.begin(part.sha256)
            await self._store.put_file(key, draft)
        if await self._catalog.complete(
            part.sha256, key, size, shared=part.shared, generation=keyring.newest
        ):
            return True
        await self._store.delete(key)
        return False

    async def fetch_part(self, pins: Pins, role: str, part: Part) -> None:
        async with self._parts.lock(("fetch", part.sha256)):
            if await pins.find(part.sha256):
                return
            if (key := await self._catalog.find(part.sha256)) is None:
                raise SnapshotDamaged(role, part.sha256, "the fleet has no record of it")
            async with self._parts.draft() as stored, self._parts.draft() as draft:
                try:
                    await self._download(part, key, stored)
                    await in_bulk_thread(
                        codec.expand, stored, draft, part.sha256, part.size, await self._keyring()
                    )
                except NotFound as error:
                    raise SnapshotDamaged(role, part.sha256, f"{self._store.uri(key)} is missing") from error
                except (ValueError, Corrupt) as error:
                    raise SnapshotDamaged(role, part.sha256, f"{self._store.uri(key)}: {error}") from error
                await pins.put(part.sha256, draft)

    async def _download(self, part: Part, key: str, target: Path) -> None:
        try:
            with await in_thread(target.open, "xb") as file:
                async with aclosing(self._store.read(key)) as chunks:
                    async for chunk in chunks:
                        await in_thread(file.write, chunk)
        except NotFound:
            moved = await self._catalog.find(part.sha256)  # by a key rotation
            if not moved or moved == key:
                raise
            target.unlink()
            await self._download(part, moved, target)


def _as_stored(snapshot: LocalSnapshot) -> dict[str, Part]:
    """A tenant's image, and a base in which a template's code has run, are that tenant's alone."""
    manifest, image = snapshot.manifest, snapshot.image
    if not image.starts_up:
        return manifest.parts()
    common = [manifest.tools] if image.identity else [manifest.tools, manifest.image]
    return {
        role: part if part in common else part.model_copy(update={"shared": False})
        for role, part in manifest.parts().items()
    }


def _manifest_part(sha256: str) -> Part:
    """Nothing records a manifest's size, so a limit stands for it."""
    return Part(sha256=sha256, size=_MAX_MANIFEST)


async def _each(parts: Mapping[str, Part], move: Callable[[str, Part], Awaitable[None]]) -> None:
    await for_each_concurrently(_AT_ONCE, lambda role: move(role, parts[role]), parts)
