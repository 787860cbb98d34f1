"""One QEMU process, and whose fault it is when its guest stops."""

import asyncio
import base64
import contextlib
import re
import signal
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from sandfleet_store.runtime.aio import in_bulk_thread, in_own_thread, in_thread
from sandfleet_workers.vm.driver import AccelFault, DiskFailed, DiskFull, VmFault, VmSpec, wait_for_vmm
from sandfleet_workers.vm.formats import pages
from sandfleet_workers.vm.layout import DISK, INSERTED, MEMORY, STATE, VOLUMES
from sandfleet_workers.vm.process.child import ChildProcess, JailedStart
from sandfleet_workers.vm.process.exit_reason import guest_exit_reason, with_blame
from sandfleet_workers.vm.process.usage import is_full, traffic
from sandfleet_workers.vm.qemu import args
from sandfleet_workers.vm.qemu.args import SPARE
from sandfleet_workers.vm.qemu.disk import DiskChain
from sandfleet_workers.vm.qemu.memory import GuestMemory
from sandfleet_workers.vm.qemu.nbd import NbdServer, StallClock
from sandfleet_workers.vm.qemu.qmp import Qmp, QmpClosed
from sandfleet_workers.vm.spare import SpareDrive

_CAPTURE_TRIES = 20
_EARLIER_STATE = "earlier-state"
_LARGEST_STATE = 16 << 20
_FASTEST = 10**15  # the highest limit that QEMU takes
_PLAIN_RAM = 1 << 20  # a guest address above all that the firmware maps over RAM


