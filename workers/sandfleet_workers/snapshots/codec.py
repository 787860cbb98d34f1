"""A stored part: its packed form in one zstd frame, encrypted. Both ways block, and check the hash."""

import hashlib
from pathlib import Path
from typing import IO, cast

import zstandard

from sandfleet_store.secrets.cipher import Decrypting, Encrypting
from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.vm.formats import sparse

_LEVEL = 1  # a freeze waits for this, and higher levels gain little on memory


def compress(source: Path, target: Path, sha256: str, keyring: Keyring) -> int:
    """Return the size as stored. Raise ValueError rather than let wrong bytes take a good name."""
    total = hashlib.sha256()
    with open(target, "xb") as file:
        stored, compressor = Encrypting(file, keyring, sha256), zstandard.ZstdCompressor(_LEVEL).compressobj()
        for chunk in sparse.pack(source):
            total.update(chunk)
            stored.write(compressor.compress(chunk))
        stored.write(compressor.flush())
        stored.end_piece()
    if total.hexdigest() != sha256:
        raise ValueError("its file on this host has changed")
    return target.stat().st_size


def expand(source: Path, target: Path, sha256: str, limit: int, keyring: Keyring) -> None:
    """Raise ValueError unless this gives the right file, of at most `limit` bytes."""
    total = hashlib.sha256()
    with open(source, "rb") as file:
        reader = zstandard.ZstdDecompressor().stream_reader(
            cast(IO[bytes], Decrypting(file, keyring, sha256))
        )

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
