"""The cases in which sandboxes on `code` are frozen and resumed."""

import operator
import statistics
from functools import cache

from .figures import Figure
from .fleet import succeeded, timed
from .meters import PAGE, allocated, grown, guest_page_sums, identity, page_sums
from .plan import MB, MIB

_DEFAULT_POOL = {"prewarm": "code", "pool_size": 8, "priming": True}
_MAPPED = "memory-*"
_SECTORS_WRITTEN = 6  # the column of a block device's `stat`
_SMALL_CHANGE = "cat /sys/block/vdc/stat && echo {} > note && sync && cat /sys/block/vdc/stat"
# Substituting bytes is many times quicker under emulation than drawing them, and as hard to compress.
_FILL = """
import ctypes, os, random, sys, zlib
assert ctypes.CDLL(None).mount(None, b"/dev/shm", None, 32, b"size=90%") == 0  # MS_REMOUNT
block, table, total = os.urandom(4 << 20), bytes(random.sample(range(256), 256)), 0
with open("/dev/shm/filled", "wb", buffering=0) as file:
    for turn in range(int(sys.argv[1]) // 4):
        assert file.write(data := block.translate(table[turn:] + table[:turn])) == len(block)
        total = zlib.crc32(data, total)
print(total)
"""
_CHECK = """
import zlib
total = 0
with open("/dev/shm/filled", "rb", buffering=0) as file:
    while data := file.read(1 << 20):
        total = zlib.crc32(data, total)
print(total)
"""


def _freeze(sandbox):
    seconds, status = timed(sandbox.freeze)
    if status.state != "frozen":
        raise RuntimeError(f"the sandbox is {status.state} after a freeze: {status.reason}")
    return seconds


@cache
def _settled_fleet(fleets):
    fleet = fleets("settled")
    fleet.only_worker(stock=True)
    fleet.settle()
    return fleet


def first_freeze(plan, fleets):
    def one(fleet):
        with fleet.client.sandbox(template="code") as sandbox:
            succeeded(sandbox.exec("echo hello > note"))
            return _freeze(sandbox)

    def figure(when, fleet):
        first = one(fleet)
        fleet.settle()  # or what the first has left to do would slow the later ones, and flatter it
        later = statistics.median(one(fleet) for _ in range(plan.scaled(5)))
        note = f"{first:.2f} s against {later:.2f}"
        return Figure(f"first freeze to later ones, {when}", first / later, "times", note, at_most=2)

    for when in ("as soon as the worker is up", "once the worker is idle"):
        fleet = fleets("new")
        fleet.only_worker(stock=True, **_DEFAULT_POOL)
        if "idle" in when:
            fleet.settle()
        yield figure(when, fleet)
        fleet.worker.stop()


def small_freeze(plan, fleets):
    fleet = _settled_fleet(fleets)
    with fleet.client.sandbox(template="code") as sandbox:  # pays for what a worker needs only once
        size = sandbox.status().memory * MIB
        _freeze(sandbox)
    fleet.settle()
    [base] = [path for path in fleet.bases.glob("*/memory") if path.stat().st_size == size]
    pages, local, samples = page_sums(base, 0, size), _local_files(fleet), []
    with fleet.client.sandbox(template="code") as sandbox:
        for turn in range(1 + plan.scaled(3)):
            stats = succeeded(sandbox.exec(_SMALL_CHANGE.format(turn))).stdout.splitlines()
            sectors = [int(text.split()[_SECTORS_WRITTEN]) for text in stats]
            [vmm] = fleet.worker.vms()
            old_pages, pages = pages, guest_page_sums(vmm, size)
            changed = PAGE * sum(map(operator.ne, old_pages, pages)) + 512 * (sectors[1] - sectors[0])
            _freeze(sandbox)
            fleet.settle()
            old_local, local = local, _local_files(fleet)
            samples.append((grown(old_local, local), changed))
    for which, taken in (("a new sandbox", samples[:1]), ("a resumed sandbox", samples[1:])):
        ratio = statistics.median(growth / changed for growth, changed in taken)
        note = "; ".join(f"{growth / MB:.2f} MB for {changed / MB:.2f}" for growth, changed in taken)
        yield Figure(f"small freeze of {which}: local bytes to changed", ratio, "times", note, at_most=2)
    mapped = sum(path.stat().st_blocks * 512 for path in fleet.worker.home.rglob(_MAPPED))
    yield Figure("a resumed sandbox: its memory file in the cache", mapped / MB, "MB")


def _local_files(fleet):
    """The bytes of each, without the one file of memory that a resume makes and later resumes update."""
    mapped = {identity(path.stat()) for path in fleet.worker.home.rglob(_MAPPED)}
    return {inode: size for inode, size in allocated(fleet.worker.home).items() if inode not in mapped}


def resume(plan, fleets):
    fleet, filled = _settled_fleet(fleets), plan.scaled(1024, 4)
    with fleet.client.sandbox(template="code", memory=plan.scaled(2048, 512), idle_timeout=0) as sandbox:
        total = succeeded(sandbox.exec(["python3", "-c", _FILL, str(filled)], timeout="1h")).stdout
        at_start = fleet.stored()
        frozen_in = _freeze(sandbox)
        fleet.settle()
        if (stored := fleet.stored() - at_start) < 0.9 * filled * MIB:
            raise RuntimeError(f"{filled} MiB of memory took only {stored / MIB:.0f} MiB in the store")
        fleet.only_worker()
        fleet.settle()
        seconds, result = timed(sandbox.exec, "true")
        succeeded(result)
        note = f"{filled} MiB in use; the freeze took {frozen_in:.1f} s"
        yield Figure("resume elsewhere: first command", seconds, "s", note, at_most=0.5, of_before=True)
        seconds, result = timed(sandbox.exec, ["python3", "-c", _CHECK], timeout="1h")
        if succeeded(result).stdout != total:
            raise RuntimeError("the sandbox's memory changed on the way")
        yield Figure("resume elsewhere: then reading all that memory", seconds, "s")
