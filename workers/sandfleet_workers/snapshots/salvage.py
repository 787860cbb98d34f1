"""Makes a snapshot of a kept disk whose VM has ended."""

from pathlib import Path

import structlog

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.parts.store import PartStore
from sandfleet_workers.snapshots.kept_disk import DiskFile, DiskRecord, KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from sandfleet_workers.snapshots.merging import MAX_LAYERS, first_to_merge
from sandfleet_workers.vm.formats import qcow2

log = structlog.get_logger()


async def snapshot_of(kept: KeptDisk, host_state: Path, store: PartStore, tenant: str) -> LocalSnapshot:
    """With its memory, if the VM was captured and never ran again. Otherwise of the disk alone."""
    pins = Pins(store.cache, tenant)
    try:
        if manifest := await in_thread(kept.capture):
            try:
                return await _captured(manifest, pins, store)
            except (PartDamaged, FileNotFoundError) as error:  # unlike the disk, it was not flushed
                log.warning("only the disk of a capture is whole", cause=str(error))
        return await _disk_only(kept, host_state, pins, store)
    except BaseException:
        pins.release()
        raise


async def _captured(path: Path, pins: Pins, store: PartStore) -> LocalSnapshot:
    async def pin(role: str, sha256: str, shared: bool) -> None:
        if await pins.find(sha256, shared=shared):
            return
        if (await pins.add(path.with_name(sha256), shared=shared)).sha256 != sha256:
            raise PartDamaged(role, sha256, "its bytes did not all reach the host's disk")

    await pin("manifest", path.name, False)
    manifest = SnapshotManifest.parse(await in_thread(path.read_bytes), path.name)
    for role, part in manifest.parts().items():
        is_linked = await in_thread(path.with_name(part.sha256).exists)
        await (pin(role, part.sha256, part.shared) if is_linked else store.open(pins, role, part))
    return LocalSnapshot(path.name, manifest, pins)


async def _disk_only(kept: KeptDisk, host_state: Path, pins: Pins, store: PartStore) -> LocalSnapshot:
    record = await in_thread(kept.record)

    async def part(file: DiskFile, may_share: bool = False) -> Part:
        if file.stored:
            await store.open(pins, file.name, file.stored)
        return file.stored or await pins.add(kept.path(file), shared=file.shared and may_share)

    async def layers() -> list[Part]:
        """No more than a capture leaves, though a sandbox is lost again and again with no freeze between."""
        files = [file for file in record.disk[1:] if await in_bulk_thread(_holds_data, kept, file, record)]
        if len(files) <= MAX_LAYERS:
            return [await part(file) for file in files]
        sizes = await in_thread(lambda: [_size(kept, file) for file in files])
        first = min(first_to_merge(sizes), MAX_LAYERS - 1)
        paths = [
            await store.fetch(pins, file.name, file.stored) if file.stored else kept.path(file)
            for file in files[first:]
        ]
        async with pins.parts.draft() as merged:
            await in_bulk_thread(_merge, paths, record.shape.disk << 20, merged)
            return [*[await part(file) for file in files[:first]], await pins.add(merged)]

    for volume in record.volumes.values():
        await store.open(pins, "volume", volume)
    manifest = SnapshotManifest(
        format=1,
        **{
            name: getattr(record, name)
            for name in ("host", "shape", "hostname", "kit", "template", "volumes")
        },
        synced=False,
        image=await part(record.image, record.template.shares_image),
        disk=(await part(record.disk[0], record.template.shares_base), *await layers()),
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


def _holds_data(kept: KeptDisk, layer: DiskFile, record: DiskRecord) -> bool:
    if layer.stored:
        return True
    with qcow2.open_layers([kept.path(layer)], record.shape.disk << 20) as layers:
        return bool(layers.places)


def _size(kept: KeptDisk, file: DiskFile) -> int:
    return file.stored.size if file.stored else kept.path(file).stat().st_size


def _merge(paths: list[Path], size: int, target: Path) -> None:
    with qcow2.open_layers(paths, size) as layers:
        qcow2.write(layers.clusters(), size, target)
