"""Finds out whether KVM really runs guests here. /dev/kvm can open and make VMs, and still not do that."""

import asyncio
import contextlib
import fcntl
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sandfleet_store.runtime.aio import in_thread
from sandfleet_templates.models import Image, Kit
from sandfleet_workers.vm.driver import AccelFault, Driver, Shape, VmFault
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.factory import MachineFactory

DEVICE = Path("/dev/kvm")
CPUINFO = Path("/proc/cpuinfo")

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_DEADLINE = 10.0


@dataclass(frozen=True)
class KvmProbe:
    usable: bool
    reason: str


class _SavedProbe(BaseModel):
    key: str
    answer: KvmProbe


async def probe_kvm(
    kit: Kit, cache: Path, *, deadline_scale: float = 1.0, driver: Driver | None = None
) -> KvmProbe:
    """Only a boot's clear outcome is cached. A timeout or a full disk is tried again next time."""
    if reason := await in_thread(kvm_obstacle):
        return KvmProbe(False, reason)
    driver = driver or await open_driver(accel="kvm")
    file = (folder := cache / f"kvm-{os.getuid()}") / "answer.json"
    try:
        async with _locked(folder):
            key = f"1 {_BOOT_ID.read_text().strip()} {driver.vmm} {driver.version}"
            if answer := await in_thread(_read_answer, file, key):
                return answer
            answer = await _try_boot(driver, kit, folder, deadline_scale)
            with contextlib.suppress(OSError):
                await in_thread(file.write_text, _SavedProbe(key=key, answer=answer).model_dump_json())
            return answer
    except TimeoutError:
        return KvmProbe(False, f"a guest did not boot on KVM within {_DEADLINE * deadline_scale:g} s")
    except (VmFault, OSError) as error:
        return KvmProbe(False, f"KVM could not be tried: {error}")


def kvm_obstacle() -> str | None:
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except FileNotFoundError:
        return f"{DEVICE} does not exist; enable virtualisation in the firmware, or nesting for this VM"
    except PermissionError:
        return f"this user may not open {DEVICE}; add it to the group kvm, and log in again"
    except OSError as error:
        return f"{DEVICE} does not open: {error.strerror}"
    if not re.search(r"^flags\s*:.*\b(vmx|svm)\b", CPUINFO.read_text(), re.MULTILINE):
        return f"{DEVICE} exists, but the CPU has neither vmx nor svm, so it cannot run a stock kernel"
    return None


def _read_answer(file: Path, key: str) -> KvmProbe | None:
    try:
        record = _SavedProbe.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
    return record.answer if record.key == key else None


async def _try_boot(driver: Driver, kit: Kit, folder: Path, deadline_scale: float) -> KvmProbe:
    machines = MachineFactory(driver, kit, folder, deadline_scale=deadline_scale)
    await machines.sweep()
    try:
        async with asyncio.timeout(_DEADLINE * deadline_scale):
            # Any root filesystem will do, and the tools disk is one.
            machine = await machines.boot(Image("probe", 1, kit.digest, kit.tools), Shape(1, 128, 64))
    except AccelFault as error:
        return KvmProbe(False, str(error))
    await machine.destroy()
    return KvmProbe(True, "a guest booted on KVM")


@contextlib.asynccontextmanager
async def _locked(folder: Path) -> AsyncIterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.1)
        yield
