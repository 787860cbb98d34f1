"""The layers that hold one machine's memory, over its base."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.merging import MAX_LAYERS, first_to_merge
from sandfleet_workers.vm.formats import pages

_SMALL_LAYER = 32 << 20


class MemoryStack:
    def __init__(self, pins: Pins, mebibytes: int) -> None:
        self.layers: list[Part] = []
        self.is_current = False  # it has all that the VMM has saved so far
        self._pins, self._count = pins, pages.count(mebibytes)
        self._mapped: str | None = None
        self._in_mapped = 0  # layers
        self._has_grown = False
        self._in_store = ExitStack()

    @property
    def files(self) -> list[str]:
        """The names of those that must stay pinned."""
        return [*(part.sha256 for part in self.layers), *([self._mapped] if self._mapped else [])]

    def start_from(self, layers: Sequence[Part], mapped: str) -> None:
        """`mapped` is the name of a plain file that has them all."""
        self.layers, self._mapped, self._in_mapped = list(layers), mapped, len(layers)
        for part in layers:
            if isinstance(source := self._pins.source(part.sha256), LazyFile):
                self._in_store.enter_context(source.in_use(as_drive=False))

    def close(self) -> None:
        self._in_store.close()

    async def add(self, rounds: Sequence[Path]) -> tuple[Part, ...]:
        """The layers of one capture. A large first one stays apart, as merging would write it again."""
        sizes = await in_thread(lambda: [path.stat().st_size for path in rounds])
        is_apart = len(rounds) > 1 and sizes[0] > max(_SMALL_LAYER, 2 * sum(sizes[1:]))
        for group in (rounds[:1], rounds[1:]) if is_apart else (rounds,):
            await self._add(await self._merged(group) if len(group) > 1 else group[0])
        self.is_current = self._has_grown = True
        return tuple(self.layers)

    async def _add(self, layer: Path) -> None:
        kept, size = self.layers, (await in_thread(layer.stat)).st_size
        # A VMM may give all pages that were ever written, and every resume writes some with the same bytes.
        if self._has_grown or (self._mapped and size <= _SMALL_LAYER):
            mapped = self._pins.path(self._mapped) if self._mapped else None
            older = [self._pins.path(part.sha256) for part in kept[self._in_mapped :]]
            news = layer.with_name(f"{layer.name}-new")
            await in_bulk_thread(pages.subtract, layer, mapped, older, self._count, news)
            layer, size = news, (await in_thread(news.stat)).st_size
        if len(kept) >= MAX_LAYERS:
            first = first_to_merge([*(part.size for part in kept), size])
            wholes = [await self._whole(part, f"{layer}-{index}") for index, part in enumerate(kept[first:])]
            kept, layer = kept[:first], await self._merged([*wholes, layer])
        self.layers = [*kept, await self._pins.add(layer)]
        self._in_mapped = min(self._in_mapped, len(kept))

    async def _merged(self, layers: Sequence[Path]) -> Path:
        target = layers[-1].with_name(f"{layers[-1].name}-merged")
        await in_bulk_thread(pages.merge, layers, self._count, target)
        return target

    async def _whole(self, part: Part, spare_name: str) -> Path:
        if isinstance(source := self._pins.source(part.sha256), Path):
            return source
        await retry_while_unavailable(
            "fetching a layer to merge it", partial(source.copy_to, Path(spare_name))
        )
        return Path(spare_name)
