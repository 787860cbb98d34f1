"""Examine this host. Nothing here builds, installs or starts a fleet, apart from the embedded one's Redis."""

import asyncio
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from sandfleet import Client, HostError, NotFound, SandfleetError
from sandfleet.models.local import config
from sandfleet.models.spec.units import MIB, format_size
from sandfleet_store.runtime.settings import Settings
from sandfleet_store.verify.fleet import Verifier
from sandfleet_templates import stock, system
from sandfleet_templates.kit import cached_kit
from sandfleet_workers.host.accel import NO_EMULATION, try_kvm
from sandfleet_workers.vm.driver import Driver
from sandfleet_workers.vm.drivers import can_emulate, driver_for
from sandfleet_workers.vm.kvm import kvm_obstacle

from ..console.output import local_time
from ..embedded import control, layout
from .stored import open_existing

Status = Literal["ok", "note", "problem"]
CheckResult = tuple[Status, str]
_COMFORTABLE_DISK = 4096
_LOOK_FOR = 3.0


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


def _stored_data(settings: Settings) -> CheckResult:
    if settings.redis_url:
        try:
            return asyncio.run(_look_at_records(settings))
        except NotFound as error:  # as before the first server starts
            return "note", str(error)
    if config.setting("url"):
        return "note", "not checked from here; run `sandfleet verify` with a server's settings"
    if not layout.has_fleet(settings.home):
        return "ok", "none yet"
    if control.is_changing(settings.home):
        return "note", "not checked, as the fleet is starting, stopping or being backed up"
    with control.own_backends(settings.home) as own:
        return asyncio.run(_look_at_records(own))


async def _look_at_records(settings: Settings) -> CheckResult:
    """As much of `verify --quick` as a few seconds allow, and what `verify` last found."""
    async with open_existing(settings) as fleet:
        # The fault may be in this host's `store_url`, and a mark takes a pack out of the index for good.
        verifier, is_whole = Verifier(fleet, quick=True, marks=False), False
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_FOR * settings.deadline_scale):
                await verifier.run()
                is_whole = True
        verdicts = await fleet.ledger.backups.verdicts()
    if problems := verifier.problems:
        count, first = f"{'' if is_whole else 'at least '}{len(problems):,}", problems[0]
        return "problem", (
            f"{count} records have missing or damaged bytes, such as {first.kind} {first.name}; "
            "`sandfleet verify` lists them"
        )
    if bad := max((each for each in verdicts if each.problems), default=None):
        return "problem", (
            f"`sandfleet verify` found {bad.problems:,} records with missing or damaged bytes at "
            f"{local_time(bad.at)}; run it again once they are mended or removed"
        )
    if is_whole:
        return "ok", f"the objects of all {verifier.records:,} records exist; `sandfleet verify` reads them"
    return (
        "note",
        f"the objects of the first {verifier.records:,} records exist; `sandfleet verify` checks all",
    )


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
    yield "stored data", partial(_stored_data, settings)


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
