"""A VM together with the channel to its agent."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, stop, uncancellable
from sandfleet_templates.models import Image
from sandfleet_workers.guest import ChannelState, Guest, GuestContext, GuestError, GuestLost
from sandfleet_workers.guest.heartbeat import HeartbeatPolicy
from sandfleet_workers.snapshots.kept_disk import KeptDisk
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.recorder import Moment, Recorder
from sandfleet_workers.vm.driver import INSERTED, Vm, VmFault, VmSpec, as_fault
from sandfleet_workers.vm.formats import sparse
from sandfleet_workers.vm.process.starvation import StarvationMeter
from sandfleet_workers.vm.process.usage import UsageMeter, VmUsage

_SILENCE = 30.0
_PRIMING = 10.0
_SYNCING = 10.0  # with no write to the disk
_SYNC_STEPS = 12
_NOBODY = GuestContext("/", "65534:65534")


class Machine:
    """Once it has failed, every call but `usage` and `destroy` raises that GuestLost or VmFault."""

    def __init__(
        self,
        vm: Vm,
        spec: VmSpec,
        image: Image,
        state: ChannelState | None,
        release: Callable[[], Awaitable[None]],
        recorder: Recorder,
    ) -> None:
        self.pid = vm.pid
        self.name = f"sandfleet-{spec.folder.name[:8]}"
        self.network = spec.network
        self.spare_path: str | None = None
        self.skip_slow_sync = False  # a capture does not wait long for the guest to write out its page cache
        self._vm = vm
        self._spec = spec
        self._image = image
        self._release = release
        self._recorder = recorder
        self._meter = UsageMeter(
            vm.pid, lambda: [spec.folder / name for name in vm.disk_files], vm.disk_traffic
        )
        self._starvation = StarvationMeter(vm.pid, spec.shape.cpus)
        self._frozen_at: float | None = None  # while it lives on in a snapshot
        self._frozen_for = 0.0  # before that
        patience = HeartbeatPolicy(
            _SILENCE * spec.deadline_scale, chance=self._meter.chance, starved=self._held_up
        )
        self.guest = Guest(vm.channel, state, patience)
        self._switch = asyncio.Lock()
        self._capturing = asyncio.Lock()
        self._paused = False  # by its owner
        self._kept: KeptDisk | None = None
        self._watcher = asyncio.create_task(self._watch())
        self._destruction: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self.guest.channel.failure is None

    @property
    def frozen(self) -> bool:
        return self._frozen_at is not None

    def _held_up(self) -> float:
        """The seconds in all that count against no command's timeout."""
        frozen_now = 0.0 if self._frozen_at is None else time.monotonic() - self._frozen_at
        return self._starvation.seconds() + self._frozen_for + frozen_now

    def usage(self) -> VmUsage:
        """Once the VMM has ended, the last reading."""
        return self._meter.usage()

    async def prime(self) -> None:
        """Have the image's shell do nothing, as nobody, so that the first command finds its code warm."""
        argv = ["sh", "-c", 'test -d "$0"', self._image.cwd]  # looks the folder up without making it
        process = await self.guest.spawn(_NOBODY, argv, env=self._image.env, pids=1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PRIMING * self._spec.deadline_scale):
                await process.wait()
        await process.kill()
        async for _ in process.output():
            pass
        self.guest.settle()
        await self.guest.ping()

    async def pause(self) -> None:
        async with self._switch:
            self._check()
            self._paused = True
            self.guest.channel.relax()
            await self._vm.pause()

    async def resume(self) -> None:
        async with self._switch:
            self._check()
            self._paused = False
            await self._carry_on()

    async def throttle_disk(self, mib_per_second: float | None) -> None:
        """Limit reads and writes together. It outlasts a capture, but a resumed machine starts without."""
        self._check()
        await self._vm.throttle_disk(
            None if mib_per_second is None else max(round(mib_per_second * 2**20), 1)
        )

    async def keep_disk(self, kept: KeptDisk) -> None:
        """From now on, `kept` has all that the guest flushes, whatever becomes of the VM or the host."""
        self._check()
        await self._vm.honour_flushes()
        with as_fault("the VM's disk could not be kept", kept.folder):
            await self._recorder.keep(self._vm, kept, self.name, self.spare_path)
        self._kept = kept

    async def capture(self, host_state: Callable[[], bytes], *, keep_running: bool) -> LocalSnapshot:
        """Take a snapshot, calling `host_state` at the instant at which the channel's state is taken.

        Without `keep_running` the guest stands still until `thaw`, unless this fails or is cancelled.
        """
        snapshot = None
        async with self._capturing:
            self._check()
            was_frozen = self.frozen
            try:
                with as_fault("the VM could not be captured", self._spec.folder.parent):
                    async with self._recorder.workspace() as folder:
                        await uncancellable(self._vm.prepare_capture(folder))
                        if self._kept:  # the file that takes the guest's next writes is there now
                            await self._recorder.keep(self._vm, self._kept, self.name, self.spare_path)
                        snapshot = await self._capture(folder, host_state, keep_running)
                    if self._kept and not keep_running:
                        await in_thread(self._kept.keep_capture, snapshot.sha256, snapshot.files())
            except BaseException:
                if snapshot:  # cancelled while tidying up
                    snapshot.release()
                    await uncancellable(self._revive(frozen=was_frozen))
                raise
        return snapshot

    async def thaw(self) -> None:
        """Let the guest run on after a capture that stopped it."""
        await uncancellable(self._revive(frozen=False))

    async def mount_read_only(self, filesystem: Path, path: str) -> None:
        """Show a raw ext4 file at `path`, through the spare drive, which not even root can write. Once."""
        self._check()
        await in_bulk_thread(_bring, filesystem, self._spec.folder / INSERTED)
        await self._vm.insert_spare(INSERTED)
        self.spare_path = path
        await self.guest.mount_spare(path)

    async def save(self, target: Path) -> ChannelState:
        """End a machine that was booted to become a base, leaving its snapshot in `target`."""
        self.guest.channel.relax()
        with self.guest.held() as state:
            await self._vm.save(target)
        return state

    async def destroy(self) -> None:
        if self._destruction is None:
            self.guest.channel.abort(VmFault("the VM was destroyed"))
            self._destruction = asyncio.create_task(self._destroy())
        await uncancellable(self._destruction)

    async def _destroy(self) -> None:
        try:
            await self._vm.kill()
            await self._watcher
        finally:
            async with self._capturing:
                await self._release()

    async def _capture(
        self, folder: Path, host_state: Callable[[], bytes], keep_running: bool
    ) -> LocalSnapshot:
        synced = await self._sync()
        async with self._switch:
            self._check()
            started = time.monotonic()
            try:
                with self.guest.held() as channel:
                    moment = Moment(self.name, channel, host_state(), synced, self.spare_path)
                    self.guest.channel.relax()
                    await uncancellable(self._vm.capture(folder))
                    if not keep_running:
                        snapshot = await self._recorder.seal(
                            self._vm, folder, moment, time.monotonic() - started
                        )
                        self._frozen_at = self._frozen_at or time.monotonic()
                        return snapshot
            finally:
                await self._carry_on()
        return await self._recorder.seal(self._vm, folder, moment, time.monotonic() - started)

    async def _sync(self) -> bool:
        """Have the guest write out its page cache, so that the disk is whole without the memory."""
        if self._paused or self.frozen:
            return False
        syncing = asyncio.create_task(self.guest.sync())
        try:
            for _ in range(_SYNC_STEPS):
                written = self.usage().disk_written_bytes
                await asyncio.wait([syncing], timeout=_SYNCING * self._spec.deadline_scale)
                if syncing.done():
                    with contextlib.suppress(GuestError):
                        syncing.result()
                        return True
                if syncing.done() or self.skip_slow_sync or self.usage().disk_written_bytes == written:
                    break
            return False
        finally:
            await stop(syncing)

    async def _revive(self, *, frozen: bool) -> None:
        async with self._switch:
            if self._kept and not frozen:
                await in_thread(self._kept.drop_capture)
            if self._frozen_at is not None and not frozen:
                self._frozen_for += time.monotonic() - self._frozen_at
                self._frozen_at = None
            self.guest.channel.attach()
            await self._carry_on()

    async def _carry_on(self) -> None:
        """Let the guest run, unless something holds it."""
        if self.frozen:
            self.guest.channel.detach()
        elif not self._paused:
            self._check()
            try:
                await self._vm.resume()
            finally:  # even if the caller is cancelled, the VM will run
                self.guest.channel.watch()
                if self.alive:
                    self.guest.settle()

    async def _watch(self) -> None:
        verdict = await self._vm.ended()
        if isinstance(verdict, GuestLost):
            self._meter.usage()  # the VMM is still there to be read
        self._meter.stop()
        self.guest.channel.abort(verdict)

    def _check(self) -> None:
        if failure := self.guest.channel.failure:
            raise failure


def _bring(source: Path, target: Path) -> None:
    """A running VMM sees nothing new but what appears in its own folder."""
    try:
        target.hardlink_to(source.resolve())
    except FileExistsError:
        raise
    except OSError:
        sparse.copy(source, target)
    target.chmod(0o444)
