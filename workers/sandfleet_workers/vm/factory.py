"""Starts the machines of one worker, and keeps all their files in one folder."""

import contextlib
import errno
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from sandfleet_store.runtime.aio import in_thread, uncancellable
from sandfleet_templates import system
from sandfleet_templates.models import Image, Kit
from sandfleet_workers.guest import ChannelState, GuestError, GuestLost
from sandfleet_workers.jail import cgroups
from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotHost
from sandfleet_workers.snapshots.part_cache import PartCache, Pins
from sandfleet_workers.snapshots.recorder import Recorder
from sandfleet_workers.vm.bases import BasePlatform, BaseSnapshot, BaseSnapshots, remove_folders
from sandfleet_workers.vm.driver import (
    BASE,
    DISK,
    IMAGE,
    INITRAMFS,
    INSERTED,
    KERNEL,
    MEMORY,
    STATE,
    TOOLS,
    AccelFault,
    DiskFull,
    Driver,
    Shape,
    SnapshotDamaged,
    SnapshotIncompatible,
    VmFault,
    VmSpec,
)
from sandfleet_workers.vm.machine import Machine
from sandfleet_workers.vm.process.child import kill_leftovers, run_tool
from sandfleet_workers.vm.process.usage import is_full
from sandfleet_workers.vm.startup import Unstartable, renew, start_up
from sandfleet_workers.vm.warm_shapes import BaseKey

log = structlog.get_logger()

Connect = Callable[[GuestNetwork | None], Awaitable[None]]

_BOOT_WEIGHT = 0.25  # a boot takes seconds of CPU, so on a busy host it yields to the jobs that run
_STRAY_EXIT = 10.0
_BASE_DISK = f"{BASE}/{DISK}"
# The features are spelled out, since the host's mke2fs.conf may ask for some that the guest lacks. The
# journal lets the disk of a snapshot open without its memory. Nothing is zeroed, so the file stays sparse.
_MKE2FS = (
    *("-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"),
    *("-O", "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super2,large_file"),
    *("-O", "huge_file,dir_nlink,extra_isize,uninit_bg"),
    *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"),
)


