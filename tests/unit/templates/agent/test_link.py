import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet_templates.agent import link, messages
from sandfleet_templates.agent.link import GuestLink, HostLink, ProtocolError


class Wire:
    """Both ends, the bytes between them, and what each end has sent and been given."""

    def __init__(self):
        self.ends = [HostLink(), GuestLink()]
        self.flying = [bytearray(), bytearray()]
        self.sent = [bytearray(), bytearray()]
        self.given = [bytearray(), bytearray()]
        self.drain()

    def send(self, side, data):
        self.sent[side] += data
        self.ends[side].send(data)

    def transmit(self, side):
        while data := self.ends[side].transmit():
            self.flying[side] += data

    def carry(self, side, size):
        self.given[side] += self.ends[1 - side].receive(bytes(self.flying[side][:size]))
        del self.flying[side][:size]
        assert self.sent[side].startswith(self.given[side])

    def drain(self):
        for side in (0, 1) * 4:
            self.transmit(side)
            self.carry(side, len(self.flying[side]))

    def move(self):
        """As a snapshot does: what is under way is lost, and a new host starts from the saved state."""
        old = self.ends[0]
        self.ends[0] = HostLink(old.received, old.acked, bytes(old.unacked))
        self.ends[0].resync()
        self.flying = [bytearray(), bytearray()]


def damage(data, chance):
    start = chance.randrange(len(data) + 1)
    end = start + chance.choice([1, 7, 40, 100_000])
    data[start:end] = chance.choice([b"", chance.randbytes(5), link.MAGIC, data[start:end] * 2])


@settings(max_examples=200)
@given(st.integers())
def test_every_byte_arrives_once_and_in_order_whatever_happens_to_the_wire(seed):
    chance = random.Random(seed)
    wire = Wire()
    for _ in range(40):
        side = chance.randrange(2)
        # Half of the payloads look like the wire itself.
        payload = chance.choice(
            [chance.randbytes(chance.choice([1, 50, 70_000])), bytes(chance.choice(wire.flying)[:9000])]
        )
        wire.send(side, payload)
        wire.transmit(side)
        if chance.random() < 0.3:
            damage(wire.flying[side], chance)
        wire.carry(side, chance.choice([0, 1, 30, 5000, 1 << 20]))
        if chance.random() < 0.05:
            wire.move()
    wire.drain()
    wire.ends[0].resync()
    wire.drain()
    assert wire.given == wire.sent
    wire.ends[0].ping()
    wire.drain()
    assert not wire.ends[0].unacked
    assert not wire.ends[1].unacked


@pytest.mark.parametrize("side", [0, 1])
def test_a_stream_cut_at_any_byte_goes_on_after_a_move(side):
    for cut in range(60):
        wire = Wire()
        wire.send(side, b"twenty bytes of data")
        wire.transmit(side)
        wire.carry(side, cut)
        wire.move()
        wire.drain()
        assert wire.given == wire.sent


@pytest.mark.parametrize("side", [0, 1])
def test_a_ping_reveals_and_mends_a_lost_tail(side):
    wire = Wire()
    wire.send(side, b"last words")
    wire.ends[side].transmit()
    wire.ends[0].ping()
    wire.drain()
    assert wire.given[side] == b"last words"


def test_the_host_is_silent_until_the_guest_has_spoken():
    host = HostLink()
    host.send(b"early")
    host.ping()
    assert host.transmit() == b""


def test_an_unknown_version_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(link, "VERSION", 9)
        hello = GuestLink().transmit()
    with pytest.raises(ProtocolError, match="version 9"):
        HostLink().receive(hello)


def test_an_acknowledgement_of_bytes_never_sent_is_a_breach():
    wire = Wire()
    wire.ends[1].received += 1
    wire.send(1, b"x")
    with pytest.raises(ProtocolError, match="never sent"):
        wire.drain()


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.binary())), st.integers(1, 50))
def test_messages_survive_any_split_and_a_change_of_decoder(sent, step):
    stream = b"".join(messages.encode(*message) for message in sent)
    pending, decoded = b"", []
    for start in range(0, len(stream), step):
        decoder = messages.MessageDecoder(messages.MAX_CHUNK, pending)
        decoded += decoder.feed(stream[start : start + step])
        pending = bytes(decoder.pending)
    assert decoded == sent
