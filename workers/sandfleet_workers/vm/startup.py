"""What a template runs after a VM's boot."""

import asyncio
from collections.abc import Sequence

from sandfleet_templates.parts import Image
from sandfleet_workers.guest import Context, Exit, Guest, GuestError, Process
from sandfleet_workers.guest.errors import printable

_PIDS = 32768
_PAUSE = 0.2
_TAIL = 600
_SYSTEMD_IS_UP = ("systemctl", "is-active", "--quiet", "multi-user.target")


class Unstartable(Exception):
    """The template's own fault: its guest broke while it booted, or did not become ready."""


class _Command:
    def __init__(self, process: Process) -> None:
        self.process, self._tail = process, b""
        self.ending = asyncio.create_task(self._drain())

    async def _drain(self) -> Exit:
        async for _, data in self.process.output():
            self._tail = (self._tail + data)[-_TAIL:]
        return await self.process.wait()

    @property
    def said(self) -> str:
        return (
            f", and said: {printable(self._tail.decode(errors='replace').strip(), _TAIL)}"
            if self._tail
            else ""
        )


class _Start:
    def __init__(self, guest: Guest, image: Image) -> None:
        self._guest, self._image, self._startup = guest, image, image.startup
        self.commands: dict[str, _Command] = {}
        self.waiting_for = ""

    async def run(self) -> None:
        startup, context = self._startup, Context(self._image.cwd, self._image.user)
        if startup.systemd:
            await self._until("systemd's multi-user.target", _SYSTEMD_IS_UP, Context("/", "0"))
        if startup.start:
            start = await self._spawn("its start command", startup.start, context)
            if not startup.ready:
                self.waiting_for = "its start command to end, as it has no readiness check"
                await asyncio.wait([start.ending])
        if startup.ready:
            await self._until("its readiness check", startup.ready, context)
        if startup.start:
            await start.process.disown()
            await start.ending
            self._check_start()

    async def _spawn(self, name: str, argv: Sequence[str], context: Context) -> _Command:
        process = await self._guest.spawn(context, list(argv), env=self._image.env, pids=_PIDS)
        self.commands[name] = _Command(process)
        return self.commands[name]

    async def _until(self, name: str, argv: Sequence[str], context: Context) -> None:
        self.waiting_for = name
        while (await (check := await self._spawn("check", argv, context)).ending).code:
            self.waiting_for = f"{name}, which failed{check.said}"
            self._check_start()
            await asyncio.sleep(_PAUSE)

    def _check_start(self) -> None:
        start = self.commands.get("its start command")
        if start and start.ending.done() and (end := start.ending.result()).code:
            why = f" ({end.reason})" if end.reason else ""
            raise GuestError(f"its start command exited with {end.code}{why}{start.said}")


async def start_up(guest: Guest, image: Image) -> None:
    """Raises GuestError if it does not become ready."""
    start, limit = _Start(guest, image), image.startup.ready_timeout
    try:
        async with asyncio.timeout(limit):
            await start.run()
    except TimeoutError:
        raise GuestError(f"it waited {limit:g} s for {start.waiting_for}") from None
    finally:
        for command in start.commands.values():
            command.ending.cancel()
        await asyncio.gather(*(each.ending for each in start.commands.values()), return_exceptions=True)
