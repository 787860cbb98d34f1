"""A part as one object: its packed form in a zstd frame, encrypted. Both ways block, and check the hash.

Small parts are stored so, and release 0.1.0 stored all so. `name` is that of the part's record.
"""

import hashlib
import io
from pathlib import Path
from typing import IO, cast

import zstandard

from sandfleet_store.secrets.cipher import Decrypting, Encrypting
from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.vm.formats import sparse


def compress(source: Path, sha256: str, name: str, keyring: Keyring) -> bytes:
    """Raise ValueError rather than let wrong bytes take a good name."""
    if hashlib.sha256(packed := b"".join(sparse.pack(source))).hexdigest() != sha256:
        raise ValueError("its file on this host has changed")
    writer = Encrypting(stored := io.BytesIO(), keyring, name)
    writer.write(zstandard.compress(packed, 1))
    writer.end_piece()
    return stored.getvalue()


def expand(source: Path, target: Path, sha256: str, limit: int, name: str, keyring: Keyring) -> None:
    """Raise ValueError unless this gives the right file, of at most `limit` bytes."""
    total = hashlib.sha256()
    with open(source, "rb") as file:
        reader = zstandard.ZstdDecompressor().stream_reader(cast(IO[bytes], Decrypting(file, keyring, name)))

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