class QemuVm:
    def __init__(
        self,
        spec: VmSpec,
        child: ChildProcess,
        control: socket.socket,
        channel: socket.socket,
        drives: Mapping[str, socket.socket],
    ) -> None:
        self._spec = spec
        self._child = child
        self.channel = channel
        self.pid = self._child.pid
        self._drive_failure: Exception | None = None
        self._stall = StallClock()
        self._servers = [
            NbdServer(spec.lazy[name], ours, self._stall, self._fail) for name, ours in drives.items()
        ]
        self._serves_volumes = VOLUMES in drives
        self._qmp = Qmp(control, self._on_event, spec.deadline_scale, self.seconds_stalled)
        self._loaded = asyncio.get_running_loop().create_future()
        self._changed = asyncio.Event()  # the guest has stopped, or QEMU has exited
        self._disk_error: dict[str, Any] = {}
        self._shutdown = ""
        self._guest_runs = False
        self._chain = DiskChain(spec, self._call, child.allow_write)
        self._memory: GuestMemory | None = None
        self._ending = asyncio.create_task(self._watch())

    @classmethod
    async def start(
        cls, spec: VmSpec, argv: list[str], jailed: JailedStart, fds: tuple[int, ...] = ()
    ) -> Self:
        # Unlike a named socket, a pair has no limit on its path, and nobody else can connect to it.
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            control, control_fd = _socket_pair(ours, theirs)
            channel, channel_fd = _socket_pair(ours, theirs)
            pairs = {name: _socket_pair(ours, theirs) for name in spec.lazy}
            served = {name: fd for name, (_, fd) in pairs.items()}
            argv, fds = argv + args.disk(spec.disk, served), (*fds, *served.values())
            argv = argv + args.control(control_fd) + args.devices(channel_fd, served, inserted=spec.inserted)
            if spec.network:
                argv, fds = argv + args.nic(spec.network.tap), (*fds, spec.network.tap)
            argv = argv + args.balloon()
            child = await ChildProcess.start(argv, spec.folder, (control_fd, channel_fd, *fds), jailed)
            ours.pop_all()
        return cls(spec, child, control, channel, {name: each for name, (each, _) in pairs.items()})

    async def started(self) -> None:
        await self._call("query-status")
        self._guest_runs = True

    async def load(self, address: str) -> None:
        self._qmp.send(
            "migrate-set-capabilities", {"capabilities": [{"capability": "events", "state": True}]}
        )
        await self._call("migrate-incoming", {"uri": address})
        failure, scale = "QEMU did not load the snapshot", self._spec.deadline_scale
        await wait_for_vmm(self._loaded, failure, scale, self.seconds_stalled)
        self._guest_runs = True
        await self.resume()

    async def ended(self) -> Exception:
        return await asyncio.shield(self._ending)

    async def pause(self) -> None:
        await self._call("stop")

    async def resume(self) -> None:
        await self._call("cont")

    async def insert_spare(self) -> None:
        await self._call("blockdev-add", args.spare_content(INSERTED))
        await self._call("blockdev-reopen", {"options": [args.read_only(SPARE, INSERTED)]})

    async def show_volumes(self, drive: SpareDrive) -> None:
        if self._serves_volumes:
            return
        self._serves_volumes = True
        ours, theirs = socket.socketpair()
        with theirs:
            self._servers.append(NbdServer(drive, ours, self._stall, self._fail))
            self._qmp.send("getfd", {"fdname": VOLUMES}, theirs.fileno())
        await self._call("blockdev-add", args.served_volumes())
        await self._call("blockdev-reopen", {"options": [args.read_only(SPARE, VOLUMES)]})

    async def announce_disk_size(self) -> None:
        # The overlay has this size already, but only a resize interrupts the guest.
        await self._call("block_resize", {"node-name": DISK, "size": self._spec.shape.disk << 20})

    async def throttle_disk(self, bytes_per_second: int | None) -> None:
        # The limit belongs to the devices, and so outlasts any change of the files behind them.
        limits = dict.fromkeys(("bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
        limits["bps"] = min(bytes_per_second or 0, _FASTEST)
        for drive in (DISK, SPARE):
            await self._call("block_set_io_throttle", {"id": drive, "group": "drives", **limits})

    @property
    def disk_files(self) -> list[str]:
        return self._chain.files

    async def honour_flushes(self) -> None:
        await self._chain.honour_flushes()

    def disk_traffic(self) -> tuple[int, int]:
        # The first thread serves the NIC and the channel, and leaves files to the others.
        first, total = traffic(self.pid, self.pid), traffic(self.pid)
        return total[0] - first[0] + sum(server.sent for server in self._servers), total[1] - first[1]

    def seconds_stalled(self) -> float:
        return self._stall.seconds()

    async def save(self, target: Path) -> None:
        await self.pause()
        await in_thread(self._child.allow_write, self._spec.folder / STATE)
        # Saves the devices alone, and needs no Xen. The memory is in its file already.
        await self._call("xen-save-devices-state", {"filename": STATE, "live": False})
        await self._child.kill()
        for name in (MEMORY, STATE, DISK):
            await in_thread((self._spec.folder / name).rename, target / name)

    @property
    def sealed(self) -> list[str]:
        return self._chain.sealed

    async def prepare_capture(self, target: Path, *, follows_last: bool) -> None:
        await self._chain.prepare()
        await in_thread(self._reset_state_files, target)
        if not self._memory:
            answer = await self._call("human-monitor-command", {"command-line": f"gpa2hva {_PLAIN_RAM:#x}"})
            if not (match := re.search(r"\(ram\) is (0x[0-9a-f]+)", answer)):
                raise VmFault(f"QEMU does not say where the guest's memory is: {answer.strip()}")
            mapping = int(match[1], 16) - _PLAIN_RAM, pages.count(self._spec.shape.memory)
            self._memory = GuestMemory(self.pid, mapping)
        await in_thread(partial(self._memory.begin, target, follows_last=follows_last))

    async def copy_ahead(self) -> None:
        assert self._memory
        if self._memory.may_track:
            attaching = in_own_thread(self._memory.start_tracking)
            try:
                await wait_for_vmm(attaching, "QEMU did not answer", self._spec.deadline_scale)
            except VmFault:
                await self._child.kill()  # nothing else frees that thread
                raise
        await in_bulk_thread(self._memory.copy_ahead)

    async def capture(self, target: Path) -> None:
        await self.pause()
        if self._shutdown or self._disk_error:
            raise await self.ended()
        await self._chain.switch()
        assert self._memory
        for _ in range(_CAPTURE_TRIES):
            # Even a stopped QEMU moves what is left in the channel's socket, and so changes the memory.
            # The devices show whether it did.
            before = await self._devices(target / _EARLIER_STATE)
            await in_thread(self._memory.take)
            if await self._devices(target / STATE) == before:
                return
            await in_thread(self._reset_state_files, target)
        raise VmFault("the devices of a paused VM kept changing, so it could not be captured")

    async def finish_capture(self) -> list[Path]:
        assert self._memory
        return await in_thread(self._memory.finish)

    async def merge_newest(self, count: int) -> None:
        await self._chain.merge_newest(count)

    def _reset_state_files(self, target: Path) -> None:
        for path in (target / _EARLIER_STATE, target / STATE):
            path.unlink(missing_ok=True)  # ext4 would flush a file that is overwritten
            self._child.allow_write(path)

    async def _devices(self, path: Path) -> bytes:
        name = str(path.relative_to(self._spec.folder))
        await self._call("xen-save-devices-state", {"filename": name, "live": False})
        with open(path, "rb") as file:  # it is small and in the page cache, and the guest is waiting
            return file.read(min(path.stat().st_size, _LARGEST_STATE))

    async def kill(self) -> None:
        await self._child.kill()
        self._qmp.close()
        await self._ending
        if self._memory:
            await in_thread(self._memory.close)
        await asyncio.gather(*(server.close() for server in self._servers))

    def _fail(self, error: Exception) -> None:
        """A drive cannot be read. QEMU would wait for it for ever, and answer nothing meanwhile."""
        self._drive_failure = self._drive_failure or error
        self._child.send_signal(signal.SIGKILL)

    async def _call(self, command: str, arguments: object = None) -> Any:
        try:
            return await self._qmp.call(command, arguments)
        except QmpClosed:
            raise await self.ended() from None

    def _on_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "MIGRATION" and data["status"] == "completed":  # after a failure QEMU exits
            self._loaded.set_result(None)
        elif name == "BLOCK_IO_ERROR" and data["action"] == "stop":
            self._disk_error = data
        elif name == "SHUTDOWN":
            self._shutdown = data["reason"]
        if name in ("STOP", "SHUTDOWN"):
            self._changed.set()

    async def _watch(self) -> Exception:
        exited = asyncio.create_task(self._child.exited.wait())
        exited.add_done_callback(lambda _: self._changed.set())
        while not exited.done():
            await self._changed.wait()
            self._changed.clear()
            with contextlib.suppress(VmFault):
                if cause := await self._why_stopped():
                    exited.cancel()
                    return cause
        self._loaded.cancel()
        self._qmp.close()
        if self._drive_failure:
            return self._drive_failure
        # Its memory is a sparse file. As PID 1 of a jail it cannot raise SIGBUS again, and crashes instead.
        if self._child.code in (-signal.SIGBUS, -signal.SIGSEGV) and is_full(self._spec.folder):
            return DiskFull(self._spec.folder.parent)
        fault = AccelFault if "kvm" in self._child.errors.lower() else VmFault
        error = fault(f"the VMM {self._child.describe_end()}")
        return with_blame(error, self._child.code or 0, guest_ran=self._guest_runs)

    async def _why_stopped(self) -> Exception | None:
        """Find out why the guest stands still. None means that it was only paused."""
        status = (await self._qmp.call("query-status"))["status"]
        if self._disk_error.get("nospace"):
            return DiskFull(self._spec.folder.parent)
        if self._disk_error:
            return DiskFailed(
                "the host could not {operation} a VM's disk: {reason}".format_map(self._disk_error)
            )
        if status == "internal-error":
            cause = AccelFault(f"KVM could not run the guest: {self._child.errors}")
            cause.crashed = self._guest_runs
            return cause
        if self._shutdown.startswith("guest-"):
            request = {"device": args.CONSOLE, "size": 16384, "format": "base64"}
            console = base64.b64decode(await self._qmp.call("ringbuf-read", request)).decode(errors="replace")
            return guest_exit_reason(console, powered_off=self._shutdown == "guest-shutdown")
        return None


def _socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    one, other = socket.socketpair()
    return ours.enter_context(one), theirs.enter_context(other).fileno()
