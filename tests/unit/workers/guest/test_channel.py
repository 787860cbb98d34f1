"""The host's side against a stand-in agent, which says whatever a test tells it to."""

import asyncio
import contextlib
import json
import random
import socket
import tracemalloc

import pytest

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.link import GuestLink
from sandfleet_templates.agent.messages import CREDIT, DATA, DONE, ENTRY, EXIT, LOST, REFUSED, STDERR
from sandfleet_workers.guest import ChannelState, Exit, Guest, GuestError, GuestLost
from sandfleet_workers.guest.heartbeat import HeartbeatPolicy
from tests.support.vms import ROOT, chunks

SUCCESS = b'{"code":0,"signal":null,"reason":null}'
PATIENT = HeartbeatPolicy(limit=1e9, tick=1e9)


class StandIn:
    def __init__(self):
        self.link = GuestLink()
        self.decoder = messages.MessageDecoder(messages.MAX_REQUEST)
        self.heard = []

    async def connect(self, state=None, policy=PATIENT):
        ours, self.socket = socket.socketpair()
        self.socket.setblocking(False)
        self.guest = Guest(ours, state, policy)
        await self.flush()
        await self.listen()

    async def listen(self):
        """Read until the host has nothing more to say."""
        for _ in range(10):
            await asyncio.sleep(0)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self.heard += self.decoder.feed(self.link.receive(self.socket.recv(1 << 20)))

    async def write(self, data):
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def flush(self):
        while data := self.link.transmit():
            await self.write(data)

    async def say(self, *said, call=1):
        for kind, body in said:
            self.link.send(messages.encode(kind, call, body))
        await self.flush()

    async def spawn(self, **options):
        return await self.guest.spawn(ROOT, ["true"], env={}, pids=1, **options)

    def close(self):
        self.guest.channel.abort(GuestLost("closed by the test"))
        self.socket.close()


@pytest.fixture
async def agent():
    with contextlib.closing(StandIn()) as agent:
        await agent.connect()
        yield agent


async def read_all(process):
    return [item async for item in process.output()], await process.wait()


async def collect(agent, *said):
    async def read():
        entries = agent.guest.collect(ROOT, ["*"], max_entries=10, max_bytes=100)
        return [(entry, [chunk async for chunk in entry.chunks()]) async for entry in entries]

    reading = asyncio.create_task(read())
    await agent.listen()
    await agent.say(*said, (DONE, b""))
    return await reading


def entry(**fields):
    return ENTRY, json.dumps({"kind": "file", "path": "a", **fields}).encode()


async def test_settling_and_spawning_share_one_frame(agent):
    frames = agent.link.frames_heard
    agent.guest.settle()
    await agent.spawn()
    await agent.listen()
    assert [json.loads(body)["op"] for _, _, body in agent.heard] == ["settle", "spawn"]
    assert agent.link.frames_heard == frames + 1


@pytest.mark.parametrize("cut", range(0, 100, 7))
async def test_a_command_goes_on_from_saved_state_after_a_cut(agent, cut):
    process = await agent.spawn()
    await agent.say((DATA, b"unread"))
    agent.link.send(messages.encode(STDERR, 1, b"cut in two") + messages.encode(EXIT, 1, SUCCESS))
    await agent.write(agent.link.transmit()[:cut])
    await agent.listen()
    with agent.guest.held() as state:
        agent.close()
    await agent.connect(ChannelState.model_validate_json(state.model_dump_json()))
    await agent.say((DONE, b""))
    assert await read_all(agent.guest.process(process.number)) == (
        [(1, b"unread"), (2, b"cut in two")],
        Exit(0),
    )
    assert [kind for kind, _, _ in agent.heard] == [messages.REQUEST]


async def test_input_stops_at_the_window_and_a_cancelled_call_is_cancelled_in_the_guest(agent):
    writing = asyncio.create_task(agent.guest.write_file(ROOT, "a", chunks(bytes(10 << 20))))
    await agent.listen()
    await agent.listen()
    sent = sum(len(body) for kind, _, body in agent.heard if kind == DATA)
    assert messages.WINDOW <= sent + 10 * messages.FEE < messages.WINDOW + messages.MAX_CHUNK
    writing.cancel()
    await agent.listen()
    assert agent.heard[-1] == (messages.CANCEL, 1, b"")
    assert not agent.guest.channel.calls


