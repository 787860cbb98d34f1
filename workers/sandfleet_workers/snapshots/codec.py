"""A part as it is stored: its packed form in one zstd frame. Both ways block, and check the hash."""

import hashlib
from pathlib import Path

import zstandard

from sandfleet_workers.vm import sparse

_LEVEL = 1  # a freeze waits for this, and higher levels gain little on memory


def compress(source: Path, target: Path, sha256: str) -> int:
    """Return the size as stored. Raise ValueError rather than let wrong bytes take a good name."""
    total = hashlib.sha256()
    with open(target, "xb") as file, zstandard.ZstdCompressor(_LEVEL).stream_writer(file) as writer:
        for chunk in sparse.pack(source):
            total.update(chunk)
            writer.write(chunk)
    if total.hexdigest() != sha256:
        raise ValueError("its file on this host has changed")
    return target.stat().st_size


def expand(source: Path, target: Path, sha256: str, limit: int) -> None:
    """Raise ValueError unless this gives the right file, of at most `limit` bytes."""
    total = hashlib.sha256()
    with open(source, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as reader:

        def read(size: int) -> bytes:
            data = reader.read(size)
            total.update(data)
            return data

        try:
            sparse.unpack(read, target, limit)
        except zstandard.ZstdError as error:
            raise ValueError("it does not decompress") from error
    if total.hexdigest() != sha256:
        raise ValueError("its bytes do not match its hash")
