"""Starts the machines of one worker, and keeps all their files in one folder."""

import asyncio
import contextlib
import errno
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import structlog

from sandfleet_store.runtime.aio import in_thread, racing, uncancellable
from sandfleet_templates import system
from sandfleet_templates.kit.kernel import BAD_TIMER, BOOT_TRIES
from sandfleet_templates.models import Image, Kit, LazyDrive
from sandfleet_workers.guest import ChannelState, GuestError, GuestLost
from sandfleet_workers.jail import cgroups
from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.vm import layout
from sandfleet_workers.vm.bases import BasePlatform, BaseSnapshot, BaseSnapshots, remove_folders
from sandfleet_workers.vm.disk_space import DiskSpace
from sandfleet_workers.vm.driver import (
    PLATFORM,
    AccelFault,
    DataDamaged,
    DiskFull,
    Driver,
    Shape,
    VmFault,
    VmSpec,
)
from sandfleet_workers.vm.formats.ext4 import mke2fs_arguments
from sandfleet_workers.vm.machine import Machine
from sandfleet_workers.vm.process.child import kill_leftovers, run_tool
from sandfleet_workers.vm.process.usage import is_full
from sandfleet_workers.vm.startup import Unstartable, prime_in_time, renew, start_up

log = structlog.get_logger()

Connect = Callable[[GuestNetwork | None], Awaitable[None]]

_BOOT_WEIGHT = 0.25  # a boot takes seconds of CPU, so on a busy host it yields to the jobs that run
_BORROWED = {layout.TOOLS, layout.IMAGE}
_LEFTOVER_EXIT = 10.0
_PRIMING_CPU_SECONDS = 300.0  # well within what the pool allows for a base


