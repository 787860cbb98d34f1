from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from sandfleet_store.log_format import (
    LONGEST,
    NOTICE,
    SEGMENT,
    STDERR,
    STDOUT,
    LogDecoder,
    frames,
    segment_key,
)

LONG = st.sampled_from([LONGEST, LONGEST + 1, 2 * LONGEST + 7]).map(lambda size: b"\x01" * size)
WRITES = st.lists(st.tuples(st.sampled_from([STDOUT, STDERR, NOTICE]), st.binary() | LONG), max_size=8)


def encoded(writes):
    return b"".join(frame for stream, data in writes for frame in frames(stream, data))


def interleaving(pieces):
    """The bytes, and the stream of each, however they are grouped."""
    return b"".join(data for _, data, *_ in pieces), b"".join(bytes([s]) * len(d) for s, d, *_ in pieces)


@given(WRITES, st.data())
def test_a_log_cut_anywhere_reads_back_the_same_and_resumes_at_every_offset(writes, data):
    log, decoder = encoded(writes), LogDecoder()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(log)), max_size=6)))
    read = [piece for start, end in pairwise([0, *cuts, len(log)]) for piece in decoder.feed(log[start:end])]
    assert interleaving(read) == interleaving(writes)
    for count, (_, _, offset) in enumerate(read, 1):
        rest = LogDecoder(offset).feed(log[offset:])
        assert interleaving(read[:count] + rest) == interleaving(writes)
        assert (rest[-1][2] if rest else offset) == len(log)


def test_neighbouring_output_is_joined_but_notices_are_not():
    log = encoded([(STDOUT, b"a"), (STDOUT, b"b"), (NOTICE, b"c"), (NOTICE, b"d")])
    assert LogDecoder().feed(log) == [(STDOUT, b"ab", 8), (NOTICE, b"c", 12), (NOTICE, b"d", 16)]


def test_format_1_stays_as_stored_logs_have_it():
    assert encoded([(STDOUT, b"hi"), (STDERR, b"!"), (NOTICE, b"n")]) == b"\1\0\2hi\2\0\1!\3\0\1n"
    assert SEGMENT == 2**20
    assert [segment_key("p/", at) for at in (SEGMENT - 1, SEGMENT)] == ["p/log-v1/000000", "p/log-v1/000001"]
