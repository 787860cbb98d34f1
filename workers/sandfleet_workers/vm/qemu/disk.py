"""A VM's writable disk in QEMU: a raw file, sealed qcow2 layers over it, and an overlay that takes writes.

No layer names another. Each node is told its backing, so QEMU never opens a file that a header names.
"""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandfleet_store.runtime.aio import in_thread
from sandfleet_templates import system
from sandfleet_workers.vm.driver import VmFault, VmSpec
from sandfleet_workers.vm.layout import DISK
from sandfleet_workers.vm.process.child import JailedStart, run_tool
from sandfleet_workers.vm.qemu import args
from sandfleet_workers.vm.qemu.args import OVERLAY

_KEPT_BLANKS = 16

_blanks: dict[int, bytes] = {}  # an empty layer for each size of disk, which spares a resume a process


@dataclass(frozen=True)
class _Node:
    name: str
    file: str


class DiskChain:
    def __init__(
        self, spec: VmSpec, call: Callable[[str, object], Awaitable[Any]], allow_write: Callable[[Path], None]
    ) -> None:
        self._spec = spec
        self._call = call
        self._allow_write = allow_write
        self._sealed = [_Node(args.sealed_node(index), file) for index, file in enumerate(spec.disk)]
        self._top = _Node(DISK, OVERLAY if spec.disk else DISK)
        self._next: _Node | None = None
        self._blank_size = 0
        self._made = 0
        self._flushes = False

    @property
    def sealed(self) -> list[str]:
        return [node.file for node in self._sealed]

    @property
    def files(self) -> list[str]:
        return [node.file for node in (*self._sealed, self._top, self._next) if node]

    async def honour_flushes(self) -> None:
        """Call before the first capture."""
        self._flushes = True
        top = self._overlay(self._top, self._sealed[-1].name) if self._sealed else args.raw_disk()
        await self._call("blockdev-reopen", {"options": [top]})

    def _overlay(self, node: _Node, backing: str | None) -> dict[str, object]:
        options = args.overlay(node.name, node.file, backing)
        return options | {"cache": {"no-flush": False}} if self._flushes else options

    async def prepare(self) -> None:
        """Have the next overlay ready, so that a switch is one command."""
        if self._next is None:
            node = self._new_node()
            async with self._removed_on_failure(node):
                self._blank_size = await make_blank(self._spec, node.file)
                await in_thread(self._allow_write, self._spec.folder / node.file)
                await self._call("blockdev-add", self._overlay(node, None))
            self._next = node

    async def switch(self) -> None:
        """Seal the overlay of a stopped VM, unless nothing was written to it."""
        assert self._next
        size = (await in_thread((self._spec.folder / self._top.file).stat)).st_size
        if not self._sealed or size != self._blank_size:
            await self._call("blockdev-snapshot", {"node": self._top.name, "overlay": self._next.name})
            self._sealed.append(self._top)
            self._top, self._next = self._next, None

    async def merge_newest(self, count: int) -> None:
        kept, old, new = self._sealed[:-count], self._sealed[-count:], self._new_node()
        async with self._removed_on_failure(new):
            await merge(self._spec, [node.file for node in old], new.file)
            await self._call("blockdev-add", args.layer(new.name, new.file, kept[-1].name))
            top = self._overlay(self._top, new.name)
            await self._call("blockdev-reopen", {"options": [top | {"file": f"{self._top.name}-file"}]})
        self._sealed = [*kept, new]
        for node in reversed(old):
            await self._call("blockdev-del", {"node-name": node.name})
            await in_thread((self._spec.folder / node.file).unlink)

    def _new_node(self) -> _Node:
        self._made += 1
        return _Node(f"{OVERLAY}-{self._made}", f"{OVERLAY}-{self._made}")

    @contextlib.asynccontextmanager
    async def _removed_on_failure(self, node: _Node) -> AsyncIterator[None]:
        try:
            yield
        except (OSError, VmFault):
            await in_thread((self._spec.folder / node.file).unlink, True)
            raise


async def make_blank(spec: VmSpec, name: str) -> int:
    """Make an empty layer in the VM's folder, and return the file's size."""
    path, size = spec.folder / name, spec.shape.disk
    if blank := _blanks.get(size):
        return await in_thread(path.write_bytes, blank)
    await run_tool([system.program("qemu-img"), "create", "-f", "qcow2", name, f"{size}M"], spec.folder)
    blank = await in_thread(path.read_bytes)
    if len(_blanks) >= _KEPT_BLANKS:
        _blanks.clear()
    _blanks[size] = blank
    return len(blank)


async def merge(spec: VmSpec, layers: Sequence[str], target: str) -> None:
    """Make one layer that shows what these do, oldest first, and lets the same ranges show through."""
    await make_blank(spec, target)
    jailed = JailedStart.of(replace(spec, network=None), target)
    for name in layers:
        # With -B, what a layer leaves to its backing is skipped. Without any backing, that would pass
        # for zeros and be written. With -n, the name after -B is neither opened nor recorded.
        source = args.layer("source", name, {"driver": "null-co", "size": spec.shape.disk << 20})
        options = ("-n", "-B", "unused", "-O", "qcow2", f"json:{json.dumps(source)}", target)
        await run_tool([system.program("qemu-img"), "convert", *options], spec.folder, jailed)