async def test_a_guests_words_are_cleaned_and_cut(agent):
    process = await agent.spawn()
    await agent.say((REFUSED, b"\x1b[2J\xff\n" + b"x" * 50_000))
    with pytest.raises(GuestError) as refusal:
        await process.wait()
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) <= 1000


@pytest.mark.parametrize(
    "said",
    [
        [(DATA, b"x" * messages.MAX_CHUNK)] * 20,
        [(DATA, b"")] * 10_000,
        [(DATA, b"x" * (messages.MAX_CHUNK + 1))],
        [(DONE, b"")],
        [(EXIT, b"[" * 50_000)],
        [(EXIT, b'{"code":-1,"signal":null,"reason":null}')],
        [(CREDIT, b"\xff" * 1000)],
        [(messages.REQUEST, b"{}")],
        [(200, b"")],
    ],
    ids=["flood", "empty", "long", "no-exit", "nested", "code", "credit", "request", "kind"],
)
async def test_a_guest_that_breaks_the_protocol_is_lost(agent, said):
    process = await agent.spawn()
    await agent.say(*said)
    with pytest.raises(GuestLost, match="broke the protocol"):
        await process.wait()
    with pytest.raises(GuestLost, match="broke the protocol"):
        await agent.spawn()


@pytest.mark.parametrize(
    "said",
    [
        [entry(path="../etc/passwd")],
        [entry(size=-1)],
        [entry(size="1")],
        [entry(size=2), (DATA, b"x")],
        [entry(size=2), (DATA, b"xyz")],
        [entry(size=2), entry(path="b")],
        [(DATA, b"stray")],
        [(ENTRY, b'{"kind":"file","path":"\\udcff"}')],
    ],
    ids=["parent", "negative", "text", "short", "long", "interleaved", "stray", "surrogate"],
)
async def test_a_guest_that_lies_about_artifacts_is_lost(agent, said):
    with pytest.raises(GuestLost, match="broke the protocol"):
        await collect(agent, *said)


async def test_a_file_past_the_size_limit_is_never_read(agent):
    ((skipped, content),) = await collect(agent, entry(size=1 << 60), (DATA, b"x" * 1000))
    assert (skipped.kind, content) == ("skipped", [])


async def test_neither_garbage_nor_credit_from_a_guest_that_never_reads_bloats_the_host(agent):
    async def endless():
        while True:
            yield bytes(100_000)

    garbage = random.Random(1).randbytes(1 << 20)
    process = await agent.spawn(stdin=endless())
    tracemalloc.start()
    try:
        for _ in range(200):
            await agent.say((CREDIT, b"\xff" * 4))
            await agent.write(garbage)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert process.input_offset > 2 * messages.WINDOW
    assert peak < 8 << 20


@pytest.mark.parametrize("seed", range(50))
async def test_random_messages_raise_nothing_but_the_guests_own_errors(agent, seed, caplog):
    chance = random.Random(seed)
    bodies = [b"", b"\0\0\1\0", SUCCESS, entry()[1], entry(size=4)[1], chance.randbytes(30)]
    calls = [
        read_all(await agent.spawn()),
        anext(agent.guest.collect(ROOT, [], max_entries=1, max_bytes=9), None),
    ]
    outcomes = asyncio.gather(*calls, return_exceptions=True)
    await agent.listen()
    for _ in range(6):
        kind = chance.choice([DATA, DATA, CREDIT, STDERR, ENTRY, EXIT, DONE, REFUSED, chance.randrange(256)])
        await agent.say((kind, chance.choice(bodies)), call=chance.choice([1, 1, 1, 2, 2, 2, 3]))
    await agent.say((LOST, b"the end"), call=0)
    errors = [outcome for outcome in await outcomes if isinstance(outcome, BaseException)]
    assert all(isinstance(error, GuestLost | GuestError) for error in errors), errors
    assert not [record for record in caplog.records if record.name == "asyncio"]


