"""A VM together with the channel to its agent."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from sandfleet_store.runtime.aio import in_bulk_thread, in_thread, uncancellable
from sandfleet_templates.models import Image
from sandfleet_workers.guest import ChannelState, Guest, GuestContext, GuestLost
from sandfleet_workers.guest.heartbeat import HeartbeatPolicy
from sandfleet_workers.vm.driver import Vm, VmFault, VmSpec
from sandfleet_workers.vm.formats import sparse
from sandfleet_workers.vm.layout import INSERTED
from sandfleet_workers.vm.process.starvation import StarvationMeter
from sandfleet_workers.vm.process.usage import UsageMeter, VmUsage
from sandfleet_workers.vm.spare import SpareDrive, VolumeImage

_SILENCE = 30.0
_PRIMING = 10.0
_NOBODY = GuestContext("/", "65534:65534")


class Machine:
    """Once it has failed, every call but `usage` and `destroy` raises that GuestLost or VmFault."""

    def __init__(
        self, vm: Vm, spec: VmSpec, image: Image, state: ChannelState | None, resources: AsyncExitStack
    ) -> None:
        self.vm, self.spec, self.image = vm, spec, image
        self.pid, self.network = vm.pid, spec.network
        self.name = f"sandfleet-{spec.folder.name[:8]}"
        self.spare_path: str | None = None
        self.spare = spec.spare or SpareDrive()
        self._paused = False  # by its owner
        self._withheld_at: float | None = None
        self.is_withheld = asyncio.Event()
        self.resources = resources  # released once the VMM has ended
        self._meter = UsageMeter(vm, spec.folder)
        self._starvation = StarvationMeter(vm.pid, spec.shape.cpus)
        self._frozen_at: float | None = None
        self._stopped_for = 0.0  # while it was frozen or withheld before
        policy = HeartbeatPolicy(
            _SILENCE * spec.deadline_scale, chance=self._meter.chance, starved=self._seconds_stalled
        )
        self.guest = Guest(vm.channel, state, policy, login=not image.identity)
        self._switch = asyncio.Lock()
        self._watcher = asyncio.create_task(self._watch())
        self._destruction: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self.guest.channel.failure is None

    @property
    def is_destroyed(self) -> bool:
        """Or about to be."""
        return self._destruction is not None

    @property
    def paused(self) -> bool:
        return self._paused or self._withheld_at is not None

    @property
    def frozen(self) -> bool:
        return self._frozen_at is not None

    def _seconds_stalled(self) -> float:
        """The seconds in all that count against no command's timeout."""
        now = time.monotonic()
        stopped = self._stopped_for + sum(now - at for at in (self._frozen_at, self._withheld_at) if at)
        return self._starvation.seconds() + self.vm.seconds_stalled() + stopped

    def usage(self) -> VmUsage:
        """Once the VMM has ended, the last reading."""
        return self._meter.usage()

    async def prime(self) -> None:
        """Have the image's shell do nothing, as nobody, so that the first command finds its code warm."""
        argv = ["sh", "-c", 'test -d "$0"', self.image.cwd]  # looks the folder up without making it
        process = await self.guest.spawn(_NOBODY, argv, env=self.image.env, pids=1)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PRIMING * self.spec.deadline_scale):
                await process.wait()
        await process.kill()
        async for _ in process.output():
            pass
        self.guest.settle()
        await self.guest.ping()

    async def pause(self) -> None:
        async with self._switch:
            self.check()
            self._paused = True
            self.guest.channel.stop_heartbeat()
            await self.vm.pause()

    async def resume(self) -> None:
        async with self._switch:
            self.check()
            self._paused = False
            await self._run_unless_stopped()

    async def withhold(self, wanted: bool) -> None:
        """Stop the guest for the host's sake, whatever its owner does. No timeout counts that time."""
        async with self._switch:
            self.check()
            if wanted and self._withheld_at is None:
                self._withheld_at = time.monotonic()
                self.is_withheld.set()
                self.guest.channel.stop_heartbeat()
                await self.vm.pause()
            elif not wanted and self._withheld_at is not None:
                self._stopped_for += time.monotonic() - self._withheld_at
                self._withheld_at = None
                self.is_withheld.clear()
                await self._run_unless_stopped()

    async def throttle_disk(self, mib_per_second: float | None) -> None:
        """Limit reads and writes together. It outlasts a capture, but a resumed machine starts without."""
        self.check()
        rate = None if mib_per_second is None else max(round(mib_per_second * 2**20), 1)
        await self.vm.throttle_disk(rate)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[ChannelState]:
        """Keep the channel still and let the caller stop the VM. Then it runs on, unless paused or frozen."""
        async with self._switch:
            self.check()
            try:
                self.guest.channel.stop_heartbeat()
                with self.guest.held() as state:
                    yield state
            finally:
                await self._run_unless_stopped()

    def freeze(self) -> None:
        """Within `held`: leave the stopped guest so until `unfreeze`, even if its owner resumes it."""
        self._frozen_at = self._frozen_at or time.monotonic()

    async def unfreeze(self) -> None:
        async with self._switch:
            if self._frozen_at is not None:
                self._stopped_for += time.monotonic() - self._frozen_at
                self._frozen_at = None
            self.guest.channel.attach()
            await self._run_unless_stopped()

    async def mount_read_only(self, filesystem: Path, path: str) -> None:
        """Show a raw ext4 file at `path`, through the spare drive, which not even root can write. Once."""
        self.check()
        inserted = self.spec.folder / INSERTED  # a running VMM sees new files only in its own folder
        await in_bulk_thread(sparse.link_or_copy, filesystem, inserted)
        await in_thread(inserted.chmod, 0o444)
        self.spare.inputs = inserted
        await (self.vm.show_volumes(self.spare) if self.spare.volumes else self.vm.insert_spare())
        self.spare_path = path
        await self.guest.mount_spare(path)

    async def mount_volumes(
        self,
        context: GuestContext,
        home: str | None,
        mounts: Sequence[tuple[dict[str, Any], VolumeImage | None]],
    ) -> None:
        """Each is a request to the agent, and the volume's stored files if it has any."""
        self.check()
        placed = [
            mount | ({"offset": self.spare.add(image), "size": image.size} if image else {})
            for mount, image in mounts
        ]
        if self.spare_path:
            self.spare.inputs = self.spec.folder / INSERTED
        if self.spare.volumes:
            await self.vm.show_volumes(self.spare)
        await self.guest.mount_volumes(context, home, placed)

    async def save(self, target: Path) -> ChannelState:
        """End a machine that was booted to become a base, leaving its snapshot in `target`."""
        self.guest.channel.stop_heartbeat()
        with self.guest.held() as state:
            await self.vm.save(target)
        return state

    async def destroy(self) -> None:
        if self._destruction is None:
            self.guest.channel.abort(VmFault("the VM was destroyed"))
            self._destruction = asyncio.create_task(self._destroy())
        await uncancellable(self._destruction)

    async def _destroy(self) -> None:
        try:
            await self.vm.kill()
            await self._watcher
        finally:
            await self.resources.aclose()

    async def _run_unless_stopped(self) -> None:
        if self.frozen:
            self.guest.channel.detach()
        elif not self.paused:
            self.check()
            try:
                await self.vm.resume()
            finally:  # even if the caller is cancelled, the VM will run
                self.guest.channel.start_heartbeat()
                if self.alive:
                    self.guest.settle()

    async def _watch(self) -> None:
        cause = await self.vm.ended()
        if isinstance(cause, GuestLost):
            self._meter.usage()  # the VMM is still there to be read
        self._meter.stop()
        self.guest.channel.abort(cause)

    def check(self) -> None:
        if failure := self.guest.channel.failure:
            raise failure
