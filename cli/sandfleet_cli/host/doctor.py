"""Examine this host. Nothing here builds, installs or starts a fleet."""

import asyncio
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from sandfleet import Client, HostError, SandfleetError
from sandfleet.models.local import config
from sandfleet.models.units import MIB, format_size
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import stock, system
from sandfleet_templates.kit import cached_kit
from sandfleet_workers.host.accel import NO_EMULATION, try_kvm
from sandfleet_workers.vm.driver import Driver
from sandfleet_workers.vm.drivers import can_emulate, driver_for
from sandfleet_workers.vm.kvm import kvm_obstacle

from ..embedded import layout

Status = Literal["ok", "note", "problem"]
CheckResult = tuple[Status, str]
_COMFORTABLE_DISK = 4096


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str


def check_platform() -> CheckResult:
    found = f"{platform.system()} on {platform.machine()}"
    if found != "Linux on x86_64":
        raise HostError(
            f"guests need Linux on x86_64, and this is {found}; set SANDFLEET_URL to use a server"
        )
    return "ok", found


def check_packages() -> CheckResult:
    if missing := system.missing_packages():
        raise HostError(f"system packages are missing: {' '.join(missing)}; `sandfleet setup` installs them")
    return "ok", "all are installed"


def _skopeo() -> CheckResult:
    if found := shutil.which("skopeo", path=system.search_path()):
        return "ok", found
    return "note", "missing, so images cannot be pulled from a registry; install the system package skopeo"


def check_folder(folder: Path) -> CheckResult:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise HostError(f"cannot use {folder}: {nearest} is not a folder that you can write to")
    layout.check_free_space(folder)
    free = shutil.disk_usage(nearest).free // MIB
    return "ok" if free >= _COMFORTABLE_DISK else "note", f"{folder}, with {format_size(free)} free"


def _driver(settings: Settings) -> Driver:
    return asyncio.run(driver_for(settings, settings.accel or ("tcg" if can_emulate(settings) else "kvm")))


def _jail(driver: Driver) -> CheckResult:
    if shortfall := driver.jail.shortfall:
        return "note", f"{shortfall}. A fleet's worker would need --without-jail"
    assert driver.jail.cgroups
    return "ok", f"{', '.join(driver.jail.layers)} v{driver.jail.cgroups.version}"


def _network(driver: Driver) -> CheckResult:
    if driver.no_network:
        return "note", f"jobs with `network` are refused: {driver.no_network}"
    return "ok", "each guest gets a namespace and a gateway of its own"


def _vmm(settings: Settings, driver: Driver) -> CheckResult:
    pinned = f", guest CPU pinned to {driver.cpu_model}" if settings.cpu_model else ""
    return "ok", f"{driver.vmm} {driver.version}{pinned}"


def _kvm(settings: Settings) -> CheckResult:
    if not (reason := kvm_obstacle()):
        if not (kit := cached_kit(settings.cache)):
            return "note", "looks usable; a boot will prove it once this host has a guest kit"
        probe = asyncio.run(try_kvm(settings, kit))
        if probe.usable:
            return "ok", probe.reason
        reason = probe.reason
    if not can_emulate(settings):
        return "problem", f"unusable: {reason}. {NO_EMULATION}"
    if settings.accel == "kvm":
        return "problem", f"unusable: {reason}"
    return "note", f"unusable: {reason}. The embedded fleet emulates, which is not a security boundary"


def _built(found: object) -> CheckResult:
    return ("ok", "built") if found else ("note", "will be fetched from the fleet, or built, on first use")


def _fleet(home: Path) -> CheckResult:
    if url := config.setting("url"):
        workers = Client(patience=0).status().workers
        return "ok" if workers else "note", f"{url} answers; workers ready: {workers}"
    return "ok", "embedded, up" if layout.ask(home, "/v1/status") else "embedded, starts on demand"


def _checks(settings: Settings) -> Iterator[tuple[str, Callable[[], CheckResult]]]:
    yield "platform", check_platform
    yield "packages", check_packages
    yield "skopeo", _skopeo
    opened: list[Driver] = []

    def vmm() -> CheckResult:
        opened.append(_driver(settings))
        return _vmm(settings, opened[0])

    yield "vmm", vmm
    for driver in opened:
        yield "jail", partial(_jail, driver)
        yield "network", partial(_network, driver)
    yield "kvm", partial(_kvm, settings)
    yield "home", partial(check_folder, settings.home)
    yield "cache", partial(check_folder, settings.cache)
    yield "guest kit", lambda: _built(cached_kit(settings.cache))
    for name in stock.STOCK:
        yield f"template {name}", partial(lambda name: _built(stock.cached_stock(name, settings.cache)), name)
    yield "fleet", partial(_fleet, settings.home)


def examine() -> list[Finding]:
    try:
        settings = Settings.load()
    except SandfleetError as error:
        return [Finding("settings", "problem", str(error))]
    findings = [Finding("settings", "ok", str(config.config_file() or "no file"))]
    for name, check in _checks(settings):
        try:
            findings.append(Finding(name, *check()))
        except (SandfleetError, OSError) as error:
            findings.append(Finding(name, "problem", str(error)))
    return findings
