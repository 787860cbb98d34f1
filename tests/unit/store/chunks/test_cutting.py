import random

import pytest

from sandfleet_store.chunks.cutting import BLOCK, LARGEST, cut
from tests.support.parts import MIB


def chunks_of(path):
    with path.open("rb") as file:
        return [(offset, bytes(data)) for offset, data in cut(file.fileno())]


@pytest.mark.parametrize("seed", range(12))
def test_chunks_give_the_file_back_wherever_its_holes_are(tmp_path, seed):
    rng, holey, dense = random.Random(seed), tmp_path / "holey", tmp_path / "dense"
    with holey.open("wb") as file:
        for _ in range(rng.randrange(8)):
            file.seek(rng.choice([0, 1, BLOCK, 63 * BLOCK, 64 * BLOCK, 9 * MIB]), 1)
            file.write(rng.randbytes(rng.choice([1, BLOCK, 70 * BLOCK, 3 * MIB])))
        file.truncate(file.tell() + rng.choice([0, 5, MIB, MIB + 5]))
    dense.write_bytes(content := holey.read_bytes())
    rebuilt, end = bytearray(len(content)), 0
    for offset, data in chunks_of(holey):
        assert (offset >= end, offset % BLOCK, 0 < len(data) <= LARGEST) == (True, 0, True)
        rebuilt[offset : (end := offset + len(data))] = data
    assert rebuilt == content
    assert chunks_of(dense) == chunks_of(holey)


def test_blocks_that_are_inserted_or_removed_change_only_the_chunks_around_them(tmp_path):
    content = random.Random(0).randbytes(32 * MIB)
    (tmp_path / "old").write_bytes(content)
    (tmp_path / "new").write_bytes(
        content[:MIB] + b"x" * BLOCK + content[MIB : 20 * MIB] + content[21 * MIB :]
    )
    old, new = ({data for _, data in chunks_of(tmp_path / name)} for name in ("old", "new"))
    assert 48 < len(old) < 80
    assert len(new - old) <= 4
