"""Starts VMs in QEMU."""

import difflib
import hashlib
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sandfleet.errors import HostError
from sandfleet_store.runtime.aio import in_thread
from sandfleet_templates import system
from sandfleet_workers.jail.jail import name_of, open_jail
from sandfleet_workers.network.namespace import network_obstacle
from sandfleet_workers.vm.driver import Accel, Driver, Shape, Vm, VmFault, VmSpec, killed_on_failure
from sandfleet_workers.vm.layout import BASE_MEMORY, BASE_STATE, DISK, MEMORY
from sandfleet_workers.vm.process.child import ChildProcess, JailedStart
from sandfleet_workers.vm.qemu import args, disk
from sandfleet_workers.vm.qemu.args import OVERLAY
from sandfleet_workers.vm.qemu.qmp import Qmp
from sandfleet_workers.vm.qemu.vm import QemuVm

_MAX_CPUS = 255
_OLDEST = (7, 2)
_FILE_ADDRESSES = (8, 2)  # earlier versions load a file only by descriptor, later ones deprecate that


@dataclass(frozen=True)
class QemuDriver(Driver):
    release: tuple[int, int, int]
    command_line: str

    has_lazy_drives = True

    @classmethod
    async def open(cls, accel: Accel, cpu_model: str | None, first_user: int) -> Self:
        program = system.program("qemu-system-x86_64")
        for tool in ("qemu-img", "mke2fs"):
            system.program(tool)
        build, commands, models = await _query_features(program)
        release = (build["qemu"]["major"], build["qemu"]["minor"], build["qemu"]["micro"])
        if release < _OLDEST or "xen-save-devices-state" not in commands:
            raise HostError(
                f"{program} cannot save snapshots as Sandfleet needs. Install the package "
                "qemu-system-x86 of Debian or Ubuntu, in version 7.2 or later."
            )
        cpu_model = cpu_model or ("host" if accel == "kvm" else "max")
        _check_model(cpu_model, models if accel == "kvm" else models - {"host"})
        cpuinfo = await in_thread(Path("/proc/cpuinfo").read_text)
        command_line = args.kernel_command_line(accel, cpuinfo)
        # With KVM, these two models stand for whatever CPU the host has today.
        own_cpu = accel == "kvm" and cpu_model.partition(",")[0] in ("host", "max")
        flags = re.findall(r"^flags.*", cpuinfo, re.MULTILINE)[:1] if own_cpu else []
        layout = args.machine(accel, cpu_model, Shape(1, 1, 1)) + args.devices(0, {})
        if not (no_network := await in_thread(network_obstacle)):
            layout += args.nic(0)
        booted = (build, command_line, flags, layout, args.cpu(accel, cpu_model), args.balloon())
        fingerprint = hashlib.sha256(repr(booted).encode()).hexdigest()
        # A running guest no longer needs its kernel's command line, and needs nesting only if it uses it.
        compat = hashlib.sha256(repr((release, flags, layout)).encode()).hexdigest()[:16]
        jail = await in_thread(open_jail, [program, "-version"], first_user)
        version = ".".join(map(str, release))
        common = (program, version, accel, cpu_model, _MAX_CPUS, fingerprint, compat, no_network, jail)
        return cls("qemu", *common, release, command_line)

    async def boot(self, spec: VmSpec, *, savable: bool) -> Vm:
        if spec.disk:
            await disk.make_blank(spec, OVERLAY)
        argv = self._argv(spec) + args.boot(spec.shape, self.command_line, savable=savable)
        writable = [OVERLAY if spec.disk else DISK, *([MEMORY] if savable else [])]
        vm = await QemuVm.start(spec, argv, JailedStart.of(spec, *writable, kvm=self.accel == "kvm"))
        return await killed_on_failure(vm, vm.started())

    async def restore(self, spec: VmSpec) -> Vm:
        await disk.make_blank(spec, OVERLAY)
        argv = self._argv(spec) + args.restore(spec.shape)
        jailed = JailedStart.of(spec, OVERLAY, kvm=self.accel == "kvm", opened_read_only=BASE_MEMORY)
        if self.release >= _FILE_ADDRESSES:
            vm, address = await QemuVm.start(spec, argv, jailed), f"file:{BASE_STATE}"
        else:
            with open(spec.folder / BASE_STATE, "rb") as state:
                vm = await QemuVm.start(spec, argv, jailed, (state.fileno(),))
                address = f"fd:{state.fileno()}"
        return await killed_on_failure(vm, vm.load(address))

    def _argv(self, spec: VmSpec) -> list[str]:
        name = ("-name", name_of(spec.folder))
        machine = args.machine(
            self.accel, args.cpu(self.accel, self.cpu_model), spec.shape, args.TRANSLATED_CODE
        )
        return [self.program, *name, *machine, *args.NO_PAGE_MERGING]


async def _query_features(program: str) -> tuple[dict[str, Any], set[str], set[str]]:
    """Ask QEMU for its version, its commands and its CPU models."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        argv = [program, "-M", "none", "-accel", "tcg", *args.control(theirs.fileno())]
        try:
            child = await ChildProcess.start(argv, Path("/"), [theirs.fileno()])
        except OSError as error:
            raise HostError(f"Cannot run {program}: {error.strerror}. Install it again.") from error
        theirs.close()
        qmp = Qmp(ours, lambda name, data: None, deadline_scale=1)
        try:
            build = await qmp.call("query-version")
            commands = {command["name"] for command in await qmp.call("query-commands")}
            return build, commands, {model["name"] for model in await qmp.call("query-cpu-definitions")}
        except VmFault as error:
            await child.kill()
            raise HostError(f"{program} does not work: {child.errors or error}. Install it again.") from error
        finally:
            qmp.close()
            await child.kill()


def _check_model(cpu_model: str, models: set[str]) -> None:
    name = cpu_model.partition(",")[0]  # features may follow, as in `EPYC,+svm`
    if name not in models:
        nearest = difflib.get_close_matches(name, models, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise HostError(
            f"QEMU has no CPU model {name!r} for this accelerator.{hint} "
            "`qemu-system-x86_64 -cpu help` lists the models."
        )
