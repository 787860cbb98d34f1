"""Start and stop the embedded fleet. If several clients try at once, only one starts it."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from sandfleet import Conflict, HostError
from sandfleet.models.local import config
from sandfleet.models.local.embedded import make_private_folder, socket_folder

from ..console.output import notice
from . import layout

if TYPE_CHECKING:
    from sandfleet_store.runtime.settings import Settings

_SETTLE_WITHIN = layout.FREEZE_WITHIN + 240.0  # a fleet that stops freezes its sandboxes first
_POLL = 0.05
_PR_SET_PDEATHSIG = 1


@contextmanager
def _locked_for_change(home: Path) -> Iterator[IO[str]]:
    """Yield the file whose lock says that the fleet is alive."""
    try:
        with open(home / layout.CHANGING, "a") as changing, open(home / layout.ALIVE, "a+") as alive:
            fcntl.flock(changing, fcntl.LOCK_EX)
            yield alive
    except OSError as error:
        raise HostError(f"cannot run the embedded fleet in {home}: {error.strerror}") from None


def start_fleet(flags: dict[str, Any]) -> None:
    """Without flags, a fleet that is up stays as it is, and one that stopped by itself gets its last ones."""
    from sandfleet_store.runtime.settings import Settings

    from ..host import doctor

    settings = Settings.load(**flags)
    home, flags = settings.home, {name: getattr(settings, name) for name in flags}
    if not flags and layout.ask(home, "/v1/status"):
        return
    doctor.check_platform()
    doctor.check_packages()
    doctor.check_folder(home)
    make_private_folder(home)
    make_private_folder(socket_folder(home))
    with _locked_for_change(home) as alive:
        status = _wait_until_settled(home, alive)
        if status and flags in ({}, _stored_flags(home)):
            return
        if status and status["running"]:
            raise Conflict("the fleet is running jobs with another capacity; `sandfleet down` stops it")
        _stop(home, alive)
        if flags:
            (home / layout.FLAGS).write_text(json.dumps({"format": 1, "flags": flags}))
        _start(home, alive, {**_stored_flags(home), "accel": _prepare_guests()})


def stop_fleet(home: Path) -> None:
    if (home / layout.ALIVE).exists():
        with _locked_for_change(home) as alive:
            _stop(home, alive)
            layout.end_stray_vms(home)
            (home / layout.FLAGS).unlink(missing_ok=True)


@contextmanager
def own_backends(home: Path) -> Iterator["Settings"]:
    """The settings that open the fleet's ledger and store, whether it is up or down."""
    from sandfleet_store.runtime.settings import Settings

    from . import processes

    with ledger_up(home):
        yield Settings.load(**processes.backend_settings(home))


def is_changing(home: Path) -> bool:
    """Whether `ledger_up` would have to wait."""
    with open(home / layout.CHANGING, "a") as changing, open(home / layout.ALIVE, "a") as alive:
        return not layout.try_lock(changing) or not (layout.try_lock(alive) or layout.ask(home, "/v1/status"))


@contextmanager
def ledger_up(home: Path) -> Iterator[None]:
    """Have the fleet's Redis run: alone, if the fleet is down or stops by itself. `up` and `down` wait."""
    from . import processes

    make_private_folder(socket_folder(home))
    command, is_over = processes.redis_command(home), threading.Event()
    with _locked_for_change(home) as alive, ThreadPoolExecutor(1) as thread:
        is_up = _wait_until_settled(home, alive)
        running = thread.submit(_run_while_down, command, home / layout.LOG, alive, is_over)
        try:
            if not is_up:
                _wait_for_redis(home, running)
            yield
        finally:
            is_over.set()
            running.result()


def _wait_for_redis(home: Path, running: Future[None]) -> None:
    import redis

    from . import processes

    with redis.Redis.from_url(processes.redis_url(home), socket_timeout=5) as client:
        for _ in _polls(home, "has a Redis that does not answer"):
            with suppress(redis.ConnectionError, redis.TimeoutError):  # also while it loads
                client.ping()
                return
            if running.done():
                raise HostError(f"the embedded fleet's Redis did not start; see {home / layout.LOG}")


