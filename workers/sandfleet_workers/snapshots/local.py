"""A snapshot that is ready for use on this host."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Self, cast

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_templates.models import Image
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from sandfleet_workers.vm.driver import Shape, VmFault
from sandfleet_workers.vm.formats import pages, qcow2, sparse


class LocalSnapshot:
    """Pins its files until `release`, or the end of its `with` block."""

    def __init__(self, sha256: str, manifest: SnapshotManifest, pins: Pins, *, paused: float = 0.0) -> None:
        self.sha256 = sha256  # of the manifest
        self.manifest = manifest
        self.paused = paused  # seconds for which the parent was paused; 0 if the snapshot was fetched
        self.pins = pins

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def shape(self) -> Shape:
        return self.manifest.shape

    @property
    def image(self) -> Image:
        return Image(source=self.source(self.manifest.image), **dict(self.manifest.template))

    async def host_state(self) -> bytes:
        return await in_thread(self.path(self.manifest.host_state).read_bytes)

    async def channel_state(self) -> ChannelState:
        assert self.manifest.channel
        path = self.path(self.manifest.channel)
        return await in_thread(lambda: ChannelState.model_validate_json(path.read_bytes()))

    async def check_layers(self) -> None:
        """Raise if a layer of the disk is not safe to give to a VMM."""
        for number, part in enumerate(self.manifest.disk[1:], 1):
            if flaw := qcow2.flaw(await _start_of(self.source(part), qcow2.HEADER_SIZE)):
                raise PartDamaged(f"disk layer {number}", part.sha256, flaw)

    def release(self) -> None:
        self.pins.release()

    def path(self, part: Part) -> Path:
        self._require(part.sha256)
        return self.pins.path(part.sha256)

    def source(self, part: Part) -> Path | LazyFile:
        self._require(part.sha256)
        return self.pins.source(part.sha256)

    def files(self) -> list[tuple[str, Path]]:
        """Its manifest and those of its parts that are whole on this host, each with its hash."""
        sources = [(part.sha256, self.source(part)) for part in self.manifest.parts().values()]
        whole = [(sha256, source) for sha256, source in sources if isinstance(source, Path)]
        return [(self.sha256, self.pins.path(self.sha256)), *whole]

    def share(self, *, disk_only: bool = False) -> "LocalSnapshot":
        """The same snapshot with pins of its own."""
        names = [self.sha256, *(part.sha256 for part in self.manifest.parts(disk_only=disk_only).values())]
        self._require(*names)
        return LocalSnapshot(self.sha256, self.manifest, self.pins.share(names), paused=self.paused)

    async def lay_out_memory(self) -> str:
        """Pin one plain file of the guest's memory, which all clones map, and return its name."""
        name = self._memory_name(len(self.manifest.memory))
        async with self.pins.parts.lock(self.pins.key(name)):
            if not await self.pins.find(name):
                async with self.pins.parts.draft(self.shape.memory << 20) as draft:
                    done = await self._start_memory(draft)
                    await self._apply(self.manifest.memory[done:], draft)
                    await self.pins.put(name, draft, made_of=self.manifest.memory)
        return name

    async def _apply(self, layers: Sequence[Part], memory: Path) -> None:
        count = pages.count(self.shape.memory)
        for is_here, group in groupby(layers, lambda part: isinstance(self.source(part), Path)):
            if is_here:
                await in_bulk_thread(pages.apply, list(map(self.path, group)), count, memory)
                continue
            for part in group:
                await _apply_stored(cast(LazyFile, self.source(part)), count, memory)

    async def _start_memory(self, draft: Path) -> int:
        """Return how many layers the new file already holds."""
        for depth in reversed(range(1, len(self.manifest.memory))):
            # After a freeze nobody maps the parent's file, so only the new pages need to be written.
            if await self.pins.parts.withdraw(self.pins.key(name := self._memory_name(depth)), draft):
                return depth
            with Pins(self.pins.parts, self.pins.tenant) as pins:
                if await pins.find(name):
                    await in_bulk_thread(sparse.copy, pins.path(name), draft)
                    return depth
        if base := self.manifest.base_memory:
            await in_bulk_thread(sparse.copy, self.path(base), draft)
        else:
            await in_thread(draft.touch)
            await in_thread(os.truncate, draft, self.shape.memory << 20)
        return 0

    def _memory_name(self, depth: int) -> str:
        layers = (self.manifest.base_memory, *self.manifest.memory[:depth])
        names = [part and part.sha256 for part in layers]
        return f"memory-{hashlib.sha256(repr((self.shape.memory, names)).encode()).hexdigest()}"

    def _require(self, *names: str) -> None:
        if not all(name in self.pins for name in names):
            raise VmFault("the snapshot was released, or only its disk was fetched; fetch it again")


async def _apply_stored(layer: LazyFile, count: int, memory: Path) -> None:
    """Straight from the store. A file of the layer would double what has to be written."""
    layer_map = bytearray(count)

    def keep_map(data: bytes, offset: int) -> None:
        piece = data[: count - offset]
        layer_map[offset : offset + len(piece)] = piece

    await layer.deliver(keep_map, end=count)
    with await in_thread(open, memory, "r+b") as file:
        scatterer = await in_bulk_thread(pages.Scatterer, layer_map, file.fileno())
        await layer.deliver(scatterer.write)
        await in_bulk_thread(scatterer.write_zeros, layer.chunks.gaps())


async def _start_of(source: Path | LazyFile, size: int) -> bytes:
    if isinstance(source, LazyFile):
        reading = await in_thread(source.read, 0, size)
        return bytes(await asyncio.wrap_future(reading))
    with await in_thread(lambda: source.open("rb")) as file:
        return await in_thread(file.read, size)
