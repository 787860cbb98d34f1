"""A VM together with the channel to its agent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandfleet_templates.parts import Image
from sandfleet_workers.guest import ChannelState, Context, Guest, GuestLost
from sandfleet_workers.guest.heartbeat import Patience
from sandfleet_workers.vm.driver import Vm, VmFault, VmSpec
from sandfleet_workers.vm.shield import in_thread, to_the_end
from sandfleet_workers.vm.usage import Meter, Usage

_SILENCE = 30.0
_PRIMING = 10.0
_NOBODY = Context("/", "65534:65534")
_INSERTED = "inserted"


class Machine:
    """Once it has failed, every call but `usage` and `destroy` raises that GuestLost or VmFault."""

    def __init__(
        self,
        vm: Vm,
        spec: VmSpec,
        image: Image,
        state: ChannelState | None,
        release: Callable[[], Awaitable[None]],
    ) -> None:
        self.pid = vm.pid
        self.name = f"sandfleet-{spec.folder.name[:8]}"
        self._vm = vm
        self._spec = spec
        self._image = image
        self._release = release
        self._meter = Meter(vm.pid)
        self.guest = Guest(
            vm.channel, state, Patience(_SILENCE * spec.deadline_scale, chance=self._meter.chance)
        )
        self._switch = asyncio.Lock()
        self._watcher = asyncio.create_task(self._watch())
        self._destruction: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self.guest.channel.failure is None

    def usage(self) -> Usage:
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
        await self.guest.greet()

    async def pause(self) -> None:
        async with self._switch:
            self._check()
            self.guest.channel.relax()
            await self._vm.pause()

    async def resume(self) -> None:
        async with self._switch:
            self._check()
            try:
                await self._vm.resume()
            finally:  # even if the caller is cancelled, the VM will run
                self.guest.channel.watch()
                if self.alive:
                    self.guest.settle()

    async def mount_read_only(self, filesystem: Path, path: str) -> None:
        """Show a raw ext4 file at `path`, through the spare drive, which not even root can write. Once."""
        self._check()
        await in_thread((self._spec.folder / _INSERTED).symlink_to, filesystem.absolute())
        await self._vm.insert_spare(_INSERTED)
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
        await to_the_end(self._destruction)

    async def _destroy(self) -> None:
        try:
            await self._vm.kill()
            await self._watcher
        finally:
            await self._release()

    async def _watch(self) -> None:
        verdict = await self._vm.ended()
        if isinstance(verdict, GuestLost):
            self._meter.usage()  # the VMM is still there to be read
        self._meter.stop()
        self.guest.channel.abort(verdict)

    def _check(self) -> None:
        if failure := self.guest.channel.failure:
            raise failure
