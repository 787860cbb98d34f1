"""Encrypts a stream in pieces, each with AES-GCM, so that no byte is used before it is authenticated.

After the header (magic, the key's generation, a salt) come pieces of 1 MiB with their tags. The last one is
shorter, and a piece's nonce is its number, so pieces can be neither moved nor cut off.
"""

import io
import secrets
import struct
from pathlib import Path
from typing import IO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .keys import Keyring

_HEADER = struct.Struct("<8sI32s")
HEADER_SIZE = _HEADER.size
_MAGIC = b"SFENC001"
_PIECE, _TAG = 1 << 20, 16


def _cipher(keyring: Keyring, generation: int, salt: bytes, name: str) -> AESGCM:
    return AESGCM(keyring.derive(f"part:{name}:{salt.hex()}", generation))


def read_header(start: bytes) -> tuple[int, bytes]:
    """The key's generation, and the salt."""
    if len(start) < HEADER_SIZE or not start.startswith(_MAGIC):
        raise ValueError("its header is wrong")
    _, generation, salt = _HEADER.unpack_from(start)
    return generation, salt


def encrypt_again(source: Path, target: Path, keyring: Keyring, name: str) -> None:
    """With the newest key. Raises ValueError for a source that was changed."""
    with open(source, "rb") as old, open(target, "xb") as new:
        reader, writer = Decrypting(old, keyring, name), Encrypting(new, keyring, name)
        while data := reader.read(_PIECE):
            writer.write(data)
        writer.end_piece()


class Encrypting:
    def __init__(self, file: IO[bytes], keyring: Keyring, name: str) -> None:
        salt = secrets.token_bytes(32)
        self._file, self._cipher = file, _cipher(keyring, keyring.newest, salt, name)
        self._pending, self._number = bytearray(), 0
        file.write(_HEADER.pack(_MAGIC, keyring.newest, salt))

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
        generation, salt = read_header(file.read(HEADER_SIZE))
        self._file, self._cipher = file, _cipher(keyring, generation, salt, name)
        self._piece, self._number, self._last = io.BytesIO(), 0, False

    def read(self, size: int = -1) -> bytes:
        while not (data := self._piece.read(size)) and not self._last:
            try:
                piece = self._cipher.decrypt(self._number.to_bytes(12), self._file.read(_PIECE + _TAG), None)
            except InvalidTag:
                raise ValueError("it does not decrypt") from None
            self._piece, self._number, self._last = io.BytesIO(piece), self._number + 1, len(piece) < _PIECE
        return data
