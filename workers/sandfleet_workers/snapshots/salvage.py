"""Makes a snapshot of a kept disk whose VM has ended."""

from pathlib import Path

import structlog

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_workers.snapshots.builder import MAX_LAYERS, first_to_merge
from sandfleet_workers.snapshots.errors import SnapshotDamaged
from sandfleet_workers.snapshots.kept_disk import DiskFile, DiskRecord, KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import Part, SnapshotManifest
from sandfleet_workers.snapshots.part_cache import PartCache, Pins
from sandfleet_workers.vm.formats import qcow2

log = structlog.get_logger()


async def snapshot_of(kept: KeptDisk, host_state: Path, parts: PartCache) -> LocalSnapshot:
    """With its memory, if the VM was captured and never ran again. Otherwise of the disk alone."""
    pins = Pins(parts)
    try:
        if manifest := await in_thread(kept.capture):
            try:
                return await _captured(manifest, pins)
            except (SnapshotDamaged, FileNotFoundError) as error:  # unlike the disk, it was not flushed
                log.warning("only the disk of a capture is whole", cause=str(error))
        return await _disk_only(kept, host_state, pins)
    except BaseException:
        pins.release()
        raise


async def _captured(path: Path, pins: Pins) -> LocalSnapshot:
    async def pin(role: str, sha256: str) -> None:
        if not await pins.find(sha256) and (await pins.add(path.with_name(sha256))).sha256 != sha256:
            raise SnapshotDamaged(role, sha256, "its bytes did not all reach the host's disk")

    await pin("manifest", path.name)
    manifest = SnapshotManifest.parse(await in_thread(path.read_bytes), path.name)
    for role, part in manifest.parts().items():
        await pin(role, part.sha256)
    return LocalSnapshot(path.name, manifest, pins)


async def _disk_only(kept: KeptDisk, host_state: Path, pins: Pins) -> LocalSnapshot:
    record = await in_thread(kept.record)

    async def part(file: DiskFile) -> Part:
        return await pins.add(kept.path(file), shared=file.shared)

    manifest = SnapshotManifest(
        format=1,
        **{name: getattr(record, name) for name in ("host", "shape", "hostname", "kit", "template")},
        synced=False,
        image=await part(record.image),
        disk=(await part(record.disk[0]), *await _layers(kept, record, pins)),
        spare=await part(record.spare) if record.spare else None,
        spare_path=record.spare_path,
        host_state=await pins.add(host_state),
        tools=None,
        base_memory=None,
        memory=(),
        devices=None,
        channel=None,
    )
    async with pins.parts.draft() as draft:
        await in_thread(draft.write_text, manifest.model_dump_json())
        return LocalSnapshot((await pins.add(draft)).sha256, manifest, pins)


async def _layers(kept: KeptDisk, record: DiskRecord, pins: Pins) -> list[Part]:
    """No more than a capture leaves, though a sandbox is lost again and again with no freeze in between."""
    size = record.shape.disk << 20
    paths = [
        path for path in map(kept.path, record.disk[1:]) if await in_bulk_thread(_holds_data, path, size)
    ]
    if len(paths) <= MAX_LAYERS:
        return [await pins.add(path) for path in paths]
    sizes = await in_thread(lambda: [path.stat().st_size for path in paths])
    first = min(first_to_merge(sizes), MAX_LAYERS - 1)
    async with pins.parts.draft() as merged:
        await in_bulk_thread(_merge, paths[first:], size, merged)
        return [await pins.add(path) for path in (*paths[:first], merged)]


def _holds_data(layer: Path, size: int) -> bool:
    with qcow2.open_layers([layer], size) as layers:
        return bool(layers.places)


def _merge(paths: list[Path], size: int, target: Path) -> None:
    with qcow2.open_layers(paths, size) as layers:
        qcow2.write(layers.clusters(), size, target)
