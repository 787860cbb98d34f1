import ctypes
import mmap
import os
import random

import pytest

from sandfleet_workers.snapshots.merging import first_to_merge
from sandfleet_workers.vm.formats import pages
from sandfleet_workers.vm.formats.sparse import PAGE
from sandfleet_workers.vm.process import page_copier

COUNT = 1500


def page_of(memory, page):
    return memory[page * PAGE : (page + 1) * PAGE]


@pytest.mark.parametrize("seed", range(3))
def test_layers_of_a_private_mapping_rebuild_it_whether_subtracted_or_merged(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(page_copier, "_HELD", 512 << seed)  # less and more than what changes
    chance = random.Random(seed)
    base, layers, written = chance.randbytes(COUNT * PAGE), [], set()
    (tmp_path / "base").write_bytes(base)

    def rebuilt(layers):
        (tmp_path / "memory").write_bytes(base)
        pages.apply(layers, COUNT, tmp_path / "memory")
        return (tmp_path / "memory").read_bytes()

    with (
        open(tmp_path / "base", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as memory,
    ):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for step in range(4):
            before, start = memory[:], chance.randrange(COUNT - 600)
            touched = {*chance.sample(range(COUNT), 300), *range(start, start + 600), 0, COUNT - 1}
            for page in touched:
                memory[page * PAGE : (page + 1) * PAGE] = chance.choice([bytes, chance.randbytes])(PAGE)
            changed = [p for p in touched if page_of(before, p) != page_of(memory, p)]
            written |= touched
            whole, news = tmp_path / f"whole{step}", tmp_path / f"news{step}"
            mappings = [(address, 700), (address + 700 * PAGE, COUNT - 700)]
            copy = page_copier.PageCopier(os.getpid(), mappings)
            for _ in range(2):  # as when the devices had not come to rest
                copy.take(page_copier.private_pages(os.getpid(), mappings), whole)
            copy.finish()
            pages.subtract(whole, tmp_path / "base", layers, COUNT, news)
            layers.append(news)
            assert whole.stat().st_size == COUNT + len(written) * PAGE
            assert news.stat().st_size == COUNT + len(changed) * PAGE
            assert rebuilt(layers) == memory[:]
        pages.merge(layers[1:], COUNT, tmp_path / "merged")
        assert rebuilt([layers[0], tmp_path / "merged"]) == memory[:]


@pytest.mark.parametrize(
    ("sizes", "first"), [([1, 1, 1, 1], 0), ([100, 1, 1, 1], 1), ([1000, 100, 10, 1], 2), ([9, 1, 1, 50], 0)]
)
def test_a_large_old_layer_is_not_merged_for_the_sake_of_small_ones(sizes, first):
    assert first_to_merge(sizes) == first
