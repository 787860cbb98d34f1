"""Captures one machine, and keeps its disk."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from sandfleet_store.runtime.aio import in_thread, racing, stop, uncancellable
from sandfleet_workers.guest import GuestError
from sandfleet_workers.snapshots.builder import SnapshotBuilder
from sandfleet_workers.snapshots.kept_disk import KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.vm.driver import as_fault, finish_step
from sandfleet_workers.vm.machine import Machine

_SYNCING = 10.0  # with no write to the disk
_SYNC_STEPS = 12


class Recorder:
    def __init__(self, machine: Machine, builder: SnapshotBuilder) -> None:
        self.skip_slow_sync = False  # a capture does not wait long for the guest to write out its page cache
        self._machine, self._builder = machine, builder
        self._capturing = asyncio.Lock()
        self._kept: KeptDisk | None = None

    async def keep_disk(self, kept: KeptDisk) -> None:
        """From now on, `kept` has all that the guest flushes, whatever becomes of the VM or the host."""
        self._machine.check()
        await self._machine.vm.honour_flushes()
        with as_fault("the VM's disk could not be kept", kept.folder):
            await self._builder.keep(kept)
        self._kept = kept

    async def capture(self, host_state: Callable[[], bytes], *, keep_running: bool) -> LocalSnapshot:
        """Take a snapshot, calling `host_state` at the instant at which the channel's state is taken.

        Without `keep_running` the guest is frozen until `thaw`, unless this fails or is cancelled.
        """
        machine, snapshot = self._machine, None
        async with self._capturing:
            machine.check()
            was_frozen = machine.frozen
            try:
                with as_fault("the VM could not be captured", machine.spec.folder.parent):
                    async with self._builder.workspace() as folder:
                        await finish_step(machine.vm, self._builder.prepare(folder))
                        if self._kept:  # the file that takes the guest's next writes is there now
                            await self._builder.keep(self._kept)
                        snapshot = await self._capture(folder, host_state, keep_running)
                    if self._kept:  # the layers that it has merged are no longer the ledger's to keep
                        await self._builder.keep(self._kept)
                    if self._kept and not keep_running:
                        await in_thread(self._kept.keep_capture, snapshot.sha256, snapshot.files())
            except BaseException:
                if snapshot:  # cancelled while tidying up
                    snapshot.release()
                    if not was_frozen:
                        await self.thaw()
                raise
        return snapshot

    async def thaw(self) -> None:
        """Let the guest run on after a capture that froze it."""
        await uncancellable(self._thaw())

    async def close(self) -> None:
        async with self._capturing:  # a capture that is under way still reads the machine's files
            self._builder.close()

    async def _thaw(self) -> None:
        if self._kept:
            await in_thread(self._kept.drop_capture)
        await self._machine.unfreeze()

    async def _capture(
        self, folder: Path, host_state: Callable[[], bytes], keep_running: bool
    ) -> LocalSnapshot:
        synced = await self.sync()
        if keep_running and not (self._machine.paused or self._machine.frozen):
            await finish_step(self._machine.vm, self._machine.vm.copy_ahead())
        async with self._machine.held() as channel:
            started, state = time.monotonic(), host_state()
            await finish_step(self._machine.vm, self._machine.vm.capture(folder))
            if not keep_running:
                snapshot = await self._builder.build(folder, channel, state, started, synced=synced)
                self._machine.freeze()
                return snapshot
        return await self._builder.build(folder, channel, state, started, synced=synced)

    async def sync(self) -> bool:
        """Have the guest write out its page cache, so that the disk is whole without the memory."""
        machine = self._machine
        if machine.paused or machine.frozen:
            return False
        syncing = asyncio.create_task(machine.guest.sync())
        try:
            for _ in range(_SYNC_STEPS):
                written = machine.usage().disk_written_bytes
                waiting = asyncio.wait([syncing], timeout=_SYNCING * machine.spec.deadline_scale)
                async with racing(waiting, machine.is_withheld.wait()) as (_, withheld):
                    if withheld.done():  # others may be waiting for its memory
                        break
                if syncing.done():
                    with contextlib.suppress(GuestError):
                        syncing.result()
                        return True
                if syncing.done() or self.skip_slow_sync or machine.usage().disk_written_bytes == written:
                    break
            return False
        finally:
            await stop(syncing)
