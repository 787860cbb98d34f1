import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet import Conflict
from sandfleet.models.guest.processes import InputQuery, OutputQuery
from sandfleet_workers.sandbox.session.inbox import Inbox
from sandfleet_workers.sandbox.session.outbox import KEPT, Outbox
from sandfleet_workers.sandbox.session.state import InboxState, OutboxState

BLOCK = 64 * 1024


async def read(outbox, **reading):
    return [piece async for batch in outbox.read(OutputQuery(**reading)) for piece in batch]


async def flood(outbox, blocks):
    for number in range(blocks):
        outbox.append(1, bytes([number]) * BLOCK)
        await outbox.room()
    outbox.finish()


def restored(outbox):
    return Outbox(OutboxState.model_validate_json(outbox.save().model_dump_json()))


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=20))), st.integers(0, 100))
async def test_any_cursor_gives_exactly_the_rest_also_after_a_restore(writes, cursor):
    outbox = Outbox(OutboxState())
    for stream, data in writes:
        outbox.append(stream, data)
    cursor = min(cursor, outbox.end)
    pieces = await read(restored(outbox), cursor=cursor)
    written = [(stream, byte) for stream, data in writes for byte in data]
    assert [(piece.stream, byte) for piece in pieces for byte in piece.data] == written[cursor:]


async def test_unfollowed_output_keeps_only_its_latest():
    outbox = Outbox(OutboxState())
    await flood(outbox, 40)
    pieces = await read(outbox)
    assert (pieces[0].start, pieces[-1].end) == (40 * BLOCK - KEPT, 40 * BLOCK)


async def test_tiny_writes_to_both_streams_are_bounded_too():
    outbox = Outbox(OutboxState())
    for number in range(10_000):
        outbox.append(1 + number % 2, b"x")
    assert len(await read(outbox)) == 4096


async def test_a_follower_holds_the_writer_back_and_can_ask_again_for_a_lost_response():
    outbox = Outbox(OutboxState())
    outbox.hold("me", 0, 600)
    writing, received = asyncio.create_task(flood(outbox, 100)), b""
    while len(received) < 100 * BLOCK:
        await read(outbox, cursor=len(received), follow=True, reader="me")
        again = await read(outbox, cursor=len(received), follow=True, reader="me")
        assert outbox.size <= KEPT + BLOCK
        assert again[0].start == len(received)
        received += b"".join(piece.data for piece in again)
    await writing
    assert received == b"".join(bytes([number]) * BLOCK for number in range(100))


async def test_a_hold_survives_a_restore():
    outbox = Outbox(OutboxState())
    outbox.hold("me", 0, 600)
    outbox = restored(outbox)
    for _ in range(20):
        outbox.append(1, bytes(BLOCK))
    assert outbox.start == 0


async def test_the_writer_goes_on_once_its_follower_stays_away():
    outbox = Outbox(OutboxState())
    outbox.hold("me", 0, 0.01)
    await flood(outbox, 40)
    assert outbox.start > 0


async def test_a_cursor_past_the_end_is_refused():
    with pytest.raises(Conflict, match="past the output"):
        await read(Outbox(OutboxState()), cursor=1)


class Sink:
    def __init__(self):
        self.data, self.ends = b"", 0

    async def write(self, data):
        self.data += data

    def close_input(self):
        self.ends += 1


async def test_repeated_and_overlapping_input_is_taken_once():
    inbox, sink = Inbox(InboxState()), Sink()
    feeding = asyncio.create_task(inbox.feed(sink))
    for offset, data, close in [(0, b"ab", False), (0, b"ab", False), (1, b"bcd", True), (1, b"bcd", True)]:
        status = await inbox.put(InputQuery(offset=offset, close=close), data)
    await feeding
    assert (sink.data, sink.ends, status.offset, status.open) == (b"abcd", 1, 4, False)


async def test_writers_neither_lose_nor_double_each_other_s_input():
    inbox, sink = Inbox(InboxState()), Sink()
    feeding = asyncio.create_task(inbox.feed(sink))
    for writer, offset, data in [("a", 0, b"1"), ("b", 0, b"2"), ("a", 0, b"1"), ("a", 1, b"3")]:
        await inbox.put(InputQuery(writer=writer, offset=offset), data)
    await inbox.put(InputQuery(offset=0, close=True), b"")
    await feeding
    assert sink.data == b"123"


async def test_input_with_a_gap_is_refused():
    with pytest.raises(Conflict, match="offset 0"):
        await Inbox(InboxState()).put(InputQuery(offset=1), b"x")


async def test_input_that_finds_no_room_is_not_taken_and_does_not_close():
    inbox = Inbox(InboxState(offset=1, pending=b"a"))
    status = await inbox.put(InputQuery(offset=0, close=True, wait=0), b"b")
    assert (status.offset, status.open) == (0, True)


async def test_a_restore_goes_on_with_the_input_that_the_guest_lacks():
    inbox, sink = Inbox(InboxState(offset=2)), Sink()
    await inbox.put(InputQuery(offset=0, close=True), b"cdef")
    await Inbox(InboxState.model_validate_json(inbox.save(sent=3).model_dump_json())).feed(sink)
    assert (sink.data, sink.ends) == (b"def", 1)
