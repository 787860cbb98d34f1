"""Turns what a VMM has saved into a snapshot, and remembers what the next one can build on."""

import contextlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, cast

from sandfleet.errors import Unavailable
from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.kept_disk import DiskFile, DiskRecord, KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotHost, SnapshotManifest, SnapshotTemplate
from sandfleet_workers.snapshots.memory_stack import MemoryStack
from sandfleet_workers.snapshots.merging import MAX_LAYERS, first_to_merge
from sandfleet_workers.vm.driver import finish_step
from sandfleet_workers.vm.layout import BASE, BASE_DISK, BASE_MEMORY, IMAGE, INSERTED, STATE, TOOLS
from sandfleet_workers.vm.machine import Machine

_CAPTURE = "capture"


class SnapshotBuilder:
    """Serves one machine. Files go by their names in its folder."""

    def __init__(self, machine: Machine, host: SnapshotHost, kit: str, pins: Pins) -> None:
        self._machine, self._vm, self._spec = machine, machine.vm, machine.spec
        self._host, self._kit, self.pins = host, kit, pins
        self._known: dict[str, Part] = {}
        self._memory = MemoryStack(pins, self._spec.shape.memory)
        self._has_base_memory = BASE_DISK in machine.spec.disk
        self._template = SnapshotTemplate.model_validate(machine.image)
        self._lazy = {name: file for name, file in self._spec.lazy.items() if isinstance(file, LazyFile)}
        for name, file in self._lazy.items():
            self._known[name] = file.part
            pins.hold_lazy(file)
        self._kept: DiskRecord | None = None

    def start_from(self, manifest: SnapshotManifest, memory: str | None) -> None:
        """Without `memory`, the name of the file that it maps, the machine has the snapshot's disk only."""
        self._known = {IMAGE: manifest.image, **dict(zip(self._spec.disk, manifest.disk, strict=True))}
        if manifest.spare:
            self._known[INSERTED] = manifest.spare
        if memory:
            assert manifest.tools
            self._kit, self._known[TOOLS] = manifest.kit, manifest.tools
            self._memory.start_from(manifest.base_memory, manifest.memory, memory)
            if manifest.base_memory:
                self._has_base_memory, self._known[BASE_MEMORY] = True, manifest.base_memory

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        """An empty folder for one capture."""
        folder = self._spec.folder / _CAPTURE
        try:
            await self.pins.parts.space.make_room(self._spec.shape.memory << 20)
            await in_thread(folder.mkdir)
            yield folder
        finally:
            self.pins.release(keep=[*self._memory.files, *(part.sha256 for part in self._known.values())])
            await in_thread(shutil.rmtree, folder, True)

    def close(self) -> None:
        self._memory.close()
        self.pins.release()

    async def prepare(self, folder: Path) -> None:
        follows_last, self._memory.is_current = self._memory.is_current, False
        await self._vm.prepare_capture(folder, follows_last=follows_last)

    async def build(
        self, folder: Path, channel: ChannelState, host_state: bytes, paused_at: float, *, synced: bool
    ) -> LocalSnapshot:
        """Make a snapshot of what `vm.capture` left in `folder`. The guest may be running again."""
        paused = time.monotonic() - paused_at
        changed_pages = await self._vm.finish_capture()
        channel_json = await in_thread(lambda: channel.model_dump_json().encode())
        manifest = SnapshotManifest(
            format=1,
            **self._description(),
            synced=synced,
            tools=await self._part(TOOLS),
            image=await self._part(IMAGE),
            disk=await self._seal_disk(),
            base_memory=await self._part(BASE_MEMORY) if self._has_base_memory else None,
            memory=await self._memory.add(changed_pages),
            devices=await self.pins.add(folder / STATE),
            channel=await self._add_bytes(folder / "channel", channel_json),
            host_state=await self._add_bytes(folder / "host", host_state),
            spare=await self._part(INSERTED) if self._machine.spare_path else None,
        )
        own = await self._add_bytes(folder / "manifest", manifest.model_dump_json().encode())
        return LocalSnapshot(own.sha256, manifest, self.pins, paused=paused).share()

    async def keep(self, kept: KeptDisk) -> None:
        """Have `kept` hold the files that the disk consists of now."""

        async def link(name: str) -> DiskFile:
            stored = self._lazy[name].part if name in self._lazy else None
            file = DiskFile(name=name.replace("/", "-"), shared=self._is_shared(name), stored=stored)
            try:
                if not stored:
                    await in_bulk_thread(kept.link, file, await self._path(name))
            except OSError:
                if name != IMAGE:
                    raise
                # It is on another file system, or was deleted. As a part, it is copied once for all VMs.
                await in_bulk_thread(kept.link, file, self.pins.path((await self._part(IMAGE)).sha256))
            return file

        record = DiskRecord(
            **self._description(),
            image=await link(IMAGE),
            disk=tuple([await link(name) for name in self._vm.disk_files]),
            spare=await link(INSERTED) if self._machine.spare_path else None,
        )
        if record != self._kept:
            await in_thread(kept.describe, record)
            self._kept = record

    def _description(self) -> dict[str, Any]:
        """The fields that a manifest and a kept disk's record have in common."""
        machine, template = self._machine, self._template
        names = {"hostname": machine.name, "kit": self._kit, "spare_path": machine.spare_path}
        return {
            "host": self._host,
            "shape": self._spec.shape,
            "template": template,
            "volumes": self._volumes(),
            **names,
        }

    def _volumes(self) -> dict[int, Part]:
        files = cast(dict[int, LazyFile], self._machine.spare.volumes)
        for offset, file in files.items():
            self._known[f"volume-{offset}"] = file.part
            self.pins.hold_lazy(file)
        return {offset: file.part for offset, file in files.items()}

    async def _seal_disk(self) -> tuple[Part, ...]:
        if len(layers := self._vm.sealed[1:]) > MAX_LAYERS:
            merged = layers[first_to_merge(await in_thread(lambda: list(map(self._size, layers)))) :]
            if len(merged := await self._made_local(merged)) > 1:
                await finish_step(self._vm, self._merge_disk(merged))
        return tuple([await self._part(name) for name in self._vm.sealed])

    def _size(self, name: str) -> int:
        return self._lazy[name].size if name in self._lazy else (self._spec.folder / name).stat().st_size

    async def _made_local(self, layers: Sequence[str]) -> Sequence[str]:
        """Put lazy layers in the machine's folder, where a merge looks for them.

        Return those above any that cannot be fetched. A later capture tries again, so none has to wait.
        """
        for index, name in reversed(list(enumerate(layers))):
            if name in self._lazy:
                try:
                    async with self.pins.parts.draft(self._lazy[name].size) as draft:
                        await self._lazy[name].copy_to(draft)
                        await in_thread(draft.rename, self._spec.folder / name)
                except (Unavailable, PartDamaged):
                    return layers[index + 1 :]
        return layers

    async def _merge_disk(self, names: Sequence[str]) -> None:
        await self._vm.merge_newest(len(names))
        for name in names:
            self._known.pop(name, None)

    async def _part(self, name: str) -> Part:
        if name not in self._known:
            path, lasting = await self._path(name), name == IMAGE or name.startswith(f"{BASE}/")
            self._known[name] = await self.pins.add(path, shared=self._is_shared(name), lasting=lasting)
        return self._known[name]

    def _is_shared(self, name: str) -> bool:
        if name in self._known:
            return self._known[name].shared
        if name.startswith(f"{BASE}/"):
            return self._template.shares_base
        return name == TOOLS or (name == IMAGE and self._template.shares_image)

    async def _path(self, name: str) -> Path:
        path, original = self._spec.folder / name, self._spec.borrowed.get(name)
        return await in_thread(_as_opened_by, self._vm.pid, original, path) if original else path

    async def _add_bytes(self, path: Path, data: bytes) -> Part:
        await in_thread(path.write_bytes, data)
        return await self.pins.add(path)


def _as_opened_by(pid: int, wanted: os.stat_result, name: Path) -> Path:
    # The name comes first: what a jailed VMM has open is on another mount, and could only be copied.
    for path in (name, *Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(path.stat(), wanted):
                return path
    raise FileNotFoundError(f"the VMM no longer has {name} open")
