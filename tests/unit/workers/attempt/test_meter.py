"""An attempt pays for its VMs only while they are its own."""

import asyncio
from types import SimpleNamespace

from sandfleet.errors import Unavailable
from sandfleet_store.ledger.accounts.amounts import Amounts, JobUsage
from sandfleet_workers.attempt.meter import AttemptMeter
from sandfleet_workers.host import lease_gate
from sandfleet_workers.vm.process.usage import VmUsage


class FakeVm:
    """A machine of 128 MiB, and its egress."""

    spec, sent_and_received = SimpleNamespace(shape=SimpleNamespace(memory=128)), (0, 0)

    def __init__(self, **used):
        self.used = VmUsage(**used)

    def usage(self):
        return self.used


class Reports:
    def __init__(self, failures=0):
        self.now, self.failures, self.made = 100.0, failures, asyncio.Queue()
        self.meter = AttemptMeter(self.report, lambda: self.now, 0)

    async def report(self, so_far, *, last):
        if (failures := self.failures) > 0:
            self.failures = failures - 1
            raise Unavailable("Redis is away")
        self.made.put_nowait((so_far, last))


def test_neither_priming_nor_the_time_after_its_end_counts():
    reports, vm = Reports(), FakeVm(cpu_seconds=30, disk_read_bytes=900)
    reports.meter.start(vm, vm)
    reports.now, vm.sent_and_received = 102, (5, 7)
    vm.used = VmUsage(cpu_seconds=31.5, disk_read_bytes=1000, peak_memory_bytes=64)
    reports.meter.stop(vm)
    reports.now = 500
    assert reports.meter.read() == JobUsage(
        Amounts(1500, 256_000, sent_bytes=5, received_bytes=7), 100, 0, 64
    )


def test_the_vms_of_a_build_add_up_with_their_boots():
    reports, first, second = Reports(), FakeVm(cpu_seconds=1), FakeVm(cpu_seconds=2)
    reports.meter.start(first, first, booted_at=99)
    reports.meter.stop(first)
    reports.meter.start(second, second, booted_at=98)
    assert reports.meter.read().amounts == Amounts(3000, 3 * 128_000)


async def test_reports_go_on_after_an_outage_and_the_last_is_made_once():
    reports = Reports(failures=2)
    running = asyncio.create_task(reports.meter.run())
    assert await reports.made.get() == (JobUsage(), False)
    running.cancel()
    reports = Reports(failures=1)
    await reports.meter.close()
    await reports.meter.close()
    assert (reports.made.get_nowait(), reports.made.empty()) == ((JobUsage(), True), True)


def test_the_clock_stands_still_while_the_worker_is_cut_off(monkeypatch):
    now = [10]
    monkeypatch.setattr(lease_gate, "time", SimpleNamespace(monotonic=lambda: now[0]))
    gate, seen = lease_gate.LeaseGate(), []
    for now[0], step in [(12, gate.close), (20, gate.close), (30, gate.open), (33, gate.open)]:
        step()
        seen.append(gate.clock())
    assert seen == [12, 12, 12, 15]
