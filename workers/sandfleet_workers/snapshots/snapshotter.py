"""Where a worker captures its machines, and resumes snapshots as new ones."""

from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import cast

from sandfleet_templates.models import LazyDrive
from sandfleet_workers.guest import GuestError
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.snapshots.builder import SnapshotBuilder
from sandfleet_workers.snapshots.errors import SnapshotIncompatible
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.snapshots.manifest import SnapshotHost
from sandfleet_workers.snapshots.recorder import Recorder
from sandfleet_workers.vm.factory import Connect, MachineFactory, blamed_on, booted, destroyed_on_failure
from sandfleet_workers.vm.layout import BASE_MEMORY, BASE_STATE, INSERTED, TOOLS, VOLUMES
from sandfleet_workers.vm.machine import Machine
from sandfleet_workers.vm.spare import SpareDrive
from sandfleet_workers.vm.startup import renew, start_up


class Snapshotter:
    """Make only one for `machines`, as it owns the parts in their folder."""

    def __init__(self, machines: MachineFactory, parts: PartCache | None = None) -> None:
        self.parts = parts or PartCache(machines.folder / "parts", machines.space)
        self._machines, self.host = machines, SnapshotHost.model_validate(machines.driver)
        self._recorders: dict[Machine, Recorder] = {}

    def recorder(self, machine: Machine, tenant: str) -> Recorder:
        """The same one each time, since a capture builds on the machine's earlier snapshots."""
        if machine not in self._recorders:
            builder = SnapshotBuilder(machine, self.host, self._machines.kit.digest, Pins(self.parts, tenant))
            if not machine.alive:  # it refuses every capture, and its resources may be released already
                return Recorder(machine, builder)
            self._register(machine, builder)
        return self._recorders[machine]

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
        if not disk_only and manifest.host.compat != self.host.compat:
            raise SnapshotIncompatible(
                f"the snapshot was made on {manifest.host} (platform {manifest.host.compat}), and this host "
                f"has {self.host} (platform {self.host.compat}); "
                "resume it with --disk-only to keep its files"
            )

        async def launch() -> Machine:
            return await self._launch(snapshot.share(disk_only=disk_only), disk_only, connect)

        with self._machines.as_start_fault():
            machine = await (booted(launch) if disk_only else launch())
            async with destroyed_on_failure(machine), blamed_on(machine.image):
                machine.guest.release_commands()
                if not fresh_identity:
                    machine.name = manifest.hostname
                machine.guest.settle(machine.name if disk_only or fresh_identity else None)
                machine.spare_path = manifest.spare_path
                if disk_only:
                    with suppress(GuestError):  # as on a full disk
                        await machine.guest.remount_volumes()
                if disk_only and machine.spare_path:
                    await machine.guest.mount_spare(machine.spare_path)
                await machine.guest.ping()
                if disk_only:
                    with suppress(GuestError):  # its files must open even so
                        await start_up(machine.guest, machine.image)
                        await renew(machine.guest, machine.image, "boot")
                elif fresh_identity:
                    await renew(machine.guest, machine.image, "fork")
        return machine

    async def _launch(self, snapshot: LocalSnapshot, disk_only: bool, connect: Connect | None) -> Machine:
        """Start a VMM on a snapshot, whose pins become the machine's."""
        manifest, pins = snapshot.manifest, snapshot.pins
        async with AsyncExitStack() as stack:
            stack.callback(pins.release)
            await snapshot.check_layers()
            disk = {f"layer-{number}": snapshot.source(part) for number, part in enumerate(manifest.disk)}
            inputs = snapshot.path(manifest.spare) if manifest.spare else None
            links: dict[str, Path | LazyDrive] = {**disk, **({INSERTED: inputs} if inputs else {})}
            if manifest.volumes:
                volumes = {at: cast(LazyFile, snapshot.source(part)) for at, part in manifest.volumes.items()}
                links[VOLUMES] = SpareDrive(inputs, volumes)
            channel = memory = None
            if not disk_only:
                assert manifest.tools
                assert manifest.devices
                channel, memory = await snapshot.channel_state(), await snapshot.lay_out_memory()
                links[TOOLS] = snapshot.path(manifest.tools)
                links[BASE_STATE] = snapshot.path(manifest.devices)
                links[BASE_MEMORY] = pins.path(memory)
            machine = await self._machines.launch(
                snapshot.image, manifest.shape, stack, links, list(disk), channel, connect=connect
            )
        builder = SnapshotBuilder(machine, self.host, self._machines.kit.digest, pins)
        builder.start_from(manifest, memory)
        self._register(machine, builder)
        return machine

    def _register(self, machine: Machine, builder: SnapshotBuilder) -> None:
        recorder = self._recorders[machine] = Recorder(machine, builder)
        machine.resources.callback(self._recorders.pop, machine)
        machine.resources.push_async_callback(recorder.close)
