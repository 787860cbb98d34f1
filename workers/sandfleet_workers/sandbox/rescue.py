"""Stores the disk of each sandbox whose VM has ended unasked, and only then removes it from this host."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import structlog
from pydantic import TypeAdapter, ValidationError

from sandfleet.errors import NotFound, SandfleetError
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.runtime.aio import background, in_bulk_thread, in_thread, stop
from sandfleet_store.runtime.retries import RetryBackoff, repeat_forever

from ..parts.part import PartDamaged
from ..snapshots.kept_disk import KeptDisk
from ..snapshots.local import LocalSnapshot
from ..snapshots.salvage import snapshot_of
from ..snapshots.store import SnapshotStore
from ..vm.driver import VmFault, as_fault

log = structlog.get_logger()

_RUN, _HOST_STATE, _WAS_LIVE = "run.json", "host-state", "was-live"
_LEFT_ON_DISK = "a sandbox's disk waits for this worker's next start"
_RUNS = TypeAdapter(SandboxRun)
_AT_ONCE = 2
_ASK_AGAIN = 0.25
_REPORT_EVERY = 1.0
_FINISH_WITHIN = 10.0  # when the worker must stop at once. What is left waits for its next start


class Rescuer:
    def __init__(self, backends: Backends, snapshots: SnapshotStore, folder: Path) -> None:
        self._ledger, self._records, self._settings = backends.ledger, backends.records, backends.settings
        self._snapshots, self._folder = snapshots, folder
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._leaving = False

    def __len__(self) -> int:
        return len(self._tasks)

    def disk_of(self, token: str) -> KeptDisk:
        """The place for the disk of a run. `hand_over` it once the VM has ended, in every case."""
        return KeptDisk(self._folder / token)

    async def prepare(self, kept: KeptDisk, run: SandboxRun, host_state: bytes) -> None:
        with as_fault("the VM's disk could not be kept", self._folder):
            await in_thread(kept.create, {_RUN: _RUNS.dump_json(run), _HOST_STATE: host_state})

    async def update(self, kept: KeptDisk, run: SandboxRun) -> None:
        with as_fault("the VM's disk could not be kept", self._folder):
            await in_thread(kept.add, _RUN, _RUNS.dump_json(run))

    async def mark_live(self, kept: KeptDisk) -> None:
        """Tells a run that the ledger has forgotten from one that never took a call."""
        with as_fault("the VM's disk could not be kept", self._folder):
            await in_thread(kept.add, _WAS_LIVE, b"")

    def hand_over(self, kept: KeptDisk) -> None:
        """The ledger says whether it is still needed."""
        task = asyncio.create_task(self._store_and_remove(kept))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Also rescues what an earlier worker left, whose VMs must have been ended."""
        for folder in await in_thread(lambda: list(self._folder.iterdir())):
            self.hand_over(KeptDisk(folder))
        try:
            yield
        finally:
            self._leaving = True
            try:
                if self._tasks:
                    await asyncio.wait(self._tasks, timeout=_FINISH_WITHIN * self._settings.deadline_scale)
            finally:
                await asyncio.gather(*map(stop, self._tasks))

    async def _store_and_remove(self, kept: KeptDisk) -> None:
        try:
            if await in_thread(lambda: kept.is_whole):
                await self._rescue(kept)
            await in_bulk_thread(kept.remove)
        except asyncio.CancelledError:
            log.warning(_LEFT_ON_DISK, folder=str(kept.folder))
            raise
        except (SandfleetError, VmFault, OSError, ValidationError) as error:
            log.error(_LEFT_ON_DISK, folder=str(kept.folder), cause=str(error))

    async def _rescue(self, kept: KeptDisk) -> None:
        run = _RUNS.validate_json(await in_thread((kept.folder / _RUN).read_bytes))
        was_live = await in_thread((kept.folder / _WAS_LIVE).exists)
        report = partial(self._ledger.rescues.report, run, was_live=was_live)
        backoff, snapshot = RetryBackoff(f"rescuing the disk of {run.sandbox}"), None

        async def keep_resume_waiting() -> None:
            await asyncio.sleep(_REPORT_EVERY)
            await report()

        async with AsyncExitStack() as stack:
            while True:
                try:
                    reply = await report()
                    if reply == "done" or (reply == "unknown" and not await self._is_orphan(run, kept)):
                        return
                    if reply == "wait":
                        await asyncio.sleep(_ASK_AGAIN)
                        continue
                    reporting = repeat_forever(
                        "reporting a rescue", keep_resume_waiting, longest_pause=_REPORT_EVERY
                    )
                    async with background(reporting), self._slots:
                        if not snapshot:
                            state = kept.folder / _HOST_STATE
                            snapshot = await snapshot_of(kept, state, self._snapshots.parts, run.tenant)
                            stack.callback(snapshot.release)
                        await self._publish(run, snapshot)
                    if await report(stored=True) == "done":
                        memory = snapshot.manifest.has_memory
                        log.info("disk rescued", job=run.sandbox, snapshot=run.snapshot, with_memory=memory)
                        return
                except (SandfleetError, VmFault, OSError) as error:
                    if self._leaving or not _is_transient(error):
                        raise
                    await backoff.wait(error)

    async def _is_orphan(self, run: SandboxRun, kept: KeptDisk) -> bool:
        """Whether the ledger lacks the sandbox because Redis lost it, and not because it was destroyed."""
        try:
            await self._records.get(run.tenant, run.sandbox, "sandbox")
        except NotFound:
            # The record of a destroyed sandbox is archived, and stays for `keep_jobs`.
            age = time.time() - (await in_thread(kept.folder.stat)).st_mtime
            return age < self._settings.keep_jobs and bool(await self._ledger.tenants.get(run.tenant))
        return False

    async def _publish(self, run: SandboxRun, snapshot: LocalSnapshot) -> None:
        stored, manifest = await self._snapshots.upload(snapshot), snapshot.manifest
        needs = (manifest.host.compat, str(manifest.host)) if manifest.has_memory else ("", "any")
        await self._ledger.rescues.publish(run, stored.manifest, stored.parts, *needs)


def _is_transient(error: Exception) -> bool:
    """An outage or a full disk is, and damage to the files is not."""
    if isinstance(error, OSError):
        return error.errno not in (errno.ENOENT, errno.EINVAL, errno.EIO)
    return not isinstance(error, PartDamaged)
