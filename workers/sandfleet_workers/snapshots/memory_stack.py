"""The layers that hold one machine's memory, over its base."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.merging import MAX_LAYERS, first_to_merge
from sandfleet_workers.vm.formats import pages
from sandfleet_workers.vm.formats.sparse import PAGE
from sandfleet_workers.vm.process.usage import need_room

_SMALL_LAYER = 32 << 20


class MemoryStack:
    def __init__(self, pins: Pins, mebibytes: int) -> None:
        self.layers: list[Part] = []
        self.is_current = False  # it has all that the VMM has saved so far
        self._pins, self._count = pins, pages.count(mebibytes)
        self._base: Part | None = None
        self._mapped: str | None = None
        self._in_mapped = 0  # layers
        self._has_grown = False
        self._in_store = ExitStack()

    @property
    def files(self) -> list[str]:
        """The names of those that must stay pinned."""
        return [*(part.sha256 for part in self.layers), *([self._mapped] if self._mapped else [])]

    def start_from(self, base: Part | None, layers: Sequence[Part], mapped: str) -> None:
        """`mapped` is the name of a plain file that has them all."""
        self._base, self.layers, self._mapped, self._in_mapped = base, list(layers), mapped, len(layers)
        for part in layers:
            if isinstance(source := self._pins.source(part.sha256), LazyFile):
                self._in_store.enter_context(source.in_use(as_drive=False))

    def close(self) -> None:
        self._in_store.close()

    async def add(self, rounds: Sequence[Path]) -> tuple[Part, ...]:
        """Use up the layers of one capture. A large first one stays apart, as a merge would copy it."""
        sizes = await _sizes(rounds)
        is_apart = len(rounds) > 1 and sizes[0] > max(_SMALL_LAYER, 2 * sum(sizes[1:]))
        for group in (rounds[:1], rounds[1:]) if is_apart else (rounds,):
            await self._add(await self._merged([], group) if len(group) > 1 else group[0])
        self.is_current = self._has_grown = True
        return tuple(self.layers)

    async def _add(self, layer: Path) -> None:
        [size] = await _sizes([layer])
        # A VMM may give all pages that were ever written, and every resume writes some with the same bytes.
        if self._has_grown or (self._mapped and size <= _SMALL_LAYER):
            mapped = self._pins.path(self._mapped) if self._mapped else None
            older, news = self._paths(self.layers[self._in_mapped :]), await self._new_file(layer, size)
            await in_bulk_thread(pages.subtract, layer, mapped, older, self._count, news)
            await in_bulk_thread(layer.unlink)
            layer, [size] = news, await _sizes([news])
        if any(isinstance(self._pins.source(part.sha256), LazyFile) for part in self._to_merge(size)):
            await self._replace_mapped_layers(layer.with_name("mapped"))
        if merged := self._to_merge(size):
            layer = await self._merged(self._paths(merged), [layer])
        kept = self.layers[: len(self.layers) - len(merged)]
        self.layers = [*kept, await self._pins.add(layer)]
        self._in_mapped = min(self._in_mapped, len(kept))

    def _to_merge(self, size: int) -> list[Part]:
        """With a new layer of that size."""
        if len(self.layers) < MAX_LAYERS:
            return []
        return self.layers[first_to_merge([*(part.size for part in self.layers), size]) :]

    async def _replace_mapped_layers(self, beside: Path) -> None:
        """By one that is made from the mapped file, so that no capture ever waits for the store."""
        assert self._mapped
        old, base = self.layers[: self._in_mapped], self._base and self._pins.path(self._base.sha256)
        mapped, layer = (
            self._pins.path(self._mapped),
            await self._new_file(beside, sum(each.size for each in old)),
        )
        await in_bulk_thread(pages.extract, mapped, base, bytearray(self._count), layer)
        self.layers, self._in_mapped = [await self._pins.add(layer), *self.layers[len(old) :]], 1
        self._in_store.close()

    async def _merged(self, kept: Sequence[Path], spent: Sequence[Path]) -> Path:
        target = await self._new_file(spent[-1], sum(await _sizes([*kept, *spent])))
        await in_bulk_thread(pages.merge, [*kept, *spent], self._count, target)
        for path in spent:
            await in_bulk_thread(path.unlink)
        return target

    async def _new_file(self, beside: Path, size: int) -> Path:
        size = min(size, self._count * (PAGE + 1))
        await self._pins.parts.space.make_room(size)
        await in_thread(need_room, beside.parent, size)
        return beside.with_name(f"{beside.name}+")

    def _paths(self, parts: Sequence[Part]) -> list[Path]:
        return [self._pins.path(part.sha256) for part in parts]


async def _sizes(paths: Sequence[Path]) -> list[int]:
    return await in_thread(lambda: [path.stat().st_size for path in paths])
