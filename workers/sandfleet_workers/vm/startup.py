"""What a template runs after a VM's boot, in each copy of a VM, and to warm a VM that waits for a job."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal

from sandfleet_store.runtime.aio import background, stop, uncancellable
from sandfleet_templates import compose, restore_hooks
from sandfleet_templates.models import Image
from sandfleet_templates.stock import docker
from sandfleet_workers.guest import Exit, Guest, GuestContext, GuestError, GuestLost, GuestProcess
from sandfleet_workers.guest.errors import printable

_PIDS = 32768
_PAUSE = 0.2
_TAIL = 600
_LOG = 64 * 1024
_REPORT_WITHIN = 60.0
_KILL_WITHIN = 10.0
_SYSTEMD_IS_UP = ("systemctl", "is-active", "--quiet", "multi-user.target")
_START = "its start command"
_STACK = "the start of its Compose stack"
_ROOT = GuestContext("/", "0")

StartKind = Literal["boot", "clone", "fork"]
"""Of a VM's memory: its own boot, its template's snapshot, or the snapshot of another job or sandbox."""


class Unstartable(Exception):
    """The template's own fault: its guest broke while it booted, or did not become ready."""


class StartupFailed(GuestError):
    def __init__(self, message: str, log: bytes) -> None:
        super().__init__(message)
        self.log = log  # the end of what the failing command wrote, of which the message has less


class _StartupCommand:
    def __init__(self, process: GuestProcess) -> None:
        self.process, self.log = process, b""
        self.ending = asyncio.create_task(self._drain())

    async def _drain(self) -> Exit:
        async for _, data in self.process.output():
            self.log = (self.log + data)[-_LOG:]
        return await self.process.wait()

    @property
    def quoted_output(self) -> str:
        text = printable(self.log.decode(errors="replace").strip(), _LOG * 4)[-_TAIL:]
        return f", and said: {text}" if self.log else ""