class MachineFactory:
    """Nobody else may use `folder` meanwhile. Whatever goes wrong in starting a machine is a VmFault."""

    def __init__(
        self,
        driver: Driver,
        kit: Kit,
        folder: Path,
        *,
        deadline_scale: float = 1.0,
        max_bases: int = 8,
        space: DiskSpace | None = None,
    ) -> None:
        self.driver, self.kit, self.folder = driver, kit, folder.absolute()
        self.platform = PLATFORM.format(driver)
        self.compat, self.no_network, self.jail = driver.compat, driver.no_network, driver.jail
        self._scale = deadline_scale
        self._in_use: set[Path] = set()
        platform = BasePlatform.model_validate(vars(driver) | {"kit": kit.digest})
        self.bases = BaseSnapshots(self.folder / "bases", platform, max_bases)
        self.space = space or DiskSpace(self.folder)
        self.space.add(self.bases.shrink, last_resort=True)

    def has_base(self, image: Image, shape: Shape) -> bool:
        return self.bases.has(self.bases.key_for(image, shape))

    def lacks_priming(self, image: Image, shape: Shape) -> bool:
        """Its base was made in a hurry, as a job was waiting."""
        return self.bases.lacks_priming(self.bases.key_for(image, shape), image.startup.prime)

    async def prime_base(self, image: Image, shape: Shape) -> None:
        key = self.bases.key_for(image, shape)
        with self.as_start_fault():
            await self.bases.replace(key, partial(self._make_base, image, weight=cgroups.BACKGROUND))

    async def sweep(self) -> None:
        """End and remove what an earlier worker left in the folder, except the bases that still fit."""
        found = await in_thread(lambda: list(self.folder.glob("*/*/")))
        vms = [path for path in found if path.parent.name == "vms" and path not in self._in_use]
        bases = [path for path in found if path.parent.name == "bases" and not self.bases.owns(path)]
        ended = await in_thread(kill_leftovers, vms, _LEFTOVER_EXIT * self._scale)
        await in_thread(remove_folders, *vms, *bases)
        await self.bases.trim()
        if vms or bases:
            log.info("leftovers removed", processes=ended, vms=len(vms), bases=len(bases))

    async def close(self) -> None:
        """Stop making bases. Machines are destroyed by whoever holds them."""
        await uncancellable(self.bases.close())

    async def boot(self, image: Image, shape: Shape) -> Machine:
        """Boot a machine from scratch."""
        with self.as_start_fault():
            return await self._boot(image, shape, savable=False)

    async def restore(self, image: Image, shape: Shape, *, may_prime: bool = False) -> Machine:
        """Clone a machine from its base, which is made first if it is missing or does not load.

        A new base is primed only if all who wait for it `may_prime`.
        """
        with self.as_start_fault():
            async with blamed_on(image):
                had_base = self.has_base(image, shape)
                try:
                    return await self._restore(image, shape, may_prime)
                except (VmFault, GuestLost, FileNotFoundError) as error:
                    if not had_base or isinstance(error, DiskFull | DataDamaged):
                        raise
                    log.warning("base snapshot did not load", template=image.ref, cause=str(error))
                return await self._restore(image, shape, may_prime)

    async def launch(
        self,
        image: Image,
        shape: Shape,
        stack: contextlib.AsyncExitStack,
        links: Mapping[str, Path | LazyDrive],
        disk: Sequence[str] = (),
        channel: ChannelState | None = None,
        *,
        savable: bool = False,
        connect: Connect | None = None,
    ) -> Machine:
        """Start a VMM in a new folder that has these `links`. The machine takes over what `stack` holds.

        With the `channel` state of a saved guest it restores that guest, and otherwise it boots the kit.
        Without the files of a `disk` it gets an empty one. `connect` gets its network before the guest runs.
        """
        links = {layout.TOOLS: self.kit.tools, layout.IMAGE: image.source, **links}
        if not channel:
            links |= {layout.KERNEL: self.kit.kernel, layout.INITRAMFS: self.kit.initramfs}
        spec = await stack.enter_async_context(self._allocate(shape, links, disk))
        if not disk:
            await run_tool(
                [system.program("mke2fs"), *mke2fs_arguments(layout.DISK, shape.disk)], spec.folder
            )
        if connect:
            await connect(spec.network)
        vm = await (self.driver.restore(spec) if channel else self.driver.boot(spec, savable=savable))
        return Machine(vm, spec, image, channel, stack.pop_all())

    async def _boot(self, image: Image, shape: Shape, *, savable: bool, weight: float = 1.0) -> Machine:
        async def launch() -> Machine:
            async with contextlib.AsyncExitStack() as stack:
                machine = await self.launch(image, shape, stack, {}, savable=savable)
            cgroups.scale_weight(machine.pid, weight)
            return machine

        # A time sent before the agent is up would be seconds late.
        machine = await booted(launch, _BOOT_WEIGHT)
        async with destroyed_on_failure(machine), blamed_on(image):
            machine.guest.settle(None if savable else machine.name)
            await machine.guest.ping()
            await start_up(machine.guest, image)
            if not savable:
                await renew(machine.guest, image, "boot")
        return machine

    async def _restore(self, image: Image, shape: Shape, may_prime: bool) -> Machine:
        key = self.bases.key_for(image, shape)
        base = await self.bases.acquire(key, partial(self._make_base, image), in_a_hurry=not may_prime)
        try:
            return await self._clone(image, shape, base)
        except (VmFault, GuestLost, FileNotFoundError) as error:
            if not isinstance(error, DiskFull | DataDamaged):
                self.bases.retire(base)
                await self.bases.trim()
            raise

    async def _clone(self, image: Image, shape: Shape, base: BaseSnapshot) -> Machine:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.bases.release, base)
            machine = await self.launch(
                image, shape, stack, {layout.BASE: base.folder}, [layout.BASE_DISK], base.channel
            )
        async with destroyed_on_failure(machine):
            machine.guest.settle(machine.name)
            if shape.disk > base.key.shape.disk:
                await machine.vm.announce_disk_size()
                await machine.guest.grow_disk(shape.disk)
            await machine.guest.ping()
            await renew(machine.guest, image, "clone")
        return machine

    async def _make_base(self, image: Image, base: BaseSnapshot, weight: float = 1.0) -> ChannelState:
        started, shape, target = time.monotonic(), base.key.shape, base.folder
        await in_thread(_make_folder, target, {})
        machine = await self._boot(image, shape, savable=True, weight=weight)
        try:
            # What these read from the drives is then in the memory that all clones share.
            if image.startup.prime and not base.hurry.is_set():
                base.primed = await _prime_until(base.hurry, machine)
            await machine.prime()
            channel = await machine.save(target)
        finally:
            await machine.destroy()
        seconds = round(time.monotonic() - started, 2)
        log.info(
            "base snapshot made", template=image.ref, shape=shape, primed=bool(base.primed), seconds=seconds
        )
        return channel

    @contextlib.asynccontextmanager
    async def _allocate(
        self, shape: Shape, sources: Mapping[str, Path | LazyDrive], disk: Sequence[str]
    ) -> AsyncIterator[VmSpec]:
        """A VM's folder and network."""
        folder = self.folder / "vms" / secrets.token_hex(8)
        self._in_use.add(folder)
        networks: list[GuestNetwork] = []
        links = {name: source for name, source in sources.items() if isinstance(source, Path)}
        lazy = {name: source for name, source in sources.items() if not isinstance(source, Path)}
        try:
            await in_thread(_make_folder, folder, links)
            borrowed = await in_thread(
                lambda: {name: (folder / name).stat() for name in _BORROWED & links.keys()}
            )
            if not self.no_network:
                await in_thread(lambda: networks.append(GuestNetwork()))
            network, inserted = next(iter(networks), None), layout.INSERTED in links
            yield VmSpec(
                folder, shape, self._scale, tuple(disk), inserted, network, self.jail, borrowed, lazy
            )
        except VmFault as error:
            if is_full(self.folder):  # ask now, before the clean-up makes room
                raise DiskFull(self.folder) from error
            raise
        finally:
            for network in networks:
                network.disconnect()
            await in_thread(_clear, folder, networks)
            self._in_use.remove(folder)

    @contextlib.contextmanager
    def as_start_fault(self) -> Iterator[None]:
        """No job has run yet, so even a guest's failure is the fleet's."""
        try:
            yield
        except (DiskFull, DataDamaged):
            raise
        except (OSError, VmFault, GuestLost, GuestError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or is_full(self.folder):
                raise DiskFull(self.folder) from error
            fault = AccelFault if isinstance(error, AccelFault) else VmFault
            raise fault(f"a VM did not start: {error}") from error


async def booted(launch: Callable[[], Awaitable[Machine]], weight: float = 1.0) -> Machine:
    """A machine whose agent answers. Only the first try has `weight`, as that makes a bad timer likelier."""
    tries = 0
    while True:
        machine, tries = await launch(), tries + 1
        async with destroyed_on_failure(machine), blamed_on(machine.image):
            restore_weight = cgroups.scale_weight(machine.pid, weight if tries == 1 else 1.0)
            try:
                await machine.guest.ping()
                restore_weight()
                return machine
            except GuestLost as error:
                if BAD_TIMER not in str(error) or tries == BOOT_TRIES:
                    raise
        log.info("booting again", template=machine.image.ref, cause=BAD_TIMER)
        await machine.destroy()


async def _prime_until(interrupted: asyncio.Event, machine: Machine) -> tuple[str, ...]:
    """Return the command if it has had its chance. One that fails would fail again."""
    image, restore_weight = machine.image, cgroups.scale_weight(machine.pid, _BOOT_WEIGHT)
    longest = _PRIMING_CPU_SECONDS / machine.spec.shape.cpus
    async with racing(prime_in_time(machine.guest, image, longest), interrupted.wait()) as (priming, _):
        restore_weight()
        if priming.done() and (error := priming.exception()):
            log.warning("a base snapshot was not fully primed", template=image.ref, cause=str(error))
        return image.startup.prime if priming.done() else ()


async def end_leftover_vms(folder: Path, deadline_scale: float) -> None:
    """Those of an earlier worker, before there is a factory to `sweep` their files."""
    if vms := await in_thread(lambda: list(folder.absolute().glob("vms/*/"))):
        log.info(
            "leftover VMs ended",
            processes=await in_thread(kill_leftovers, vms, _LEFTOVER_EXIT * deadline_scale),
        )


@contextlib.asynccontextmanager
async def destroyed_on_failure(machine: Machine) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await machine.destroy()
        raise


@contextlib.asynccontextmanager
async def blamed_on(image: Image) -> AsyncIterator[None]:
    """What a tenant's own image does to a guest is no fault of the fleet, and must quarantine no worker."""
    try:
        yield
    except (GuestLost, GuestError) as error:
        if not image.starts_up:
            raise
        raise Unstartable(f"the template {image.name} did not start: {error}") from error


def _clear(folder: Path, networks: Sequence[GuestNetwork]) -> None:
    remove_folders(folder)
    for network in networks:
        network.close()


def _make_folder(folder: Path, links: Mapping[str, Path]) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700)
    for name, target in links.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target.absolute())
