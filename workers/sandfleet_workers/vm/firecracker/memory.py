"""Takes a paused Firecracker's devices and its changed pages."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_workers.vm.driver import VmSpec
from sandfleet_workers.vm.firecracker.api import ApiRefused
from sandfleet_workers.vm.firecracker.requests import ApiRequest
from sandfleet_workers.vm.formats import pages, sparse
from sandfleet_workers.vm.layout import BASE, MEMORY, STATE
from sandfleet_workers.vm.process.page_copier import MemoryRange, PageCopier, private_pages
from sandfleet_workers.vm.process.usage import need_room

_NO_MEMORY_FILE = "open on the memory backing file"


class MemoryCapture:
    """Firecracker saves either all of a guest's memory, or a difference, which is a developer preview.

    But it saves the devices first. So a clone is told to put its memory where no file can be made, and its
    private pages are read from outside, as QEMU's are. Only a VM that was booted has to write everything, as
    would a clone under a later Firecracker that gives another answer.
    """

    def __init__(
        self,
        spec: VmSpec,
        pid: int,
        allow_write: Callable[[Path], None],
        ask: Callable[[ApiRequest], Awaitable[None]],
    ) -> None:
        self.dumped = 0  # bytes that Firecracker has written for this
        self._folder, self._pid, self._allow_write, self._ask = spec.folder, pid, allow_write, ask
        self._size = spec.shape.memory << 20
        self._start: Path | None = None
        self._changed = bytearray(pages.count(spec.shape.memory))
        self._target = spec.folder
        self._copy: PageCopier | None = None
        self._mappings: list[MemoryRange] = []
        self._maps_start = False

    def start_from_base(self) -> None:
        self._start, self._maps_start = self._folder / BASE / MEMORY, True

    def prepare(self, target: Path) -> None:
        """Blocks."""
        self._target, self._copy = target, None
        self.discard()
        self._allow_write(self._folder / STATE)
        if self._start and self._maps_start and (found := mappings(self._pid, self._start, self._size)):
            self._copy, self._mappings = PageCopier(self._pid, found), found
        else:
            self._allow_dump()

    async def take(self) -> None:
        if self._copy and await self._save_devices():
            self._changed = await in_thread(private_pages, self._pid, self._mappings)
            await in_thread(self._copy.take, self._changed, self._target / MEMORY)
            return
        if self._copy:
            self._copy, self._maps_start = None, False
            await in_thread(self._allow_dump)
        await self._ask(ApiRequest.SAVE_ALL)
        self.dumped += self._size

    async def finish(self) -> Path:
        """Leave the devices and a layer in the target, and return that."""
        copy, self._copy, layer = self._copy, None, self._target / MEMORY
        try:
            await in_thread(self._keep_state)
            if copy:
                await in_thread(copy.finish)
            else:
                await in_bulk_thread(pages.extract, self._folder / MEMORY, self._start, self._changed, layer)
        finally:
            await in_thread(self.discard)
        return layer

    def keep_whole(self) -> None:
        """Leave the devices and a plain file of the memory in the target. Blocks."""
        self._keep_state()
        sparse.copy_without_zeros(self._folder / MEMORY, self._target / MEMORY)

    def discard(self) -> None:
        """Blocks."""
        for name in (STATE, MEMORY):
            (self._folder / name).unlink(missing_ok=True)

    def _keep_state(self) -> None:
        sparse.copy(self._folder / STATE, self._target / STATE)  # the VMM could still write to its own

    def _allow_dump(self) -> None:
        need_room(self._folder, self._size)
        self._allow_write(self._folder / MEMORY)

    async def _save_devices(self) -> bool:
        try:
            await self._ask(ApiRequest.SAVE_DEVICES)
        except ApiRefused as refusal:
            if _NO_MEMORY_FILE in str(refusal):
                return bool((await in_thread((self._folder / STATE).stat)).st_size)
        return False


def mappings(pid: int, file: Path, size: int) -> list[MemoryRange]:
    """The addresses and pages of a process's private mappings of a file, if they cover it exactly. Blocks.

    A guest of over 3 GiB has more than one.
    """
    inode, found = file.stat().st_ino, []
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n")[:-1]:
        span, access, offset, _, number = line.split()[:5]
        if access == "rw-p" and int(number) == inode:
            start, end = (int(address, 16) for address in span.split("-"))
            found.append((int(offset, 16), start, end - start))
    found.sort()
    covered = 0
    for place, _, length in found:
        if place != covered:
            return []
        covered += length
    return [(start, length // sparse.PAGE) for _, start, length in found] if covered == size else []
