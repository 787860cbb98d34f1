"""Every request that Sandfleet makes of Firecracker.

The API's client sends nothing but members of `ApiRequest`, and only bounded numbers vary in them. So a test
can hold all that is ever sent against Firecracker's description of its API.
"""

import json
from dataclasses import dataclass
from enum import Enum, unique

from sandfleet_templates.agent.boot.network import GUEST_MAC
from sandfleet_workers.jail.spawner_main import OWN_FOLDER
from sandfleet_workers.network.namespace import TAP
from sandfleet_workers.vm.layout import (
    BASE,
    DISK,
    IMAGE,
    INITRAMFS,
    INSERTED,
    KERNEL,
    MEMORY,
    STATE,
    TOOLS,
    VOLUMES,
)

MAX_CPUS = 32
MAX_RATE = 1 << 40

# More files in a VM's folder.
BLANK = "blank"  # what the spare drive shows until something is inserted
CONSOLE = "console"
NO_MEMORY = "nowhere/memory"  # which cannot be made
# These two are where Firecracker runs, which in a jail is not that folder.
API_SOCKET, VSOCK_SOCKET = "api.sock", "vsock.sock"

_SPARE = "spare"
_COMMAND_LINE = (
    "console=ttyS0 loglevel=1 panic=-1 reboot=k cryptomgr.notests i8042.noaux i8042.nomux i8042.dumbkbd "
    # The guest's clock runs on through a pause, which it would take for a hang.
    "nosoftlockup rcupdate.rcu_cpu_stall_suppress=1"
)


@dataclass(frozen=True)
class Number:
    """Stands in a body for a value that is given when the request is sent."""

    name: str
    least: int
    most: int


_Parts = tuple[str, str, dict[str, object]]


def _own(name: str) -> str:
    """A snapshot keeps these paths, so they are the same for every VM, jailed or not."""
    return f"{OWN_FOLDER}/{name}"


def _drive(name: str, file: str) -> _Parts:
    access = {"is_root_device": False, "is_read_only": name != DISK}
    # Any VM may become a sandbox, whose synced files must outlive a crash of the host.
    engine = {"cache_type": "Writeback" if name == DISK else "Unsafe", "io_engine": "Sync"}
    return "PUT", f"/drives/{name}", {"drive_id": name, "path_on_host": _own(file), **access, **engine}


def _throttle(name: str) -> _Parts:
    bucket = {"size": Number("rate", 0, MAX_RATE), "refill_time": 1000}  # a size of 0 lifts the limit
    return "PATCH", f"/drives/{name}", {"drive_id": name, "rate_limiter": {"bandwidth": bucket}}


def _snapshot(memory: str) -> _Parts:
    body = {"snapshot_type": "Full", "snapshot_path": _own(STATE), "mem_file_path": _own(memory)}
    return "PUT", "/snapshot/create", {**body}


def _without(leaf: str, bit: int) -> dict[str, object]:
    """Clears one bit of ECX in a leaf of CPUID."""
    bitmap = "0b" + "x" * (31 - bit) + "0" + "x" * bit
    return {"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": bitmap}]}


@unique
class ApiRequest(Enum):
    DESCRIBE = "GET", "/", None
    SET_CONSOLE = (
        "PUT",
        "/serial",
        {"serial_out_path": _own(CONSOLE), "rate_limiter": {"size": 1 << 16, "refill_time": 1000}},
    )
    SET_MACHINE = (
        "PUT",
        "/machine-config",
        {"vcpu_count": Number("cpus", 1, MAX_CPUS), "mem_size_mib": Number("memory", 1, 1 << 30)},
    )
    # VMX and SVM, which Firecracker otherwise passes on from a host that allows nested virtualisation.
    HIDE_NESTING = "PUT", "/cpu-config", {"cpuid_modifiers": [_without("0x1", 5), _without("0x80000001", 2)]}
    SET_KERNEL = (
        "PUT",
        "/boot-source",
        {"kernel_image_path": _own(KERNEL), "initrd_path": _own(INITRAMFS), "boot_args": _COMMAND_LINE},
    )
    ADD_TOOLS = _drive(TOOLS, TOOLS)
    ADD_IMAGE = _drive(IMAGE, IMAGE)
    ADD_DISK = _drive(DISK, DISK)
    ADD_BLANK_SPARE = _drive(_SPARE, BLANK)
    ADD_INSERTED_SPARE = _drive(_SPARE, INSERTED)
    ADD_VOLUMES_SPARE = _drive(_SPARE, VOLUMES)
    ADD_VSOCK = "PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK_SOCKET}
    ADD_NIC = (
        "PUT",
        "/network-interfaces/nic",
        {"iface_id": "nic", "host_dev_name": TAP, "guest_mac": GUEST_MAC},
    )
    START = "PUT", "/actions", {"action_type": "InstanceStart"}
    LOAD = (
        "PUT",
        "/snapshot/load",
        {
            "snapshot_path": _own(f"{BASE}/{STATE}"),
            "mem_backend": {"backend_type": "File", "backend_path": _own(f"{BASE}/{MEMORY}")},
            "resume_vm": False,
        },
    )
    PAUSE = "PATCH", "/vm", {"state": "Paused"}
    RESUME = "PATCH", "/vm", {"state": "Resumed"}
    INSERT_SPARE = "PATCH", f"/drives/{_SPARE}", {"drive_id": _SPARE, "path_on_host": _own(INSERTED)}
    SHOW_VOLUMES = "PATCH", f"/drives/{_SPARE}", {"drive_id": _SPARE, "path_on_host": _own(VOLUMES)}
    # Loading a snapshot takes the size from the file too, but only this interrupts the guest.
    REOPEN_DISK = "PATCH", f"/drives/{DISK}", {"drive_id": DISK, "path_on_host": _own(DISK)}
    THROTTLE_DISK = _throttle(DISK)
    THROTTLE_SPARE = _throttle(_SPARE)
    SAVE_ALL = _snapshot(MEMORY)
    SAVE_DEVICES = _snapshot(NO_MEMORY)

    def encode(self, **numbers: int) -> bytes:
        """As it goes on the wire. Raise ValueError for a number that is out of its bounds."""

        def fill(number: Number) -> int:
            if not number.least <= (value := numbers[number.name]) <= number.most:
                raise ValueError(f"it takes {number.name} from {number.least} to {number.most}, not {value}")
            return value

        method, path, body = self.value
        content = json.dumps(body, default=fill).encode() if body else b""
        headers = f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n" if body else ""
        return f"{method} {path} HTTP/1.1\r\nHost: firecracker\r\n{headers}\r\n".encode() + content
