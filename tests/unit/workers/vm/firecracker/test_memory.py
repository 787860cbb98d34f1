"""This process stands in for Firecracker, with the guest's memory mapped in two pieces."""

import mmap
import os

import pytest

from sandfleet_workers.vm.driver import Shape, VmSpec
from sandfleet_workers.vm.firecracker.api import ApiRefused
from sandfleet_workers.vm.firecracker.memory import MemoryCapture, mappings
from sandfleet_workers.vm.firecracker.requests import ApiRequest
from sandfleet_workers.vm.formats import pages
from sandfleet_workers.vm.formats.sparse import PAGE

SIZE, LOW = 2 << 20, 300 * PAGE
BASE = b"b" * SIZE
AS_IN_1_16 = "Cannot perform open on the memory backing file: No such file or directory (os error 2)"


@pytest.fixture
def pieces(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/memory").write_bytes(BASE)
    with (
        open(tmp_path / "base/memory", "rb") as file,
        mmap.mmap(file.fileno(), LOW, access=mmap.ACCESS_COPY) as low,
        mmap.mmap(file.fileno(), SIZE - LOW, access=mmap.ACCESS_COPY, offset=LOW) as high,
    ):
        yield low, high


@pytest.mark.parametrize(
    ("devices", "answer", "dumps"), [(b"saved", AS_IN_1_16, 0), (b"", AS_IN_1_16, 3), (b"half", "another", 3)]
)
async def test_layers_give_the_memory_whether_or_not_the_devices_can_be_saved_alone(
    tmp_path, pieces, devices, answer, dumps
):
    async def ask(request):
        if request is ApiRequest.SAVE_DEVICES:
            (tmp_path / "state").write_bytes(devices)
            raise ApiRefused(answer)
        (tmp_path / "state").write_bytes(b"saved")
        (tmp_path / "memory").write_bytes(b"".join(piece[:] for piece in pieces))

    memory, layers = (
        MemoryCapture(VmSpec(tmp_path, Shape(1, 2, 1)), os.getpid(), lambda path: path.touch(), ask),
        [],
    )
    memory.start_from_base()
    for step, (piece, byte) in enumerate([(0, b"x"), (1, b"\0"), (0, b"b")]):  # the last changes a page back
        pieces[piece][PAGE : PAGE + 1] = byte
        (target := tmp_path / str(step)).mkdir()
        memory.prepare(target)
        await memory.take()
        await memory.finish()
        layers.append(target / "memory")
        (target / "whole").write_bytes(BASE)
        pages.apply(layers, SIZE // PAGE, target / "whole")
        assert (target / "whole").read_bytes() == b"".join(piece[:] for piece in pieces)
        assert (target / "state").read_bytes() == b"saved"
    assert layers[-1].stat().st_size == SIZE // PAGE + 2 * PAGE
    assert (memory.dumped, (tmp_path / "memory").exists()) == (dumps * SIZE, False)


def test_mappings_that_do_not_cover_the_memory_are_not_used(tmp_path, pieces):
    file = tmp_path / "base/memory"
    assert sum(count for _, count in mappings(os.getpid(), file, SIZE)) == SIZE // PAGE
    pieces[0].close()
    assert mappings(os.getpid(), file, SIZE) == []