async def test_a_silent_guest_is_lost():
    with contextlib.closing(StandIn()) as agent:
        await agent.connect(policy=HeartbeatPolicy(limit=0.05, tick=0.001))
        with pytest.raises(GuestLost, match="did not respond"):
            await agent.guest.ping()


async def _connect(guest):
    async for _ in (await guest.connect(80)).output():
        pass


async def _read(guest):
    async for _ in guest.read_file(ROOT, "a"):
        pass


async def _stat(guest):
    await guest.stat(ROOT, "a")


def _status(**changes):
    return DATA, json.dumps({"kind": "file", "size": 1, "mode": 0o644} | changes).encode()


@pytest.mark.parametrize(
    ("ask", "said"),
    [
        (_connect, []),
        (_connect, [(DATA, b"before it is open")]),
        (_connect, [(messages.OPENED, b""), (messages.OPENED, b"")]),
        (_connect, [(messages.OPENED, b""), (DATA, b"")]),
        (_read, [(STDERR, b"a")]),
        (_read, [(DATA, b"")]),
        (_stat, [(DATA, b"{")]),
        (_stat, [_status(), _status()]),
        (_stat, [_status(kind="link")]),
        (_stat, [_status(size=-1)]),
        (_stat, [_status(size="1")]),
        (_stat, [_status(mode=1 << 12)]),
    ],
)
async def test_a_false_answer_about_a_file_or_connection_loses_the_guest(agent, ask, said):
    asking = asyncio.create_task(ask(agent.guest))
    await agent.listen()
    await agent.say(*said, (DONE, b""))
    with pytest.raises(GuestLost, match="broke the protocol"):
        await asking


async def test_a_cancelled_write_has_counted_what_it_sent(agent):
    process = await agent.spawn(interactive=True)
    writing = asyncio.create_task(process.write(bytes(2 * messages.WINDOW)))
    await agent.listen()
    writing.cancel()
    await agent.listen()
    sent = sum(len(body) for kind, _, body in agent.heard if kind == DATA)
    assert 0 < process.input_offset == sent < 2 * messages.WINDOW


async def test_a_reader_that_stops_after_the_last_output_leaves_the_exit_in_the_saved_state(agent):
    process = await agent.spawn()
    await agent.listen()
    await agent.say((DATA, b"last"), (EXIT, SUCCESS), (DONE, b""))
    await agent.listen()
    async with contextlib.aclosing(process.output()) as output:
        assert await anext(output) == (1, b"last")
    with agent.guest.held() as state:
        agent.close()
    await agent.connect(state)
    assert await read_all(agent.guest.process(process.number)) == ([], Exit(0))
    assert not agent.guest.channel.calls


async def answer_pings(agent, until):
    while not until.done():
        await agent.listen()
        await agent.flush()
        await asyncio.wait([until], timeout=0.001)


async def test_a_transfer_that_a_live_guest_stalls_ends_and_a_command_does_not():
    with contextlib.closing(StandIn()) as agent:
        await agent.connect(policy=HeartbeatPolicy(limit=1, tick=0.01))
        waiting = asyncio.create_task((await agent.spawn()).wait())
        writing = asyncio.create_task(agent.guest.write_file(ROOT, "a", chunks(bytes(1 << 20))))
        await answer_pings(agent, writing)
        with pytest.raises(GuestError, match="stalled a request for 2 s"):
            await writing
        await agent.say((EXIT, SUCCESS))
        assert await waiting == Exit(0)


async def test_a_deadline_counts_the_wait_for_the_guest_and_not_that_for_the_source():
    async def slow_source():
        await asyncio.sleep(0.3)
        yield b"late"

    with contextlib.closing(StandIn()) as agent:
        await agent.connect(policy=HeartbeatPolicy(limit=1e9, tick=0.01))
        with agent.guest.deadline(0.1):
            writing = asyncio.create_task(agent.guest.write_file(ROOT, "a", slow_source()))
            await answer_pings(agent, writing)
        with pytest.raises(GuestError, match="took too long"):
            await writing
        assert (DATA, 1, b"late") in agent.heard
