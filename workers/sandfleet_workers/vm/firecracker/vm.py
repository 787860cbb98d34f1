"""One VM in Firecracker."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from enum import Enum, auto
from pathlib import Path

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, uncancellable
from sandfleet_workers.network.namespace import tap_traffic
from sandfleet_workers.vm.driver import VmSpec
from sandfleet_workers.vm.firecracker.disk import RawDisk
from sandfleet_workers.vm.firecracker.memory import MemoryCapture
from sandfleet_workers.vm.firecracker.pinned_socket import PinnedSocket
from sandfleet_workers.vm.firecracker.process import FirecrackerProcess
from sandfleet_workers.vm.firecracker.requests import MAX_RATE, VSOCK_SOCKET, ApiRequest
from sandfleet_workers.vm.firecracker.vsock import VsockRelay
from sandfleet_workers.vm.layout import DISK, VOLUMES
from sandfleet_workers.vm.process.usage import is_stopped, traffic
from sandfleet_workers.vm.spare import SpareDrive

_THROTTLES = (ApiRequest.THROTTLE_DISK, ApiRequest.THROTTLE_SPARE)
_STOPPING = 1000  # checks, a millisecond apart


class _State(Enum):
    """After each resume through its API, Firecracker 1.16.1 holds back all vsock input until the guest
    acknowledges a reset. Only a snapshot sends one, so a bare pause would cut the guest off for good.
    """

    RUNNING = auto()
    STOPPED = auto()  # by a signal, which Firecracker does not notice
    SAVED = auto()  # paused through the API, with a reset on its way


class FirecrackerVm:
    def __init__(self, spec: VmSpec, process: FirecrackerProcess, disk: RawDisk) -> None:
        self._spec, self._process, self._disk = spec, process, disk
        self._relay = VsockRelay()
        self.pid, self.channel = process.child.pid, self._relay.channel
        self._memory = MemoryCapture(spec, self.pid, process.child.allow_write, process.call)
        self._vsock: PinnedSocket | None = None
        self._state = _State.RUNNING
        self._changing = asyncio.Lock()
        self._rate = 0
        self._before_guest = (0, 0)

    async def boot(self) -> None:
        spec = self._spec
        spare = ApiRequest.ADD_INSERTED_SPARE if spec.inserted else ApiRequest.ADD_BLANK_SPARE
        await self._connect()
        await self._process.call(ApiRequest.SET_MACHINE, cpus=spec.shape.cpus, memory=spec.shape.memory)
        await self._process.call(
            *(ApiRequest.HIDE_NESTING, ApiRequest.SET_CONSOLE, ApiRequest.SET_KERNEL, ApiRequest.ADD_VSOCK),
            *(ApiRequest.ADD_TOOLS, ApiRequest.ADD_IMAGE, ApiRequest.ADD_DISK),
            ApiRequest.ADD_VOLUMES_SPARE if spec.spare else spare,
            *([ApiRequest.ADD_NIC] if spec.network else []),
        )
        await self._launch(ApiRequest.START)

    async def restore(self) -> None:
        await self._connect()
        await self._process.call(ApiRequest.SET_CONSOLE, ApiRequest.LOAD)
        self._memory.start_from_base()
        await self._launch(ApiRequest.RESUME)

    async def _connect(self) -> None:
        await self._process.connect()
        if self._spec.network:
            await in_thread(self._spec.network.give_tap_to, self._process.child.user)

    async def _launch(self, request: ApiRequest) -> None:
        self._vsock = PinnedSocket(self.pid, VSOCK_SOCKET)
        self._before_guest = traffic(self.pid)
        await self._process.call(request)
        self._relay.open(self._vsock.connect)

    async def ended(self) -> Exception:
        return await self._process.ended()

    async def pause(self) -> None:
        async with self._changing:
            if self._state is _State.RUNNING:
                await self._process.call(ApiRequest.DESCRIBE)  # a signal would not show that it hangs
                await self._stop()

    async def resume(self) -> None:
        await uncancellable(self._resume())

    async def _resume(self) -> None:
        async with self._changing:
            await self._check()
            self._process.child.send_signal(signal.SIGCONT)
            was, self._state = self._state, _State.RUNNING
            if was is _State.SAVED:
                assert self._vsock
                await self._process.call(
                    *(_THROTTLES if self._rate else ()), ApiRequest.RESUME, rate=self._rate
                )
                self._relay.open(self._vsock.connect)

    async def insert_spare(self) -> None:
        async with self._responsive():
            await self._process.call(ApiRequest.INSERT_SPARE)

    async def show_volumes(self, drive: SpareDrive) -> None:
        await drive.write_to(self._spec.folder / VOLUMES)
        async with self._responsive():
            await self._process.call(ApiRequest.SHOW_VOLUMES)

    async def announce_disk_size(self) -> None:
        async with self._responsive():
            await self._process.call(ApiRequest.REOPEN_DISK)

    async def throttle_disk(self, bytes_per_second: int | None) -> None:
        async with self._responsive():
            self._rate = min(bytes_per_second or 0, MAX_RATE)
            await self._process.call(*_THROTTLES, rate=self._rate)

    @property
    def disk_files(self) -> list[str]:
        return [DISK]

    async def honour_flushes(self) -> None:
        """It does from its start, since Firecracker cannot change the cache type of a drive."""

    def disk_traffic(self) -> tuple[int, int]:
        """One thread serves all devices, so what is known of the others is taken off.

        That is too much when the channel backs up: Firecracker then uses send(2), which is in no total.
        """
        total = traffic(self.pid)
        from_guest, to_guest = tap_traffic(self.pid) if self._spec.network else (0, 0)
        read = total[0] - self._before_guest[0] - to_guest - self._relay.to_guest
        written = total[1] - self._before_guest[1] - from_guest - self._relay.from_guest - self._memory.dumped
        return max(read, 0), max(written, 0)

    def seconds_stalled(self) -> float:
        return 0.0

    async def save(self, target: Path) -> None:
        await in_thread(self._memory.prepare, target)
        await self._save()
        await self._process.child.kill()
        await in_bulk_thread(self._memory.keep_whole)
        await in_thread((self._spec.folder / DISK).rename, target / DISK)

    @property
    def sealed(self) -> list[str]:
        return self._disk.sealed

    async def prepare_capture(self, target: Path, *, follows_last: bool) -> None:
        await in_thread(self._memory.prepare, target)

    async def copy_ahead(self) -> None:
        """Firecracker's own seccomp filter lets no write tracker in."""

    async def capture(self, target: Path) -> None:
        try:
            await self._save()
            await in_bulk_thread(self._disk.hold, target)
        except BaseException:
            await in_thread(self._memory.discard)
            raise

    async def _save(self) -> None:
        async with self._changing:
            await self._check()
            await self._relay.disconnect()
            if self._state is not _State.SAVED:
                self._process.child.send_signal(signal.SIGCONT)
                self._state = _State.SAVED
                await self._process.call(ApiRequest.PAUSE)
            if self._rate:  # or the snapshot would keep it
                await self._process.call(*_THROTTLES, rate=0)
            await self._memory.take()

    async def finish_capture(self) -> list[Path]:
        layer = await self._memory.finish()
        await in_bulk_thread(self._disk.seal)
        return [layer]

    async def merge_newest(self, count: int) -> None:
        await in_bulk_thread(self._disk.merge_newest, count)

    async def kill(self) -> None:
        await self._process.kill()
        async with self._changing:
            await self._relay.close()
            if vsock := self._vsock:
                self._vsock = None
                vsock.close()

    @contextlib.asynccontextmanager
    async def _responsive(self) -> AsyncIterator[None]:
        """A stopped process answers nothing, so its guest runs for as long as the request takes."""
        async with self._changing:
            await self._check()
            self._process.child.send_signal(signal.SIGCONT)
            try:
                yield
            finally:
                if self._state is _State.STOPPED:
                    await self._stop()

    async def _stop(self) -> None:
        self._state = _State.STOPPED
        self._process.child.send_signal(signal.SIGSTOP)
        for _ in range(_STOPPING):
            if self._process.has_ended or is_stopped(self.pid):
                return
            await asyncio.sleep(0.001)

    async def _check(self) -> None:
        if self._process.has_ended:
            raise await self.ended()
