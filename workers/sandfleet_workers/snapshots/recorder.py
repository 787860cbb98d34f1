"""Turns what a VMM has saved into a snapshot, and remembers what the next one can build on."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, uncancellable
from sandfleet_templates.models import Image
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.snapshots.kept_disk import DiskFile, DiskRecord, KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import Part, SnapshotHost, SnapshotManifest, SnapshotTemplate
from sandfleet_workers.snapshots.part_cache import Pins
from sandfleet_workers.vm.driver import BASE, IMAGE, INSERTED, MEMORY, STATE, TOOLS, Driver, Vm, VmSpec
from sandfleet_workers.vm.formats import pages

MAX_LAYERS = 8
"""Over the base, of memory and of disk each."""

_CAPTURE = "capture"
_BASE_MEMORY = f"{BASE}/{MEMORY}"


@dataclass(frozen=True)
class Moment:
    """The host's side of a capture."""

    hostname: str
    channel: ChannelState
    host_state: bytes
    synced: bool
    spare_path: str | None


class Recorder:
    """Costs a machine next to nothing until its first capture. Files go by their names in the VM's folder."""

    def __init__(self, driver: Driver, spec: VmSpec, image: Image, kit: str, pins: Pins) -> None:
        self._driver = driver
        self._spec = spec
        self._image = image
        self._kit = kit
        self._pins = pins
        self._lent: dict[str, os.stat_result] = {}
        self._known: dict[str, Part] = {}
        self._memory: list[Part] = []
        self._mapped: list[str] = []
        self._has_base_memory = False
        self._captured = False

    def note(self, *names: str) -> None:
        """Remember files that their owner may delete or replace while the VMM has them open. Blocks."""
        self._lent |= {name: (self._spec.folder / name).stat() for name in names}

    def start_from_base(self) -> None:
        self._has_base_memory = True

    def start_from(self, manifest: SnapshotManifest, disk: Sequence[str], memory: str | None) -> None:
        """Without `memory`, the name of the file that it maps, the machine has the snapshot's disk only."""
        self._known = {IMAGE: manifest.image, **dict(zip(disk, manifest.disk, strict=True))}
        if manifest.spare:
            self._known[INSERTED] = manifest.spare
        if memory:
            assert manifest.tools
            self._kit, self._known[TOOLS] = manifest.kit, manifest.tools
            self._memory, self._mapped = list(manifest.memory), [memory]
            if manifest.base_memory:
                self._has_base_memory, self._known[_BASE_MEMORY] = True, manifest.base_memory

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        """An empty folder for one capture."""
        folder = self._spec.folder / _CAPTURE
        try:
            await self._pins.parts.space.make_room(self._spec.shape.memory << 20)
            await in_thread(folder.mkdir)
            yield folder
        finally:
            parts = (*self._known.values(), *self._memory)
            self._pins.release(keep=[*self._mapped, *(part.sha256 for part in parts)])
            await in_thread(shutil.rmtree, folder, True)

    async def seal(self, vm: Vm, folder: Path, moment: Moment, paused: float) -> LocalSnapshot:
        """Make a snapshot of what `vm.capture` left in `folder`. The guest may be running again."""
        await vm.finish_capture()
        manifest = SnapshotManifest(
            format=1,
            host=SnapshotHost.of(self._driver),
            shape=self._spec.shape,
            hostname=moment.hostname,
            kit=self._kit,
            template=SnapshotTemplate.of(self._image),
            synced=moment.synced,
            tools=await self._part(vm, TOOLS, shared=True),
            image=await self._part(vm, IMAGE, shared=True),
            disk=await self._seal_disk(vm),
            base_memory=await self._part(vm, _BASE_MEMORY, shared=True) if self._has_base_memory else None,
            memory=await self._seal_memory(folder),
            devices=await self._pins.add(folder / STATE),
            channel=await self._keep(folder / "channel", await in_thread(_encode, moment.channel)),
            host_state=await self._keep(folder / "host", moment.host_state),
            spare=await self._part(vm, INSERTED) if moment.spare_path else None,
            spare_path=moment.spare_path,
        )
        own = await self._keep(folder / "manifest", manifest.model_dump_json().encode())
        return LocalSnapshot(own.sha256, manifest, self._pins, paused=paused).share()

    async def keep(self, vm: Vm, kept: KeptDisk, hostname: str, spare_path: str | None) -> None:
        """Have `kept` hold the files that the disk consists of now."""

        async def link(name: str, *, shared: bool = False) -> DiskFile:
            shared = self._known[name].shared if name in self._known else shared
            file = DiskFile(name=name.replace("/", "-"), shared=shared)
            try:
                await in_bulk_thread(kept.link, file, await self._path(vm, name))
            except OSError:
                if name != IMAGE:
                    raise
                # It is on another file system, or was deleted. As a part, it is copied once for all VMs.
                part = await self._part(vm, IMAGE, shared=shared)
                await in_bulk_thread(kept.link, file, self._pins.path(part.sha256))
            return file

        record = DiskRecord(
            host=SnapshotHost.of(self._driver),
            shape=self._spec.shape,
            hostname=hostname,
            kit=self._kit,
            template=SnapshotTemplate.of(self._image),
            image=await link(IMAGE, shared=True),
            disk=tuple([await link(name, shared=name.startswith(f"{BASE}/")) for name in vm.disk_files]),
            spare=await link(INSERTED) if spare_path else None,
            spare_path=spare_path,
        )
        await in_thread(kept.describe, record)

    async def _seal_disk(self, vm: Vm) -> tuple[Part, ...]:
        root, *layers = vm.sealed
        if len(layers) > MAX_LAYERS:
            sizes = await in_thread(lambda: [(self._spec.folder / name).stat().st_size for name in layers])
            await uncancellable(self._merge_disk(vm, layers[first_to_merge(sizes) :]))
        base = await self._part(vm, root, shared=root.startswith(f"{BASE}/"))
        return (base, *[await self._part(vm, name) for name in vm.sealed[1:]])

    async def _merge_disk(self, vm: Vm, names: Sequence[str]) -> None:
        await vm.merge_newest(len(names))
        for name in names:
            self._known.pop(name, None)

    async def _seal_memory(self, folder: Path) -> tuple[Part, ...]:
        count, layer = pages.count(self._spec.shape.memory), folder / MEMORY
        if self._captured:  # a page stays private once written, so the last capture has most of these
            await in_bulk_thread(pages.subtract, layer, self._paths(self._memory), count, folder / "news")
            layer = folder / "news"
        kept = self._memory
        if len(kept) >= MAX_LAYERS:
            first = first_to_merge([*(part.size for part in kept), (await in_thread(layer.stat)).st_size])
            await in_bulk_thread(pages.merge, [*self._paths(kept[first:]), layer], count, folder / "merged")
            kept, layer = kept[:first], folder / "merged"
        self._memory, self._captured = [*kept, await self._pins.add(layer)], True
        return tuple(self._memory)

    async def _part(self, vm: Vm, name: str, *, shared: bool = False) -> Part:
        if name not in self._known:
            self._known[name] = await self._pins.add(await self._path(vm, name), shared=shared)
        return self._known[name]

    async def _path(self, vm: Vm, name: str) -> Path:
        path = self._spec.folder / name
        return await in_thread(_as_opened_by, vm.pid, self._lent[name], path) if name in self._lent else path

    async def _keep(self, path: Path, data: bytes) -> Part:
        await in_thread(path.write_bytes, data)
        return await self._pins.add(path)

    def _paths(self, parts: Sequence[Part]) -> list[Path]:
        return [self._pins.path(part.sha256) for part in parts]


def first_to_merge(sizes: Sequence[int]) -> int:
    """Where the newest layers begin that are worth making one: at least two, and none far above the rest.

    So a large old layer is not written and uploaded again for the sake of a few small ones.
    """
    first = len(sizes) - 2
    while first > 0 and sizes[first - 1] <= 2 * sum(sizes[first:]):
        first -= 1
    return first


def _encode(state: ChannelState) -> bytes:
    return state.model_dump_json().encode()


def _as_opened_by(pid: int, wanted: os.stat_result, name: Path) -> Path:
    # The name comes first: what a jailed VMM has open is on another mount, and could only be copied.
    for path in (name, *Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(path.stat(), wanted):
                return path
    raise FileNotFoundError(f"the VMM no longer has {name} open")
