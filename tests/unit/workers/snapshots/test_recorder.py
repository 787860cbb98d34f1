"""A capture that is cancelled while its VMM is busy."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import pytest

from sandfleet_workers.snapshots.recorder import Recorder
from sandfleet_workers.vm import driver


class BusyVm:
    def __init__(self, busy_in, seconds_stalled):
        self.seconds_stalled, self.killed = seconds_stalled, False
        self.busy, self.done = asyncio.Event(), asyncio.Event()
        self.prepare_capture = self.capture = lambda _: asyncio.sleep(0)
        setattr(self, busy_in, self._work)

    async def _work(self, _):
        self.busy.set()
        await self.done.wait()
        if self.killed:
            raise driver.VmFault("it has ended")

    async def kill(self):
        self.killed = True
        self.done.set()


async def cancelled_capture(vm, folder):
    def block():
        return contextlib.nullcontext(folder)

    spec = SimpleNamespace(folder=folder, deadline_scale=1)
    machine = SimpleNamespace(vm=vm, spec=spec, check=bool, frozen=False, paused=True, held=block)
    recorder = Recorder(machine, SimpleNamespace(workspace=block, prepare=vm.prepare_capture))
    capturing = asyncio.create_task(recorder.capture(bytes, keep_running=False))
    await vm.busy.wait()
    capturing.cancel()
    return capturing


@pytest.mark.parametrize("step", ["prepare_capture", "capture"])
async def test_a_cancelled_capture_does_not_wait_for_a_store_that_is_away(tmp_path, step):
    vm = BusyVm(step, itertools.count(step=3600).__next__)
    capturing = await cancelled_capture(vm, tmp_path)
    await asyncio.wait([capturing], timeout=15)
    vm.done.set()
    assert (capturing.cancelled(), vm.killed) == (True, True)


async def test_a_cancelled_capture_lets_a_vmm_that_works_finish_its_step(tmp_path):
    asked = asyncio.Event()
    vm = BusyVm("capture", lambda: asked.set() or 0.0)
    capturing = await cancelled_capture(vm, tmp_path)
    await asyncio.wait_for(asked.wait(), 15)
    assert not capturing.done()
    vm.done.set()
    await asyncio.wait([capturing])
    assert (capturing.cancelled(), vm.killed) == (True, False)
