"""`setup` and `doctor`."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

import typer

from sandfleet import HostError

from ..console.output import Json, notice, print_json, print_table, report
from ..installation import require_whole_product

commands = typer.Typer()

A = TypeVar("A")
B = TypeVar("B")


@commands.command(epilog="Example: sandfleet setup --yes")
def setup(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Install system packages without asking.")] = False,
    json: Json = False,
) -> None:
    """Prepare this host. Installs system packages, and builds the guest kit and the default template."""
    require_whole_product("`sandfleet setup`")
    from sandfleet_store.runtime.settings import Settings
    from sandfleet_templates import stock, system
    from sandfleet_templates.kit import ensure_kit

    from .doctor import check_platform

    settings = Settings.load()
    check_platform()
    if missing := system.missing_packages():
        _install(missing, yes)
    index = settings.pypi_url.get_secret_value() if settings.pypi_url else None
    kit, image = _run_both(
        partial(ensure_kit, settings.cache, mirror=settings.mirror, progress=notice),
        partial(
            stock.ensure_stock, "code", settings.cache, mirror=settings.mirror, index=index, progress=notice
        ),
    )
    notice("ready; try: sandfleet run -- python3 -c 'print(6 * 7)'")
    made = {"installed": missing, "kit": kit.digest, "template": image.ref, "cache": str(settings.cache)}
    report(made, None, json)


def _run_both(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """A build keeps about one core busy. If one fails, the other still ends and cleans up."""
    from sandfleet_store.runtime.aio import in_own_thread

    async def run() -> tuple[A, B]:
        one, other = in_own_thread(first), in_own_thread(second)
        await asyncio.gather(one, other, return_exceptions=True)
        return one.result(), other.result()

    return asyncio.run(run())


def _install(packages: list[str], yes: bool) -> None:
    names = " ".join(packages)
    if not shutil.which("apt-get"):
        raise HostError(
            f"this host has no apt-get; install its equivalents of these Debian packages: {names}"
        )
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    if sudo and not shutil.which("sudo"):
        raise HostError(f"system packages are missing; as root, run: apt-get install {names}")
    if not yes and not (sys.stdin.isatty() and typer.confirm(f"Install {names}?", default=True, err=True)):
        raise HostError(f"system packages are missing: {names}; `sandfleet setup --yes` installs them")
    notice(f"installing {names}")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-o", "DPkg::Lock::Timeout=300"]
    # One dead third-party source fails the update, while the lists that matter are fine.
    subprocess.run([*apt, "update"], stdout=sys.stderr, check=False)
    install = [*apt, "install", "-y", "--no-install-recommends", *packages]
    if subprocess.run(install, stdout=sys.stderr, check=False).returncode:
        raise HostError(f"apt-get could not install {names}; its message is above")


@commands.command(epilog="Example: sandfleet doctor")
def doctor(json: Json = False) -> int:
    """Show what works on this host, and how to mend the rest. Exits 1 if jobs cannot run."""
    require_whole_product("`sandfleet doctor`")
    from .doctor import examine

    findings = examine()
    ok = all(finding.status != "problem" for finding in findings)
    if json:
        print_json({"ok": ok, "checks": [finding._asdict() for finding in findings]})
    else:
        print_table([], [(finding.status, finding.name, finding.detail) for finding in findings])
    return 0 if ok else 1
