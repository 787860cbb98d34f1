"""`setup` and `doctor`."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from typing import Annotated

import typer

from sandfleet import HostError

from ..console.output import Json, notice, print_json, print_table, report
from ..installation import require_whole_product

commands = typer.Typer()


@commands.command(epilog="Example: sandfleet setup --yes")
def setup(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Install system packages without asking.")] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Build the kit and stock templates anew, with Debian's updates.")
    ] = False,
    json: Json = False,
) -> None:
    """Prepare this host. Installs system packages, and builds the guest kit and the default template.

    With a worker's settings, it builds only what its fleet lacks, and publishes that.
    """
    require_whole_product("`sandfleet setup`")
    from sandfleet_store.runtime import log_setup
    from sandfleet_store.runtime.settings import Settings
    from sandfleet_templates import system
    from sandfleet_workers.fleet_builds import host_setup

    from ..embedded.control import own_backends
    from .doctor import check_platform

    settings = Settings.load()
    check_platform()
    if missing := system.missing_packages():
        _install(missing, yes)
    fleet: host_setup.Fleet | None = None
    if settings.redis_url and settings.store_url and settings.fleet_key:
        fleet = lambda: nullcontext(settings)  # noqa: E731
        log_setup.configure("warning", "text")
    elif refresh and (settings.home / "redis").is_dir():
        fleet = partial(own_backends, settings.home)
        log_setup.configure("error", "text")  # its Redis may only be starting, which is no outage
    digests = asyncio.run((host_setup.refresh if refresh else host_setup.prepare)(settings, fleet, notice))
    kit, *templates = digests
    if not refresh:
        notice("ready; try: sandfleet run -- python3 -c 'print(6 * 7)'")
    elif fleet:
        notice(
            f"refreshed {', '.join(templates)} for the jobs that are submitted from now on. A worker boots "
            "the new guest kit once it is restarted (for the embedded fleet: sandfleet down)"
        )
    else:
        notice(f"refreshed the guest kit and {', '.join(templates)} in this host's cache, and in no fleet")
    made = {"installed": missing, "kit": digests[kit], "template": host_setup.DEFAULT}
    report(made | {"cache": str(settings.cache), "refreshed": templates if refresh else []}, None, json)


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
    """Show what works on this host, and how to mend the rest. Exits 1 if jobs cannot run, or data is lost."""
    require_whole_product("`sandfleet doctor`")
    from .doctor import examine

    findings = examine()
    ok = all(finding.status != "problem" for finding in findings)
    if json:
        print_json({"ok": ok, "checks": [finding._asdict() for finding in findings]})
    else:
        print_table([], [(finding.status, finding.name, finding.detail) for finding in findings])
    return 0 if ok else 1
