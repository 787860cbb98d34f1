import hmac

import pytest
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sandfleet_store.secrets.keys import Keyring
from sandfleet_workers.parts import codec
from sandfleet_workers.vm.formats import sparse
from tests.support.parts import MIB

KEYS = Keyring((bytes(32),))


def test_a_sparse_file_stays_sparse_and_its_hash_ignores_where_the_holes_are(tmp_path):
    holey, dense, size = tmp_path / "holey", tmp_path / "dense", 8 * MIB + 5
    with open(holey, "wb") as file:
        for offset in (70000, 3 * MIB - 1, size - 2):
            file.seek(offset)
            file.write(b"xy")
    dense.write_bytes(holey.read_bytes())
    (tmp_path / "stored").write_bytes(codec.compress(dense, sparse.digest(holey), "name", KEYS))
    codec.expand(tmp_path / "stored", tmp_path / "expanded", sparse.digest(holey), size, "name", KEYS)
    sparse.copy(holey, tmp_path / "copied")
    for path in (tmp_path / "expanded", tmp_path / "copied"):
        assert path.read_bytes() == dense.read_bytes()
        assert path.stat().st_blocks * 512 < MIB // 4
    with pytest.raises(ValueError, match="header"):
        codec.expand(
            tmp_path / "stored", tmp_path / "too large", sparse.digest(holey), size - 1, "name", KEYS
        )


def test_the_stored_form_is_that_of_the_first_release(tmp_path):
    (tmp_path / "file").write_bytes(bytes(65536) + b"a")
    name = sparse.digest(tmp_path / "file")
    stored = codec.compress(tmp_path / "file", name, name, KEYS)
    assert stored[:12] == b"SFENC001" + bytes(4)
    key = hmac.digest(bytes(32), f"part:{name}:{stored[12:44].hex()}".encode(), "sha256")
    packed = zstandard.decompress(AESGCM(key).decrypt(bytes(12), stored[44:], None), 100)
    assert packed == b"SFPART01" + (65537).to_bytes(8, "little") + (65536).to_bytes(8, "little") + b"a"
