import asyncio
import errno
import sys

import pytest

from sandfleet_workers.jail.jail import Jail
from sandfleet_workers.vm.driver import DiskFull, Shape, VmSpec
from sandfleet_workers.vm.firecracker import vm
from sandfleet_workers.vm.firecracker.driver import FirecrackerDriver
from sandfleet_workers.vm.firecracker.process import FirecrackerProcess
from sandfleet_workers.vm.firecracker.requests import ApiRequest
from sandfleet_workers.vm.process.child import JailedStart, kill_leftovers

NO_JAIL = Jail.absent("a test")
FILLS_THE_DISK_WHEN_ASKED = """
import signal, socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("api.sock")
listener.listen()
connection, _ = listener.accept()
connection.recv(4096)
print("Failed to execute Out virtio block request: Transfer(IOError(Os { code: 28,", flush=True)
signal.pause()
"""


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "firecracker"
    path.write_text(f"#!{sys.executable}{FILLS_THE_DISK_WHEN_ASKED}")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "vm").mkdir()
    return VmSpec(tmp_path / "vm", Shape(1, 128, 64))


async def test_a_request_that_is_under_way_ends_with_the_verdict(program, spec):
    process = await FirecrackerProcess.start(spec, program, JailedStart.of(spec))
    try:
        await process.connect()
        with pytest.raises(DiskFull):
            await asyncio.wait_for(process.call(ApiRequest.PAUSE), 30)
    finally:
        await process.kill()


async def test_a_start_that_runs_out_of_descriptors_leaves_no_process(program, spec, monkeypatch):
    def no_line():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(vm, "VsockRelay", no_line)
    with pytest.raises(OSError, match="Too many"):
        await FirecrackerDriver(
            "firecracker", program, "1.16.1", "kvm", "host", 1, "", "", "none", NO_JAIL
        ).boot(spec, savable=False)
    assert kill_leftovers([spec.folder], 10) == 0