class MachineFactory:
    """Nobody else may use `folder` meanwhile. Whatever goes wrong in starting a machine is a VmFault."""

    def __init__(
        self, driver: Driver, kit: Kit, folder: Path, *, deadline_scale: float = 1.0, max_bases: int = 8
    ) -> None:
        self.driver = driver
        self._kit = kit
        self._folder = folder.absolute()
        self._scale = deadline_scale
        self._in_use: set[Path] = set()
        self.compat = driver.compat
        self.no_network = driver.no_network
        self.jail = driver.jail
        self.platform = str(SnapshotHost.of(driver))
        self.parts = PartCache(self._folder / "parts")
        platform = BasePlatform(
            vmm=driver.vmm,
            version=driver.version,
            accel=driver.accel,
            cpu_model=driver.cpu_model,
            fingerprint=driver.fingerprint,
            kit=kit.digest,
        )
        self._bases = BaseSnapshots(self._folder / "bases", platform, max_bases)
        self.parts.space.add(self._bases.shrink, last_resort=True)

    def has_base(self, image: Image, shape: Shape) -> bool:
        return self._bases.has(BaseKey.of(image, shape))

    @property
    def bases(self) -> BaseSnapshots:
        return self._bases

    async def sweep(self) -> None:
        """End and remove what an earlier worker left in the folder, except the bases that still fit."""
        found = await in_thread(lambda: list(self._folder.glob("*/*/")))
        vms = [path for path in found if path.parent.name == "vms" and path not in self._in_use]
        bases = [path for path in found if path.parent.name == "bases" and not self._bases.owns(path)]
        ended = await in_thread(kill_leftovers, vms, _STRAY_EXIT * self._scale)
        await in_thread(remove_folders, *vms, *bases)
        await self._bases.trim()
        await self.parts.sweep()
        if vms or bases:
            log.info("leftovers removed", processes=ended, vms=len(vms), bases=len(bases))

    async def close(self) -> None:
        """Stop making bases. Machines are destroyed by whoever holds them."""
        await uncancellable(self._bases.close())
        await self.parts.settle()

    async def boot(self, image: Image, shape: Shape) -> Machine:
        """Boot a machine from scratch."""
        with self._blame():
            return await self._boot(image, shape, savable=False)

    async def restore(self, image: Image, shape: Shape) -> Machine:
        """Clone a machine from its base, which is made first if it is missing or does not load."""
        with self._blame():
            async with _blamed_on(image):
                had_base = self.has_base(image, shape)
                try:
                    return await self._restore(image, shape)
                except (VmFault, GuestLost, FileNotFoundError) as error:
                    if not had_base or isinstance(error, DiskFull):
                        raise
                    log.warning("base snapshot did not load", template=image.ref, cause=str(error))
                return await self._restore(image, shape)

    async def resume(
        self,
        snapshot: LocalSnapshot,
        *,
        disk_only: bool = False,
        fresh_identity: bool = False,
        connect: Connect | None = None,
    ) -> Machine:
        """Let a snapshot run on, or with `disk_only` boot this worker's kit on its image and disk.

        `connect` gets its network before the guest runs, so that no process meets a closed gateway.
        """
        manifest = snapshot.manifest
        disk_only = disk_only or not manifest.has_memory
        if not disk_only and manifest.host.compat != self.compat:
            raise SnapshotIncompatible(
                f"the snapshot was made on {manifest.host} (platform {manifest.host.compat}), and this host "
                f"has {self.platform} (platform {self.compat}); resume it with --disk-only to keep its files"
            )
        with self._blame():
            machine = await self._load(snapshot.share(disk_only=disk_only), disk_only, connect)
            async with _destroyed_on_failure(machine), _blamed_on(snapshot.image):
                if not fresh_identity:
                    machine.name = manifest.hostname
                if disk_only:
                    await machine.guest.ping()
                machine.guest.settle(machine.name if disk_only or fresh_identity else None)
                machine.spare_path = manifest.spare_path
                if disk_only and machine.spare_path:
                    await machine.guest.mount_spare(machine.spare_path)
                await machine.guest.ping()
                if disk_only:
                    with contextlib.suppress(GuestError):  # its files must open even so
                        await start_up(machine.guest, snapshot.image)
                        await renew(machine.guest, snapshot.image, "boot")
                elif fresh_identity:
                    await renew(machine.guest, snapshot.image, "fork")
            return machine

    async def _load(self, snapshot: LocalSnapshot, disk_only: bool, connect: Connect | None) -> Machine:
        """Start a VMM on a snapshot, whose pins become the machine's."""
        manifest, image, pins = snapshot.manifest, snapshot.image, snapshot.pins
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(pins.release)
            await in_thread(self._check_layers, snapshot)
            disk = {f"layer-{number}": snapshot.path(part) for number, part in enumerate(manifest.disk)}
            links = disk | ({INSERTED: snapshot.path(manifest.spare)} if manifest.spare else {})
            channel = memory = None
            if disk_only:
                links |= {KERNEL: self._kit.kernel, INITRAMFS: self._kit.initramfs}
            else:
                assert manifest.tools
                assert manifest.devices
                channel, memory = await snapshot.channel_state(), await snapshot.lay_out_memory()
                links[TOOLS] = snapshot.path(manifest.tools)
                links[f"{BASE}/{STATE}"] = snapshot.path(manifest.devices)
                links[f"{BASE}/{MEMORY}"] = pins.path(memory)
            spec, recorder = await stack.enter_async_context(self._place(image, manifest.shape, links, pins))
            spec = replace(spec, disk=tuple(disk), inserted=INSERTED in links)
            recorder.start_from(manifest, spec.disk, memory)
            if connect:
                await connect(spec.network)
            vm = await (self.driver.boot(spec, savable=False) if disk_only else self.driver.restore(spec))
            return Machine(vm, spec, image, channel, stack.pop_all().aclose, recorder)

    def _check_layers(self, snapshot: LocalSnapshot) -> None:
        for number, part in enumerate(snapshot.manifest.disk[1:], 1):
            if flaw := self.driver.layer_flaw(snapshot.path(part)):
                raise SnapshotDamaged(f"disk layer {number}", part.sha256, flaw)

    async def _boot(self, image: Image, shape: Shape, *, savable: bool) -> Machine:
        async with contextlib.AsyncExitStack() as stack:
            links = {KERNEL: self._kit.kernel, INITRAMFS: self._kit.initramfs}
            spec, recorder = await stack.enter_async_context(self._place(image, shape, links))
            await run_tool([system.program("mke2fs"), *_MKE2FS, DISK, f"{shape.disk}M"], spec.folder)
            vm = await self.driver.boot(spec, savable=savable)
            machine = Machine(vm, spec, image, None, stack.pop_all().aclose, recorder)
        async with _destroyed_on_failure(machine), _blamed_on(image):
            cgroups.scale_weight(machine.pid, _BOOT_WEIGHT)
            await machine.guest.ping()  # a time sent before the agent is up would be seconds late
            cgroups.scale_weight(machine.pid, 1 / _BOOT_WEIGHT)
            machine.guest.settle(None if savable else machine.name)
            await machine.guest.ping()
            await start_up(machine.guest, image)
            if not savable:
                await renew(machine.guest, image, "boot")
        return machine

    async def _restore(self, image: Image, shape: Shape) -> Machine:
        base = await self._bases.acquire(BaseKey.of(image, shape), partial(self._make_base, image, shape))
        try:
            return await self._clone(image, shape, base)
        except (VmFault, GuestLost, FileNotFoundError) as error:
            if not isinstance(error, DiskFull):
                self._bases.retire(base)
                await self._bases.trim()
            raise

    async def _clone(self, image: Image, shape: Shape, base: BaseSnapshot) -> Machine:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._bases.release, base)
            spec, recorder = await stack.enter_async_context(self._place(image, shape, {BASE: base.folder}))
            recorder.start_from_base()
            vm = await self.driver.restore(replace(spec, disk=(_BASE_DISK,)))
            machine = Machine(vm, spec, image, base.channel, stack.pop_all().aclose, recorder)
        async with _destroyed_on_failure(machine):
            machine.guest.settle(machine.name)
            await machine.guest.ping()
            await renew(machine.guest, image, "clone")
        return machine

    async def _make_base(self, image: Image, shape: Shape, target: Path) -> ChannelState:
        started = time.monotonic()
        await in_thread(_make_folder, target, {})
        machine = await self._boot(image, shape, savable=True)
        try:
            # What this reads from the drives is then in the memory that all clones share.
            await machine.prime()
            channel = await machine.save(target)
        finally:
            await machine.destroy()
        log.info(
            "base snapshot made",
            template=image.ref,
            shape=shape,
            seconds=round(time.monotonic() - started, 2),
        )
        return channel

    @contextlib.asynccontextmanager
    async def _place(
        self, image: Image, shape: Shape, links: Mapping[str, Path], pins: Pins | None = None
    ) -> AsyncIterator[tuple[VmSpec, Recorder]]:
        folder = self._folder / "vms" / secrets.token_hex(8)
        spec, pins = VmSpec(folder, shape, self._scale, jail=self.jail), pins or Pins(self.parts)
        recorder = Recorder(self.driver, spec, image, self._kit.digest, pins)
        self._in_use.add(folder)
        networks: list[GuestNetwork] = []
        try:
            await in_thread(_make_folder, folder, {TOOLS: self._kit.tools, IMAGE: image.path, **links})
            await in_thread(recorder.note, TOOLS, IMAGE)
            if not self.no_network:
                await in_thread(lambda: networks.append(GuestNetwork()))
            yield replace(spec, network=next(iter(networks), None)), recorder
        except VmFault as error:
            if is_full(self._folder):  # ask now, before the clean-up makes room
                raise DiskFull(self._folder) from error
            raise
        finally:
            pins.release()
            for network in networks:
                network.disconnect()
            await in_thread(_clear, folder, networks)
            self._in_use.remove(folder)

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        """No job has run yet, so even a guest's failure is the fleet's."""
        try:
            yield
        except (DiskFull, SnapshotDamaged):
            raise
        except (OSError, VmFault, GuestLost, GuestError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or is_full(self._folder):
                raise DiskFull(self._folder) from error
            fault = AccelFault if isinstance(error, AccelFault) else VmFault
            raise fault(f"a VM did not start: {error}") from error


@contextlib.asynccontextmanager
async def _destroyed_on_failure(machine: Machine) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await machine.destroy()
        raise


@contextlib.asynccontextmanager
async def _blamed_on(image: Image) -> AsyncIterator[None]:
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
