import io
import os

import pytest

from sandfleet_store.secrets.cipher import Decrypting, Encrypting
from sandfleet_store.secrets.keys import Keyring

KEYS = Keyring((bytes(32),))
MIB, HEADER, PIECE = 1 << 20, 44, (1 << 20) + 16


def encrypt(data, keyring=KEYS):
    writer = Encrypting(file := io.BytesIO(), keyring, "part")
    writer.write(data)
    writer.end_piece()
    return file.getvalue()


def decrypt(stored, keyring=KEYS, name="part"):
    reader = Decrypting(io.BytesIO(stored), keyring, name)
    return b"".join(iter(lambda: reader.read(300_000), b""))


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, 2 * MIB + 1])
def test_any_size_comes_back_also_after_a_rotation(size):
    data = os.urandom(size)
    assert decrypt(encrypt(data), Keyring((*KEYS.generations, b"1" * 32))) == data


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored[: HEADER + PIECE],
        lambda stored: stored[:HEADER] + stored[HEADER + PIECE :],
        lambda stored: stored[:-1] + bytes([stored[-1] ^ 1]),
        lambda stored: stored + b"x",
    ],
    ids=["cut at a piece's end", "a piece left out", "a bit flipped", "a byte added"],
)
def test_a_change_is_noticed(change):
    with pytest.raises(ValueError, match="does not decrypt"):
        decrypt(change(encrypt(bytes(2 * MIB + 5))))


def test_it_opens_under_neither_another_name_nor_another_key():
    for wrong in ({"name": "other"}, {"keyring": Keyring((b"1" * 32,))}):
        with pytest.raises(ValueError, match="does not decrypt"):
            decrypt(encrypt(b"data"), **wrong)