class _StartupRun:
    def __init__(self, guest: Guest, image: Image) -> None:
        self._guest, self._image, self._startup = guest, image, image.startup
        self.commands: dict[str, _StartupCommand] = {}
        self.waiting_for = ""

    async def run(self) -> None:
        startup, context = self._startup, GuestContext(self._image.cwd, self._image.user)
        if startup.systemd:
            await self._until("systemd's multi-user.target", _SYSTEMD_IS_UP, _ROOT)
        if docker.MARKER in self._image.env:  # whatever user and start command a template on it has
            await self._complete("the start of Docker", (f"/usr/local/bin/{docker.START}",), _ROOT)
        if startup.stack:
            await self._complete(_STACK, [compose.START], _ROOT)
        if startup.start:
            start = await self._spawn(_START, startup.start, context)
            if not startup.ready:
                self.waiting_for = "its start command to end, as it has no readiness check"
                await asyncio.wait([start.ending])
        if startup.ready:
            await self._until("its readiness check", startup.ready, context)
        if startup.start:
            await start.process.disown()
            await start.ending
            self._check(_START)

    async def timed_out(self, limit: float) -> GuestError:
        message = f"it waited {limit:g} s for {self.waiting_for}"
        if self.waiting_for.startswith(_STACK):
            with suppress(TimeoutError):
                async with _deadline(self._guest, _REPORT_WITHIN):
                    await (report := await self._spawn("report", [compose.REPORT], _ROOT)).ending
                return StartupFailed(message + report.quoted_output, report.log)
        return GuestError(message)

    async def renew(self, origin: StartKind) -> None:
        startup, context = self._startup, GuestContext(self._image.cwd, self._image.user)
        if startup.systemd:
            await self._complete("the renewal of its machine id", restore_hooks.machine_id(), _ROOT)
        if origin == "clone" and restore_hooks.starts_desktop(startup):  # a fork keeps the user's open pages
            await self._complete("the restart of its browser", restore_hooks.BROWSER, context)
        if startup.on_restore:
            await self._complete(
                "its on-restore command", startup.on_restore, context, SANDFLEET_RESTORE=origin
            )

    async def prime(self) -> None:
        image, name = self._image, "its prime command"
        context, self.waiting_for = GuestContext(image.cwd, image.user), f"{name} to end"
        process = self._guest.prime(context, list(self._startup.prime), env=image.env, pids=_PIDS)
        command = self.commands[name] = _StartupCommand(process)
        try:
            await asyncio.shield(command.ending)
        finally:
            await uncancellable(self._end(command))
        self._check(name)

    async def _end(self, command: _StartupCommand) -> None:
        """With all that it has started."""
        try:
            async with _deadline(self._guest, _KILL_WITHIN):
                await command.process.kill()
        except TimeoutError:
            self._guest.channel.abort(GuestLost("the prime command could not be killed"))
        finally:
            await stop(command.ending)
            command.process.close()

    async def _complete(self, name: str, argv: Sequence[str], context: GuestContext, **env: str) -> None:
        self.waiting_for = f"{name} to end"
        await (await self._spawn(name, argv, context, **env)).ending
        self._check(name)

    async def _spawn(
        self, name: str, argv: Sequence[str], context: GuestContext, **env: str
    ) -> _StartupCommand:
        env = {**self._image.env, **env}
        process = await self._guest.spawn(context, list(argv), env=env, pids=_PIDS)
        self.commands[name] = _StartupCommand(process)
        return self.commands[name]

    async def _until(self, name: str, argv: Sequence[str], context: GuestContext) -> None:
        self.waiting_for = name
        while (await (check := await self._spawn("check", argv, context)).ending).code:
            self.waiting_for = f"{name}, which failed{check.quoted_output}"
            self._check(_START)
            await asyncio.sleep(_PAUSE)

    def _check(self, name: str) -> None:
        command = self.commands.get(name)
        if command and command.ending.done() and (end := command.ending.result()).code:
            why = f" ({end.reason})" if end.reason else ""
            raise StartupFailed(f"{name} exited with {end.code}{why}{command.quoted_output}", command.log)


async def start_up(guest: Guest, image: Image) -> None:
    """Raises GuestError if it does not become ready."""
    async with _in_time(guest, image) as start:
        await start.run()


async def renew(guest: Guest, image: Image, origin: StartKind) -> None:
    """Replace what the VM has in common with others of its origin. Raises GuestError if that fails."""
    async with _in_time(guest, image) as start:
        await start.renew(origin)


async def prime(guest: Guest, image: Image) -> None:
    """Raises GuestError if its prime command fails. Even on cancel, nothing is left of that afterwards."""
    await _StartupRun(guest, image).prime()


async def prime_in_time(guest: Guest, image: Image, longest: float = math.inf) -> None:
    async with _in_time(guest, image, longest) as start:
        await start.prime()


@asynccontextmanager
async def _in_time(guest: Guest, image: Image, longest: float = math.inf) -> AsyncIterator[_StartupRun]:
    start, limit = _StartupRun(guest, image), min(image.startup.ready_timeout, longest)
    try:
        async with _deadline(guest, limit):
            yield start
    except TimeoutError:
        raise await start.timed_out(limit) from None
    finally:
        for command in start.commands.values():
            command.ending.cancel()
        await asyncio.gather(*(each.ending for each in start.commands.values()), return_exceptions=True)


@asynccontextmanager
async def _deadline(guest: Guest, limit: float) -> AsyncIterator[None]:
    """Time in which the guest could not run does not count."""
    loop, starved = asyncio.get_running_loop(), guest.channel.starved
    end = loop.time() - starved() + limit

    async def expire(deadline: asyncio.Timeout) -> None:
        while (left := end + starved() - loop.time()) > 0:
            await asyncio.sleep(max(left, _PAUSE))
        deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline, background(expire(deadline)):
        yield
