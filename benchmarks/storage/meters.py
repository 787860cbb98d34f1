"""What a worker costs its host, as the kernel sees it."""

import os
import stat
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import zstandard

from benchmarks.suite.meters import mib

from .plan import MIB

PAGE = 4096


def identity(status):
    """With the time, as a new file may get a deleted one's inode."""
    return status.st_dev, status.st_ino, status.st_mtime_ns if stat.S_ISREG(status.st_mode) else 0


def allocated(*folders):
    """The bytes of disk under these folders, by inode, so that hard links count once."""
    found = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(FileNotFoundError):
            status = path.lstat()
            found[identity(status)] = status.st_blocks * 512
    return found


def grown(before, after):
    """Between two results of `allocated`. What was deleted meanwhile hides nothing."""
    return sum(max(size - before.get(file, 0), 0) for file, size in after.items())


def compressed_size(path):
    """As one zstd frame at level 1, which is how release 0.1.0 stores a part."""
    with open(path, "rb") as file, open(os.devnull, "wb") as nowhere:
        return zstandard.ZstdCompressor(level=1).copy_stream(file, nowhere)[1]


def page_sums(path, start, size):
    sums = []
    with open(path, "rb", buffering=0) as file:
        for offset in range(start, start + size, MIB):
            if len(data := memoryview(os.pread(file.fileno(), MIB, offset))) != MIB:
                raise EOFError(f"{path} ends before the guest's memory does")
            sums += (zlib.crc32(data[at : at + PAGE]) for at in range(0, MIB, PAGE))
    return sums


def guest_page_sums(pid, size):
    """A checksum of each page of a running guest, from its VMM's one mapping of that size."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    ranges = [[int(edge, 16) for edge in text.split()[0].split("-")] for text in lines if " rw" in text]
    if len(starts := [start for start, end in ranges if end - start == size]) != 1:
        raise LookupError(f"the VMM has {len(starts)} mappings of the size of its guest's memory")
    return page_sums(f"/proc/{pid}/mem", starts[0], size)


class PeakMemory:
    """Samples a process's anonymous resident memory within a block. The kernel keeps no peak of that."""

    def __init__(self, pid):
        self._pid, self._done, self._thread = pid, threading.Event(), threading.Thread(target=self._watch)
        self.idle = self.peak = mib(pid, "status", "RssAnon")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.02):
            self.peak = max(self.peak, mib(self._pid, "status", "RssAnon"))
