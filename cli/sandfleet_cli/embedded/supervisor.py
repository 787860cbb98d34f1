"""Keeps the embedded fleet's processes running, until SIGTERM or a quiet period.

Started by `control` with the home and the descriptor of the fleet's lock. It writes `ready`, or the cause of
its failure, to standard output and closes that.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from sandfleet import HostError, SandfleetError, Unavailable
from sandfleet.models.local.embedded import SANDFLEET, api_socket
from sandfleet_store.ledger import Ledger
from sandfleet_store.runtime import log_setup
from sandfleet_store.runtime.settings import Settings

from . import layout, processes
from .stall import StallDetector

log = structlog.get_logger()

_PR_SET_PDEATHSIG = 1
_START_WITHIN = 180.0
_STOP_WITHIN = 30.0
# A fleet that needs more restarts than this within the period stops, so that the next command reports why.
_MOST_RESTARTS, _RESTART_PERIOD = 5, 60.0
_DISK_SPACE_WITHIN = 10.0
_LARGEST_LOG = 8 * 1024 * 1024
_POLL = 0.02
_STARTING = "starting the embedded fleet"


@dataclass
class _Child:
    name: str
    argv: list[str]
    stop_signal: signal.Signals
    process: subprocess.Popen[bytes] | None = field(default=None, repr=False)

    @property
    def dead(self) -> bool:
        return self.process is None or self.process.poll() is not None


class Supervisor:
    def __init__(self, settings: Settings, lock: int) -> None:
        self._settings, self._home, self._lock = settings, settings.home, lock
        self._environment = processes.environment(settings)
        self._ledger = Ledger(processes.redis_url(self._home))
        self._redis = _Child("Redis", processes.redis_command(self._home), signal.SIGTERM)
        self._worker = _Child("the worker", [*SANDFLEET, "worker"], signal.SIGQUIT)
        self._server = _Child("the server", [*SANDFLEET, "server"], signal.SIGTERM)
        self._children = (self._redis, self._worker, self._server)
        self._restarts: list[float] = []

    async def run(self, on_ready: Callable[[], None]) -> None:
        try:
            await self._start_missing()
            on_ready()
            while True:
                await self._supervise_until_idle()
                # A job may arrive up to the server's last moment, so look again without it.
                await self._stop_server()
                if not (await self._activity())[0]:
                    log.info("stopping after a quiet period")
                    return
                await self._start_missing()
        finally:
            await self._stop_server()
            await self._save_work()
            await self._stop(self._worker)
            await self._stop(self._redis)
            layout.end_stray_vms(self._home)

    async def _start_missing(self) -> None:
        since, new_server = time.time(), self._server.dead
        new_worker = self._worker.dead
        if new_server:
            processes.staging_socket(self._home).unlink(missing_ok=True)
        for child in self._children:
            if child.dead:
                self._spawn(child)
        await self._wait_for(self._mark_embedded)
        await self._wait_for(lambda: self._worker_is_ready(since if new_worker else 0))
        if new_server:
            await self._wait_for(self._publish_socket)

    def _spawn(self, child: _Child) -> None:
        prctl, signal_number = ctypes.CDLL(None).prctl, int(child.stop_signal)
        with open(self._home / layout.LOG, "ab") as output:
            child.process = subprocess.Popen(
                child.argv,
                env=self._environment,
                stdout=output,
                stderr=output,
                pass_fds=[self._lock],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal_number),
            )

    async def _wait_for(self, done: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + _START_WITHIN * self._settings.deadline_scale
        while not await done():
            if dead := next((child for child in self._children if child.dead), None):
                raise HostError(f"{dead.name} ended: {_last_error(self._home)}")
            if time.monotonic() > deadline:
                raise HostError(f"it took too long; see {self._home / layout.LOG}")
            await asyncio.sleep(_POLL)

    async def _mark_embedded(self) -> bool:
        with suppress(Unavailable):
            await self._ledger.tenants.mark_embedded()
            return True
        return False

    async def _worker_is_ready(self, since: float) -> bool:
        with suppress(Unavailable):
            hosts = (await self._ledger.backlog.view()).hosts
            return any(h.state in ("ready", "draining") and h.seen > since * 1000 for h in hosts)
        return False

    async def _publish_socket(self) -> bool:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            _, probe = await asyncio.open_unix_connection(processes.staging_socket(self._home))
            probe.close()
            processes.staging_socket(self._home).replace(api_socket(self._home))
            return True
        return False

    async def _activity(self) -> tuple[bool, object]:
        """Whether it has work or may get visitors, and a value that changes with every job."""
        try:
            busy = any(tenant.queued or tenant.used.slots for tenant in await self._ledger.tenants.all())
            busy = busy or self._settings.e2b_marker.exists()  # E2B's SDKs cannot start the fleet
            return busy or await self._ledger.links.any_valid(), await self._ledger.backlog.counts()
        except Unavailable:
            return True, None

    async def _supervise_until_idle(self) -> None:
        last, since, quiet = None, time.monotonic(), self._settings.idle_stop
        while not quiet or time.monotonic() - since < quiet:
            await asyncio.sleep(0.5)
            if dead := [child for child in self._children if child.dead]:
                await self._restart([child.name for child in dead])
            busy, counts = await self._activity()
            if busy or counts != last:
                last, since = counts, time.monotonic()
            _rotate(self._home / layout.LOG)

    async def _restart(self, names: list[str]) -> None:
        now = time.monotonic()
        self._restarts = [at for at in self._restarts if now - at < _RESTART_PERIOD] + [now]
        if len(self._restarts) > _MOST_RESTARTS:
            raise HostError(f"{names[0]} keeps ending: {_last_error(self._home)}")
        await self._wait_for_disk_space()
        log.warning("restarting", processes=names)
        await self._start_missing()

    async def _wait_for_disk_space(self) -> None:
        """Redis exits when it cannot write. If a job filled the disk, the end of its VM frees it."""
        deadline = time.monotonic() + _DISK_SPACE_WITHIN * self._settings.deadline_scale
        while time.monotonic() < deadline:
            with suppress(HostError):
                return layout.check_free_space(self._home)
            await asyncio.sleep(0.2)
        return layout.check_free_space(self._home)

    async def _save_work(self) -> None:
        """Sandboxes are frozen and jobs are suspended, so that both go on after `up`."""
        if not self._worker.process:
            return
        scale = self._settings.deadline_scale
        deadline = time.monotonic() + layout.FREEZE_WITHIN * scale
        stall = StallDetector(self._worker.process.pid, self._home, scale)
        with suppress(Unavailable):
            while not self._worker.dead and time.monotonic() < deadline:
                if not (left := len(await self._ledger.workers.assigned(processes.WORKER))):
                    return
                if stall.has_stalled(left):  # sandboxes' disks stay, and are stored at the next start
                    log.warning("the worker cannot save its VMs, and is stopped", left=left)
                    return
                await self._ledger.workers.drain(processes.WORKER, draining=True)
                await asyncio.sleep(0.2)

    async def _stop_server(self) -> None:
        api_socket(self._home).unlink(missing_ok=True)
        await self._stop(self._server)

    async def _stop(self, child: _Child) -> None:
        if child.process:
            child.process.send_signal(child.stop_signal)
            deadline = time.monotonic() + _STOP_WITHIN
            while not child.dead and time.monotonic() < deadline:
                await asyncio.sleep(_POLL)
            child.process.kill()
            child.process.wait()


def _rotate(path: Path) -> None:
    """By copying, since the children keep the file open."""
    with suppress(OSError):
        if path.stat().st_size > _LARGEST_LOG:
            path.with_suffix(".log.1").write_bytes(path.read_bytes())
            os.truncate(path, 0)


def _last_error(home: Path) -> str:
    """A child's error is among the lines of the log that are not JSON, as are Redis's own messages."""
    lines = (home / layout.LOG).read_text(errors="replace").rpartition(_STARTING)[2].splitlines()[1:][-20:]
    plain = [line for line in lines if line.strip() and not line.startswith("{")]
    if ours := [line for line in plain if line.startswith("sandfleet: ")]:
        return ours[-1].removeprefix("sandfleet: ")
    return f"{plain[-1]}; see {home / layout.LOG}" if plain else f"see {home / layout.LOG}"


async def _supervise(lock: int) -> None:
    settings = Settings.load()
    log_setup.configure(settings.log_level, "json")
    supervisor = Supervisor(settings, lock)
    with open(settings.home / layout.LOG, "ab") as output:
        os.dup2(output.fileno(), sys.stderr.fileno())
    log.info(_STARTING, pid=os.getpid())

    def on_ready() -> None:
        with suppress(BrokenPipeError):  # whoever started it has gone, and it is up for the next
            os.write(sys.stdout.fileno(), b"ready\n")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    task = asyncio.create_task(supervisor.run(on_ready))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: task.cancelling() or task.cancel())
    with suppress(asyncio.CancelledError):
        await task


def main() -> None:
    lock = int(sys.argv[2])
    os.umask(0o077)
    try:
        os.ftruncate(lock, 0)
        os.write(lock, str(os.getpid()).encode())
        asyncio.run(_supervise(lock))
    except (SandfleetError, OSError) as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
