"""Encrypts a stream in pieces, each with AES-GCM, so that no byte is used before it is authenticated.

After the header (magic, the key's generation, a salt) come pieces of 1 MiB with their tags. The last one is
shorter, and a piece's nonce is its number, so pieces can be neither moved nor cut off.
"""

import io
import secrets
import struct
from pathlib import Path
from typing import IO, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .keys import Keyring

_HEADER = struct.Struct("<8sI32s")
HEADER_SIZE = _HEADER.size
_MAGIC = b"SFENC001"
_PIECE, _TAG = 1 << 20, 16


class Header(NamedTuple):
    magic: bytes
    generation: int
    salt: bytes


def read_header(start: bytes) -> Header:
    """Of a stream or of a pack."""
    if len(start) < HEADER_SIZE or not start.startswith(b"SF"):
        raise ValueError("its header is wrong")
    return Header(*_HEADER.unpack_from(start))


def begin(magic: bytes, keyring: Keyring, name: str) -> tuple[bytes, AESGCM]:
    """The header of a new object, and the key that only this object has."""
    header = _HEADER.pack(magic, keyring.newest, secrets.token_bytes(32))
    return header, key_of(header, magic, keyring, name)


def key_of(start: bytes, magic: bytes, keyring: Keyring, name: str) -> AESGCM:
    if (header := read_header(start)).magic != magic:
        raise ValueError("its header is wrong")
    return AESGCM(keyring.derive(f"part:{name}:{header.salt.hex()}", header.generation))


def encrypt_again(source: Path, target: Path, keyring: Keyring, name: str) -> None:
    """With the newest key. Raises ValueError for a source that was changed."""
    with open(source, "rb") as old, open(target, "xb") as new:
        reader, writer = Decrypting(old, keyring, name), Encrypting(new, keyring, name)
        while data := reader.read(_PIECE):
            writer.write(data)
        writer.end_piece()


class Encrypting:
    def __init__(self, file: IO[bytes], keyring: Keyring, name: str) -> None:
        header, self._cipher = begin(_MAGIC, keyring, name)
        self._file, self._pending, self._number = file, bytearray(), 0
        file.write(header)

    def write(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= _PIECE:
            self.end_piece()

    def end_piece(self) -> None:
        """Call once more after the last write."""
        piece = bytes(self._pending[:_PIECE])
        del self._pending[:_PIECE]
        self._file.write(self._cipher.encrypt(self._number.to_bytes(12), piece, None))
        self._number += 1


class Decrypting:
    """Raises ValueError for a stream that was tampered with or damaged."""

    def __init__(self, file: IO[bytes], keyring: Keyring, name: str) -> None:
        self._file, self._cipher = file, key_of(file.read(HEADER_SIZE), _MAGIC, keyring, name)
        self._piece, self._number, self._last = io.BytesIO(), 0, False

    def read(self, size: int = -1) -> bytes:
        while not (data := self._piece.read(size)) and not self._last:
            try:
                piece = self._cipher.decrypt(self._number.to_bytes(12), self._file.read(_PIECE + _TAG), None)
            except InvalidTag:
                raise ValueError("it does not decrypt") from None
            self._piece, self._number, self._last = io.BytesIO(piece), self._number + 1, len(piece) < _PIECE
        return data
