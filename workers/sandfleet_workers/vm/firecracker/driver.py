"""Starts VMs in the operator's Firecracker."""

import hashlib
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self

from sandfleet.errors import HostError
from sandfleet_store.runtime.aio import in_bulk_thread, in_thread
from sandfleet_templates import system
from sandfleet_workers.jail.jail import Jail, open_jail
from sandfleet_workers.network.namespace import network_obstacle
from sandfleet_workers.vm.driver import Accel, Driver, Vm, VmSpec, killed_on_failure
from sandfleet_workers.vm.firecracker import programs
from sandfleet_workers.vm.firecracker.disk import RawDisk, make_hole
from sandfleet_workers.vm.firecracker.process import FirecrackerProcess
from sandfleet_workers.vm.firecracker.programs import Program
from sandfleet_workers.vm.firecracker.requests import BLANK, CONSOLE, MAX_CPUS, ApiRequest
from sandfleet_workers.vm.firecracker.vm import FirecrackerVm
from sandfleet_workers.vm.layout import DISK, VOLUMES
from sandfleet_workers.vm.process.child import JailedStart
from sandfleet_workers.vm.spare import SPARE_SIZE

_DEVICES = 1  # raise it with any change to the devices that a guest gets
_CPU = re.compile(r"^(?:vendor_id|cpu family|model|flags)\s*:.*", re.MULTILINE)


class FirecrackerDriver(Driver):
    @classmethod
    async def open(
        cls, accel: Accel, cpu_model: str | None, first_user: int, program: Path | None, jailer: Path | None
    ) -> Self:
        if accel != "kvm":
            raise HostError("Firecracker needs KVM, and cannot emulate. Use `--vmm qemu` with `--accel tcg`.")
        if cpu_model not in (None, "host"):
            raise HostError(
                f"Firecracker's guests get the host's CPU, and cannot have the model {cpu_model!r}. "
                "Unset SANDFLEET_CPU_MODEL, or use `--vmm qemu`."
            )
        system.program("mke2fs")
        firecracker = await in_thread(programs.find_firecracker, program)
        jail = await in_thread(_open_jail, firecracker, jailer, first_user)
        no_network = await in_thread(network_obstacle)
        if not (no_network or jail.usable):
            no_network = "Firecracker enters its guest's network only in the jail; mend the jail"
        # Firecracker promises a snapshot only to the CPU model and the host kernel that made it.
        cpu = _CPU.findall((await in_thread(Path("/proc/cpuinfo").read_text)).partition("\n\n")[0])
        needs = ("firecracker", firecracker.version, cpu, os.uname().release.split(".")[:2], not no_network)
        compat = hashlib.sha256(repr((needs, _DEVICES)).encode()).hexdigest()[:16]
        fingerprint = hashlib.sha256(repr((compat, [each.value for each in ApiRequest])).encode()).hexdigest()
        return cls(
            "firecracker", *firecracker, "kvm", "host", MAX_CPUS, fingerprint, compat, no_network, jail
        )

    async def boot(self, spec: VmSpec, *, savable: bool) -> Vm:
        return await self._start(spec, FirecrackerVm.boot)

    async def restore(self, spec: VmSpec) -> Vm:
        return await self._start(spec, FirecrackerVm.restore)

    async def _start(self, spec: VmSpec, launch: Callable[[FirecrackerVm], Awaitable[None]]) -> Vm:
        disk = RawDisk(spec)
        await in_bulk_thread(disk.lay_out)
        await in_thread(make_hole, spec.folder / BLANK, SPARE_SIZE)
        if spec.spare:
            await spec.spare.write_to(spec.folder / VOLUMES)
        process = await FirecrackerProcess.start(spec, self.program, JailedStart.of(spec, DISK, CONSOLE))
        try:
            vm = FirecrackerVm(spec, process, disk)
        except OSError:  # out of descriptors
            await process.kill()
            raise
        return await killed_on_failure(vm, launch(vm))


def _open_jail(firecracker: Program, setting: Path | None, first_user: int) -> Jail:
    try:
        jailer = programs.find_jailer(setting, firecracker)
    except HostError as error:
        return Jail.absent(str(error))
    return open_jail([firecracker.path, "--version"], first_user, jailer.path)
