"""The floor: VMs straight from the driver, with no queue, HTTP, jail or storage."""

import itertools
import json
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from sandfleet_workers.jail.jail import LAYERS, Jail
from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.layout import BASE, BASE_MEMORY, DISK, IMAGE, STATE, TOOLS
from sandfleet_workers.vm.qemu import args
from tests.support import vms

TEMPLATE, SHAPE, COMMAND = "base", vms.USUAL, "true"


class Floor(NamedTuple):
    """Milliseconds."""

    vmm: float  # its folder and network are made, and it has loaded the snapshot
    agent: float  # the clock, entropy and name are set
    command: float
    kill: float  # until the VMM is gone. Removing its network takes longer, and is not counted.


class _Watched:
    """A driver that remembers its latest VM, and when that was loaded."""

    def __init__(self, driver):
        vars(self).update(vars(driver), _driver=driver)  # `MachineFactory` reads its fields with `vars`

    def __getattr__(self, name):
        return getattr(self._driver, name)

    async def restore(self, spec):
        self.vm = await self._driver.restore(spec)
        self.loaded = time.perf_counter()
        return self.vm


class Bare:
    def __init__(self, driver, kit, folder):
        self._driver = _Watched(replace(driver, jail=Jail(missing=dict.fromkeys(LAYERS, "left out"))))
        self._kit, self._folder = kit, folder
        self.machines = MachineFactory(self._driver, kit, folder, deadline_scale=vms.DEADLINE_SCALE)
        self.image = vms.stock(TEMPLATE)
        self.bases = folder / "bases"

    def restored(self):
        return vms.holding(self.machines.restore(self.image, SHAPE))

    async def job(self):
        async with self.restored() as machine:
            await vms.shell(machine, COMMAND)

    async def floor(self):
        """One at a time."""
        began = time.perf_counter()
        async with self.restored() as machine:
            marks = [began, self._driver.loaded, time.perf_counter()]
            await vms.shell(machine, COMMAND)
            marks.append(time.perf_counter())
            await self._driver.vm.kill()
            marks.append(time.perf_counter())
        return Floor(*((end - start) * 1000 for start, end in itertools.pairwise(marks)))

    def qemu_alone(self):
        """Milliseconds from starting QEMU until it has loaded the snapshot. No agent has to answer."""
        driver, folder = self._driver, self._lay_out()
        with ExitStack() as stack:
            (ours, control), (_, channel) = (map(stack.enter_context, socket.socketpair()) for _ in range(2))
            state = stack.enter_context(open(folder / BASE / STATE, "rb"))
            fds = [control.fileno(), channel.fileno(), state.fileno()]
            argv = [
                driver.program,
                *args.machine(
                    driver.accel, args.cpu(driver.accel, driver.cpu_model), SHAPE, args.TRANSLATED_CODE
                ),
                *args.disk([f"{BASE}/{DISK}"], {}),
                *args.restore(SHAPE, BASE_MEMORY),
                *args.control(control.fileno()),
                *args.devices(channel.fileno(), {}),
            ]
            if not driver.no_network:
                fds.append(stack.enter_context(closing(GuestNetwork())).tap)
                argv += args.nic(fds[-1])
            argv += args.balloon()  # its guest never runs, and so frees nothing
            address = f"file:{BASE}/{STATE}" if driver.release >= (8, 2) else f"fd:{state.fileno()}"
            began = time.perf_counter()
            process = stack.enter_context(subprocess.Popen(argv, cwd=folder, pass_fds=fds))
            stack.callback(process.kill)
            control.close()
            _load(ours, address)
            return (time.perf_counter() - began) * 1000

    def _lay_out(self):
        folder = self._folder / "qemu-alone"
        if not folder.exists():
            folder.mkdir()
            [base] = self.bases.iterdir()
            for name, target in {BASE: base, TOOLS: self._kit.tools, IMAGE: self.image.path}.items():
                (folder / name).symlink_to(target)
            blank = ["qemu-img", "create", "-q", "-f", "qcow2", args.OVERLAY, f"{SHAPE.disk}M"]
            subprocess.run(blank, cwd=folder, check=True)
        return folder


def _load(control, address):
    commands = {
        "qmp_capabilities": {},
        "migrate-set-capabilities": {"capabilities": [{"capability": "events", "state": True}]},
        "migrate-incoming": {"uri": address},
    }
    control.settimeout(60)
    for command, arguments in commands.items():
        control.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
    with control.makefile() as lines:
        if not any(json.loads(line).get("data") == {"status": "completed"} for line in lines):
            raise RuntimeError("QEMU ended before it had loaded the snapshot")
