import json
import random

import pytest

from sandfleet_workers.sandbox.code import framing
from sandfleet_workers.sandbox.code.framing import LOST, Splitter

MARK = framing.new_mark()


def lines(*fields, size=4000):
    message = ("\x02" + "\t".join(map(json.dumps, fields)) + "\x03").encode()
    return [MARK.encode() + message[at : at + size] + b"\n" for at in range(0, len(message), size)]


def split(*chunks):
    """The output and the messages, with a snapshot after each chunk."""
    state, found = None, []
    for chunk in chunks:
        splitter = Splitter(MARK, state)
        found += splitter.feed(chunk)
        state = splitter.save()
    output = b"".join(each for each in found if isinstance(each, bytes))
    return output, [each for each in found if not isinstance(each, bytes)]


@pytest.mark.parametrize("seed", range(20))
def test_output_and_messages_are_told_apart_however_they_are_mixed_and_cut(seed):
    chance, messages = random.Random(seed), [("value", "text/plain", "é\t\n\x02\x03" * 9), ("end",)]
    noise, stream, output = [b"\n", b"\x1e", MARK[:5].encode() + b"!", b"\x02", b"text"], b"", b""
    for line in [line for message in messages for line in lines(*message, size=30)]:
        between = b"".join(chance.choices(noise, k=3))
        stream, output = stream + between + line, output + between
    cuts = sorted(chance.sample(range(len(stream)), 60))
    chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert split(*chunks) == (output, messages)


def test_a_message_that_was_cut_off_or_is_too_large_is_lost_and_the_next_is_not(monkeypatch):
    monkeypatch.setattr(framing, "LARGEST_MESSAGE", 10_000)
    assert split(lines("value", "x" * 5000)[0], *lines("end")) == (b"", [LOST, ("end",)])
    assert split(*lines("value", "x" * 20_000), *lines("end")) == (b"", [LOST, ("end",)])


@pytest.mark.parametrize("body", [b"", b"[[]]", b'"open', b'"\xff"', b"\t".join([b'""'] * 66)])
def test_only_a_few_strings_are_a_message(body):
    assert split(MARK.encode() + b"\x02" + body + b"\x03\n") == (b"", [LOST])


def test_a_mark_without_an_end_of_line_is_not_held_back_for_ever():
    text = MARK.encode() + b"x" * 5000
    assert split(text) == (text, [])
