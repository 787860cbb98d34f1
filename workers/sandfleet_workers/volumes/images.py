"""Makes a volume's next image from its last one and an archive of changes.

The last one stays in the store. Only its tables and folders are read, and the chunks that a change touches.
"""

import functools
import stat
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import IO, NamedTuple

from sandfleet_store.chunks.chunk_list import Piece
from sandfleet_store.chunks.store import pieces_of
from sandfleet_store.runtime.aio import in_cancellable_thread
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import MAX_SIZE, Budget
from sandfleet_templates.rootfs.nodes import walk
from sandfleet_templates.rootfs.reader import Ext4Reader
from sandfleet_templates.rootfs.writer import Reuse
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.store import PartStore
from sandfleet_workers.vm.formats import sparse

MOST_ENTRIES = 2_000_000

_PAGE, _PAGES_KEPT = 64 << 10, 256
_COPY_STEP = 4 << 20
_CHECK_EVERY = 0.25


class NewImage(NamedTuple):
    part: Part
    record: str
    size: int
    files: int


class _LastImage:
    """All of this blocks, through an outage too, until it is cancelled."""

    def __init__(self, file: LazyFile, budget: Budget) -> None:
        self.file, self._budget = file, budget
        self._page = functools.lru_cache(_PAGES_KEPT)(lambda number: bytes(self.read(number * _PAGE, _PAGE)))

    def read(self, offset: int, size: int) -> bytearray:
        reading = self.file.read(offset, size)
        while not (reading.done() or wait([reading], _CHECK_EVERY).done):
            self._budget.check()
        return reading.result()

    def read_tables(self, offset: int, size: int) -> bytes:
        number, start = divmod(offset, _PAGE)
        return (
            self._page(number)[start : start + size]
            if start + size <= _PAGE
            else bytes(self.read(offset, size))
        )

    def copy(self, source: int, target: int, size: int, descriptor: int) -> None:
        for done in range(0, size, _COPY_STEP):
            self._budget.check()
            sparse.write_at(
                descriptor, bytes(self.read(source + done, min(_COPY_STEP, size - done))), target + done
            )


async def next_image(parts: PartStore, tenant: str, last: LazyFile | None, changes: IO[bytes]) -> NewImage:
    """Store it. Raises InvalidRequest or TooLarge for changes that no image can take."""
    cancel, limits = threading.Event(), ImageLimits(MAX_SIZE, MOST_ENTRIES)
    old = _LastImage(last, Budget(limits, cancel)) if last else None

    def build() -> tuple[Reuse, int, int]:
        with ImageBuilder(draft, limits, cancel=cancel) as builder:
            if old:
                builder.start_from(Ext4Reader(old.read_tables, Budget(limits, cancel)))
            changes.seek(0)
            builder.add_changes(changes)
            files = builder.finish()
            contents = {node for _, node in walk(builder.names.root) if stat.S_ISREG(node.mode)}
            return builder.reuse(), sum(node.size for node in contents), files

    async def fill(pieces: Sequence[Piece]) -> None:
        def copy() -> None:
            for piece in kept.intersection(pieces):
                assert old
                old.copy(piece.offset, piece.offset, piece.size, file.fileno())

        await in_cancellable_thread(copy, cancel)

    async with parts.cache.draft(changes.seek(0, 2)) as draft:
        reuse, size, files = await in_cancellable_thread(build, cancel)
        with draft.open("r+b", buffering=0) as file:
            length = file.seek(0, 2)
            kept, new = await in_cancellable_thread(lambda: _cut(old, reuse, file.fileno(), length), cancel)
            part, record = await parts.upload_pieces(tenant, file.fileno(), sorted(kept | new), new, fill)
    return NewImage(part, record, size, files)


def _cut(old: _LastImage | None, reuse: Reuse, descriptor: int, length: int) -> tuple[set[Piece], set[Piece]]:
    """The old chunks that stay, and the new ones between them. Only those are made whole in the file."""
    kept, new = [], set[Piece]()
    if old:
        chunks = old.file.chunks
        touched = {number for start, end in reuse.changed for number in chunks.overlapping(start, end)}
        kept = [Piece(*chunks[number][:3]) for number in range(len(chunks)) if number not in touched]
    for start, end in _between(kept, length):
        for source, target, size in reuse.borrowed_within(start, end):
            assert old
            old.copy(source, target, size, descriptor)
        new.update(pieces_of(descriptor, start, end))
    return set(kept), new


def _between(pieces: Sequence[Piece], length: int) -> Iterator[tuple[int, int]]:
    end = 0
    for offset, size, _ in (*pieces, (length, 0, b"")):
        if offset > end:
            yield end, offset
        end = offset + size
