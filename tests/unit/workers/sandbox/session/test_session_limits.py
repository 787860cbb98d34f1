import asyncio
from types import SimpleNamespace

import pytest

from sandfleet import Conflict, NotFound, QuotaExceeded
from sandfleet.models.guest.processes import ConnectionSpec, ProcessSpec
from sandfleet_workers.guest import Exit
from sandfleet_workers.host.lease_gate import LeaseGate
from sandfleet_workers.sandbox.session import command, tunnel
from sandfleet_workers.sandbox.session.ended import MOST_FINISHED
from sandfleet_workers.sandbox.session.session import (
    MOST_CONNECTIONS,
    MOST_RUNNING,
    CommandDefaults,
    SandboxSession,
)


class Stubborn:
    """A process or connection that ends at once or never, whatever it is told."""

    input_offset = 0

    def __init__(self, number, ends):
        self.number, self.closed, self._ends = number, asyncio.Event(), ends

    async def output(self):
        await self.wait()
        return
        yield

    async def wait(self):
        if not self._ends:
            await self.closed.wait()
        return Exit(0)

    async def kill(self):
        await asyncio.Future()

    def starved(self):
        return 0

    def close(self):
        self.closed.set()


class FakeGuest:
    tells_pids = False

    def __init__(self):
        self.channel = SimpleNamespace(failure=None, calls={})

    def _open(self, ends):
        number = len(self.channel.calls) + 1
        return self.channel.calls.setdefault(number, Stubborn(number, ends))

    async def spawn(self, context, argv, **_):
        return self._open(ends=argv == ["true"])

    async def connect(self, port, service):
        return self._open(ends=False)


@pytest.fixture
async def session():
    session = SandboxSession(FakeGuest(), CommandDefaults({}, "/", "root", 10), gate=LeaseGate())
    yield session
    await session.close()


async def until(ready):
    while not ready():
        await asyncio.sleep(0)


async def test_a_repeated_start_runs_nothing_again_and_a_clash_is_refused(session):
    first = await session.start(ProcessSpec(id="a", command=["hang"]))
    assert await session.start(ProcessSpec(id="a", command=["hang"])) is first
    with pytest.raises(Conflict):
        await session.start(ProcessSpec(id="a", command=["other"]))
    assert session.numbers == set(session.guest.channel.calls) == {1}


async def test_old_results_go_but_their_ids_never_start_again_even_after_a_restore(session):
    for number in range(MOST_FINISHED + 1):
        await session.start(ProcessSpec(id=f"p{number}", command=["true"]))
        await until(lambda: not session.numbers)
    await until(lambda: len(session.commands) == MOST_FINISHED)
    later = SandboxSession(
        FakeGuest(), CommandDefaults({}, "/", "root", 10), state=session.save(), gate=LeaseGate()
    )
    with pytest.raises(NotFound, match="made room"):
        await later.start(ProcessSpec(id="p0", command=["true"]))
    assert (later.guest.channel.calls, later.command("p1").status.exit_code) == ({}, 0)


async def test_running_commands_and_connections_are_limited(session):
    for _ in range(MOST_RUNNING):
        await session.start(ProcessSpec(command=["hang"]))
    with pytest.raises(QuotaExceeded):
        await session.start(ProcessSpec(command=["true"]))
    for _ in range(MOST_CONNECTIONS):
        await session.connect(ConnectionSpec(port=80))
    with pytest.raises(QuotaExceeded):
        await session.connect(ConnectionSpec(port=80))


async def test_a_timeout_holds_though_the_guest_ignores_the_kill(session, monkeypatch):
    monkeypatch.setattr(command, "_KILL_GRACE", 0.01)
    started = await session.start(ProcessSpec(command=["hang"], timeout=0.01))
    await until(lambda: started.outbox.over)
    assert (started.status.timed_out, started.status.exit_code, session.busy) == (True, 137, False)


async def test_an_abandoned_connection_is_closed_and_the_session_idles_again(session, monkeypatch):
    monkeypatch.setattr(tunnel, "_ABANDONED_AFTER", 0.01)
    await session.connect(ConnectionSpec(id="c", port=80))
    assert session.idle_for() == 0
    await until(session.idle_for)
    assert session.guest.channel.calls[1].closed.is_set()
