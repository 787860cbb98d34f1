"""An image's file as numbered blocks. It grows at its end, and what is freed becomes a hole."""

import errno
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, BinaryIO, NamedTuple

from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.tar import CHUNK
from sandfleet_templates.rootfs.xattrs import BLOCK

# The superblock and the descriptors of up to 2048 groups take 17 blocks. They differ in every image, so
# a hole keeps them out of the chunk that has the first files.
FIRST_BLOCK = 96
_UNUSED_SHARE, _UNUSED_ANYWAY = 8, 1024  # up to an eighth as many blocks in gaps as in use, or this many
_COPY_STEP = 64 << 20


class BlockRun(NamedTuple):
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class BlockFile:
    def __init__(self, file: BinaryIO, budget: Budget) -> None:
        self._file, self._budget = file, budget
        file.seek(FIRST_BLOCK * BLOCK)

    @property
    def end(self) -> int:
        return self._file.tell() // BLOCK

    def resize(self, end: int) -> None:
        self._file.truncate(self._file.seek(end * BLOCK))

    def append(self, chunks: Iterable[bytes | bytearray]) -> int:
        """Write whole blocks, and return the number of the first."""
        start = self.end
        size = sum(map(self._file.write, chunks))
        self._file.write(bytes(-size % BLOCK))
        return start

    def reserve(self, length: int) -> int:
        """Leave room for blocks, and return the number of the first."""
        return self._file.seek(length * BLOCK, os.SEEK_CUR) // BLOCK - length

    def write(self, start: int, chunks: Iterable[bytes]) -> None:
        """Over blocks that were appended or reserved."""
        end = self._file.tell()
        self._file.seek(start * BLOCK)
        self.append(chunks)
        self._file.seek(end)
        self._file.flush()

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for at in range(0, size, CHUNK):
            self._budget.check()
            self._file.flush()
            yield os.pread(self._file.fileno(), min(CHUNK, size - at), start * BLOCK + at)

    def copy_from(self, source: IO[bytes], end: int) -> None:
        """Begin with another file's blocks before `end`. Its holes stay holes."""
        self.resize(end)
        old, new = source.fileno(), self._file.fileno()
        for at, stop in _data_ranges(old, end * BLOCK):
            while at < stop:
                self._budget.check()
                at += _copy(old, new, at, min(_COPY_STEP, stop - at))

    def keep_only(self, runs: Sequence[BlockRun]) -> dict[int, int]:
        """Erase all but these sorted runs, since root in a guest can read the whole drive.

        A run that moves changes its inode. So the last ones move up only once the gaps are large, and then
        until half of the allowance is left. Returns their new starts by their old ones.
        """
        used = sum(run.length for run in runs)
        allowed = max(used // _UNUSED_SHARE, _UNUSED_ANYWAY)
        is_wasteful = bool(runs) and runs[-1].end - FIRST_BLOCK - used > allowed
        moved: dict[int, int] = {}
        end, kept = 0, 0
        self.resize(self.end)
        for run in runs:
            unused = run.start - FIRST_BLOCK - kept
            start = max(end, FIRST_BLOCK) if is_wasteful and unused > allowed // 2 else run.start
            self._erase(end, start)
            if start != run.start:
                self.write(start, self.read(run.start, run.length * BLOCK))
                moved[run.start] = start
            end, kept = start + run.length, kept + run.length
        self.resize(end)
        self.resize(max(end, FIRST_BLOCK))
        return moved

    def _erase(self, start: int, end: int) -> None:
        if start == end:
            return
        self._budget.check()
        self._file.flush()
        size = (end - start) * BLOCK
        try:
            with mmap.mmap(self._file.fileno(), size, offset=start * BLOCK) as mapped:
                mapped.madvise(mmap.MADV_REMOVE)  # Python's only way to punch a hole
        except OSError:  # this file system has none
            self.write(start, (bytes(min(CHUNK, size - at)) for at in range(0, size, CHUNK)))


def _data_ranges(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    try:
        while (start := os.lseek(descriptor, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # only a hole is left
            raise


def _copy(source: int, target: int, at: int, size: int) -> int:
    """Returns how much it copied. Where the file system can, the two files share those blocks."""
    try:
        done = os.copy_file_range(source, target, size, at, at)
    except OSError:  # as between two file systems
        done = 0
    if not (done := done or os.pwrite(target, os.pread(source, min(size, CHUNK), at), at)):
        raise OSError(errno.EIO, "The base image was cut short while it was copied")
    return done
