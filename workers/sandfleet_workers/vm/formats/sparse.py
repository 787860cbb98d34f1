"""Files that are mostly holes: copying them, and the packed form in which they are hashed and stored.

The packed form is the file's size, then the offset and bytes of each block that is not all zeros. It
depends on the content alone, not on where a file system put holes, and an empty terabyte costs nothing.
"""

import errno
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

PAGE = 4096

_BLOCK = 16 * PAGE
_STRIDE = 16 * _BLOCK
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("<8sQ")
_OFFSET = struct.Struct("<Q")
_MAGIC = b"SFPART01"


def pack(path: Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield _HEADER.pack(_MAGIC, os.fstat(file.fileno()).st_size)
        for start, end in extents(file.fileno(), _BLOCK):
            for offset in range(start, end, _STRIDE):
                data = os.pread(file.fileno(), min(_STRIDE, end - offset), offset)
                blocks = ((offset + at, data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK))
                yield b"".join(_OFFSET.pack(at) + block for at, block in blocks if not _is_zero(block))


def digest(path: Path) -> str:
    total = hashlib.sha256()
    for chunk in pack(path):
        total.update(chunk)
    return total.hexdigest()


def unpack(read: Callable[[int], bytes], target: Path, limit: int) -> None:
    """Write a file of at most `limit` bytes. Raise ValueError if `read` gives no packed file."""

    def take(size: int) -> bytes:
        if len(data := read(size)) != size:
            raise ValueError("it is cut short")
        return data

    magic, size = _HEADER.unpack(take(_HEADER.size))
    if magic != _MAGIC or size > limit:
        raise ValueError("its header is wrong")
    with open(target, "xb") as file:
        file.truncate(size)
        end = 0
        while first := read(1):
            (offset,) = _OFFSET.unpack(first + take(_OFFSET.size - 1))
            if not end <= offset < size:
                raise ValueError("a block is out of place")
            block = take(min(_BLOCK, size - offset))
            end = offset + len(block)
            step = PAGE if _ZEROS[:PAGE] in block else _BLOCK
            for at in range(0, len(block), step):
                if not _is_zero(piece := block[at : at + step]):
                    file.seek(offset + at)
                    file.write(piece)


def copy(source: Path, target: Path) -> None:
    with open(source, "rb", buffering=0) as old, open(target, "xb", buffering=0) as new:
        new.truncate(os.fstat(old.fileno()).st_size)
        for start, end in extents(old.fileno(), PAGE):
            _copy_range(old.fileno(), new.fileno(), start, end)


def link(source: Path, target: Path) -> None:
    """Make a hard link to the file that `source` leads to, which may be an entry of /proc/PID/fd."""
    with open(source, "rb") as file:
        # Only when it is given a descriptor does Python use the call that follows links.
        os.link(f"/proc/self/fd/{file.fileno()}", target, src_dir_fd=file.fileno())


def link_or_copy(source: Path, target: Path) -> None:
    try:
        link(source, target)
    except OSError:  # it was deleted, is another user's, or is on another file system
        copy(source, target)


def copy_without_zeros(source: Path, target: Path) -> None:
    """Leave a hole for each block of zeros, though the source has written it."""
    with open(source, "rb") as old, open(target, "xb", buffering=0) as new:
        new.truncate(size := os.fstat(old.fileno()).st_size)
        for offset in range(0, size, _BLOCK):
            if not _is_zero(block := old.read(_BLOCK)):
                write_at(new.fileno(), block, offset)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def _copy_range(source: int, target: int, offset: int, end: int) -> None:
    try:
        # Shares the blocks instead, on file systems that can.
        while offset < end and (copied := os.copy_file_range(source, target, end - offset, offset, offset)):
            offset += copied
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    for at in range(offset, end, _STRIDE):
        write_at(target, os.pread(source, min(_STRIDE, end - at), at), at)


def extents(descriptor: int, unit: int) -> Iterator[tuple[int, int]]:
    """The ranges that hold data, widened to whole units."""
    size, end = os.fstat(descriptor).st_size, 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        hole = os.lseek(descriptor, start, os.SEEK_HOLE)
        end = min(size, hole + -hole % unit)
        yield start - start % unit, end


def _is_zero(data: bytes) -> bool:
    return _ZEROS.startswith(data)
