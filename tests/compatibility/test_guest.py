"""A frozen guest keeps the agent of its release, so today's worker must talk with each recorded one."""

import asyncio
import json
import socket
import struct
from binascii import crc32
from typing import NamedTuple

import pytest

from sandfleet_workers.guest import ChannelState, Guest, GuestLost
from tests.compatibility import conversation
from tests.compatibility.samples import RELEASES, known_part, read, to_bytes
from tests.support.processes import scaled

# The wire is spelled out here, as the product's own definition may change with its mistakes.
FIELDS, MESSAGE = struct.Struct("<4sBBIQQII"), struct.Struct("<BII")
HEADER = FIELDS.size + 4
MAGIC, HOST, GUEST, HELLO, SYNC, REQUEST = b"\xf5SF\x9c", 0, 1, 1, 2, 1
FRESH = ("time", "entropy", "machine_id")


class Frame(NamedTuple):
    version: int
    kind: int
    epoch: int
    offset: int
    ack: int
    payload: bytes

    def sent_by(self, side):
        fields = FIELDS.pack(MAGIC, *self[:-1], len(self.payload), crc32(self.payload))
        return fields + struct.pack("<I", crc32(fields, side)) + self.payload


class Listener:
    """Takes apart what one side sends."""

    def __init__(self, side, offset):
        self.side, self.offset, self.sync = side, offset, None
        self.messages, self._wire, self._stream = [], b"", b""

    def hear(self, data):
        self._wire, frames = self._wire + data, []
        while len(wire := self._wire.lstrip(b"\0")) >= HEADER:
            _, *fields, length, _ = FIELDS.unpack_from(wire)
            if len(wire) < (end := HEADER + length):
                break
            frames.append(frame := Frame(*fields, wire[HEADER:end]))
            assert frame.sent_by(self.side) == wire[:end]
            self._wire, self.sync = wire[end:], frame if frame.kind == SYNC else self.sync
            if frame.offset == self.offset:
                self.offset += length
                self._take(frame.payload)
        return frames

    def _take(self, payload):
        self._stream += payload
        while self.side == HOST and len(self._stream) >= MESSAGE.size:
            kind, call, length = MESSAGE.unpack_from(self._stream)
            if len(self._stream) < (end := MESSAGE.size + length):
                break
            body, self._stream = self._stream[MESSAGE.size : end], self._stream[end:]
            if kind == REQUEST:
                body = {
                    name: type(each) if name in FRESH else each for name, each in json.loads(body).items()
                }
            self.messages.append([kind, call, body])


async def play_the_guest(sock, recording):
    """Give each recorded answer once the host has asked what it asked then. A request may have new fields."""
    loop, state = asyncio.get_running_loop(), json.loads(recording["state"])
    then, now = Listener(HOST, state["acked"]), Listener(HOST, state["acked"])
    answers = Listener(GUEST, state["received"])
    for side, data in recording["wire"]:
        if side == "host":
            then.hear(to_bytes(data))
            continue
        while not now.sync or len(now.messages) < len(then.messages):
            now.hear(await loop.sock_recv(sock, 1 << 16))
        assert now.sync.version == then.sync.version
        assert known_part(now.messages[: len(then.messages)], then.messages) == then.messages
        for frame in answers.hear(to_bytes(data)):
            await loop.sock_sendall(sock, frame._replace(epoch=now.sync.epoch, ack=now.offset).sent_by(GUEST))


@pytest.mark.parametrize(
    ("release", "topic"),
    [(release, topic) for release in RELEASES for topic in read(release, "guest.json") if topic != "limits"],
)
async def test_a_restored_guest_is_understood(release, topic):
    recording = read(release, "guest.json")[topic]
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    state = ChannelState.model_validate_json(recording["state"])
    guest = Guest(ours, state, login=recording.get("login", False))
    try:
        async with asyncio.timeout(scaled(10)), asyncio.TaskGroup() as tasks:
            tasks.create_task(play_the_guest(theirs, recording))
            await conversation.TOPICS[topic](guest)
            await guest.sync()
    finally:
        guest.channel.abort(GuestLost("the test is over"))
        theirs.close()


@pytest.mark.parametrize("release", RELEASES)
def test_the_limits_are_those_that_the_guest_knows(release):
    assert conversation.limits() == read(release, "guest.json")["limits"]


async def test_a_newer_guest_is_refused():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(Frame(255, HELLO, 0, 0, 0, b"").sent_by(GUEST))
        with pytest.raises(GuestLost, match="speaks version 255"):
            await Guest(ours).ping()
