"""Real VMs for tests of the VM layer."""

import contextlib
import io
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

from sandfleet.models.local.config import cache
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.stock import ensure_stock
from sandfleet_workers.guest import Exit, GuestContext
from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.kvm import probe_kvm
from tests.support import firecracker

SMALL = Shape(cpus=1, memory=128, disk=64)
USUAL = Shape(cpus=1, memory=512, disk=4096)
ROOT = GuestContext("/workspace", "root")
ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"}
DEADLINE_SCALE = float(os.environ.get("SANDFLEET_DEADLINE_SCALE", "1"))


@dataclass
class Outcome:
    stdout: bytes
    stderr: bytes
    exit: Exit


def stock(name, version=None):
    return ensure_stock(name, cache(), version=version)


async def open_machines(folder, vmm="qemu", accel=None, **options):
    """By default on KVM where it works, else emulated."""
    kit = ensure_kit(cache())
    accel = accel or (
        "kvm" if (await probe_kvm(kit, cache(), deadline_scale=DEADLINE_SCALE)).usable else "tcg"
    )
    driver = await open_driver(vmm, accel=accel, **firecracker.settings())
    return MachineFactory(driver, kit, folder, **{"deadline_scale": DEADLINE_SCALE, **options})


@contextlib.asynccontextmanager
async def holding(start):
    machine = await start
    try:
        yield machine
    finally:
        await machine.destroy()


async def spawn(machine, command, *, context=ROOT, env=ENV, pids=1024, stdin=None):
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    return await machine.guest.spawn(context, argv, env=env, pids=pids, stdin=stdin)


async def finish(process):
    streams = {1: bytearray(), 2: bytearray()}
    async for stream, data in process.output():
        streams[stream] += data
    return Outcome(bytes(streams[1]), bytes(streams[2]), await process.wait())


async def run(machine, command, **options):
    return await finish(await spawn(machine, command, **options))


async def shell(machine, command, **options):
    """The output of a command that must succeed."""
    outcome = await run(machine, command, **options)
    assert outcome.exit == Exit(0), outcome
    return outcome.stdout.decode().strip()


async def started(machine, command, **options):
    """A process that has got as far as `command`."""
    process = await spawn(machine, f"echo; {command}", **options)
    await anext(process.output())
    return process


async def chunks(*parts):
    for part in parts:
        yield part


def archive(*members, format=tarfile.PAX_FORMAT):
    """A tar file of (name, content, attributes)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for name, content, attributes in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            for key, value in attributes.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