def _run_while_down(command: list[str], log: Path, alive: IO[str], is_over: threading.Event) -> None:
    import ctypes

    while not layout.try_lock(alive):
        if is_over.wait(_POLL):
            return
    prctl, signal_number = ctypes.CDLL(None).prctl, int(signal.SIGTERM)
    with (
        open(log, "ab") as output,
        subprocess.Popen(
            command,
            stdout=output,
            pass_fds=[alive.fileno()],
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal_number),
            start_new_session=True,  # Ctrl-C must leave it there for the command's clean-up
            umask=0o077,
        ) as redis,
    ):
        while redis.poll() is None and not is_over.wait(_POLL):
            pass
        redis.terminate()


def _stored_flags(home: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((home / layout.FLAGS).read_text())["flags"])
    except (FileNotFoundError, ValueError):
        return {}


def _polls(home: Path, what: str) -> Iterator[None]:
    deadline = time.monotonic() + _SETTLE_WITHIN
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL)
    raise HostError(f"the embedded fleet {what} after {_SETTLE_WITHIN:g} s; see {home / layout.LOG}")


def _wait_until_settled(home: Path, alive: IO[str]) -> Any:
    """Wait while the fleet is stopping or recovering. Return its status if it ends up running."""
    status = None
    for _ in _polls(home, "neither answers nor ends"):
        if layout.try_lock(alive) or (status := layout.ask(home, "/v1/status")):
            break
    return status


def _stop(home: Path, alive: IO[str]) -> None:
    if layout.try_lock(alive):
        return
    alive.seek(0)
    with suppress(ValueError, OSError):
        pid = int(alive.read())
        # If the supervisor was killed, its children are ending by themselves and the number may be another's.
        if os.fsencode(home) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
            os.kill(pid, signal.SIGTERM)
    for _ in _polls(home, "is still stopping"):
        if layout.try_lock(alive):
            return


def _prepare_guests() -> str:
    """Build the kit here, where the user sees its progress, and return the accelerator."""
    import asyncio

    from sandfleet_store.runtime.settings import Settings
    from sandfleet_templates.kit import ensure_kit
    from sandfleet_workers.host.accel import choose_accel, try_kvm
    from sandfleet_workers.vm.drivers import can_emulate

    settings = Settings.load()
    kit = ensure_kit(settings.cache, mirror=settings.mirror, progress=notice)
    if not can_emulate(settings):
        return asyncio.run(choose_accel(settings, kit))
    reason = "SANDFLEET_ACCEL is tcg"
    if settings.accel != "tcg":
        probe = asyncio.run(try_kvm(settings, kit))
        if probe.usable:
            return "kvm"
        if settings.accel == "kvm":
            raise HostError(f"SANDFLEET_ACCEL is kvm, but KVM is unusable: {probe.reason}")
        reason = "KVM is unusable here, see `sandfleet doctor`"
    notice(f"jobs run under emulation, which is slower and not a security boundary ({reason})")
    return "tcg"


def _start(home: Path, alive: IO[str], flags: dict[str, Any]) -> None:
    from sandfleet_store.runtime import otlp

    # The fleet runs in another folder, so paths that were relative to ours must be pinned.
    pinned = {"SANDFLEET_HOME": home, "SANDFLEET_CACHE": config.cache()}
    programs = ("SANDFLEET_FIRECRACKER", "SANDFLEET_JAILER")
    pinned |= {name: Path(path).expanduser().resolve() for name in programs if (path := os.environ.get(name))}
    if file := config.config_file():
        pinned["SANDFLEET_CONFIG"] = file.absolute()
    pinned |= {name: Path(path) for name, path in otlp.files_named(os.environ).items()}
    try:
        otlp.chosen_protocol(os.environ)
    except ValueError as error:
        notice(f"the embedded fleet exports no traces: {error}")
    given = {f"SANDFLEET_{name.upper()}": str(value) for name, value in flags.items()}
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.supervisor", home, str(alive.fileno())],
        env={**os.environ, **given, **{name: str(path) for name, path in pinned.items()}},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[alive.fileno()],
        start_new_session=True,
        text=True,
    )
    assert supervisor.stdout
    with supervisor.stdout as answer:
        lines = answer.read().splitlines()  # it closes its output when the fleet is ready, or has failed
    if lines[-1:] != ["ready"]:
        supervisor.wait()
        raise HostError(f"the embedded fleet did not start: {lines[-1] if lines else 'it was killed'}")
