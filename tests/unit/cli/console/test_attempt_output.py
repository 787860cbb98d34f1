"""What standard output holds after a job has started again."""

import os
import sys
from contextlib import ExitStack

import pytest

from sandfleet import LogChunk
from sandfleet_cli.console.follow import OutputPrinter


@pytest.fixture
def play(monkeypatch, tmp_path):
    """Shows attempts, each a list of pieces, and returns whether the reader got a mixture."""

    def play(stdout, attempts, *, stderr=None, between=lambda: None):
        with monkeypatch.context() as patch, (tmp_path / "stderr").open("w") as own:
            patch.setattr(sys, "stdout", stdout)
            patch.setattr(sys, "stderr", stderr or own)
            relay = OutputPrinter()
            for number, pieces in enumerate(attempts, 1):
                relay.show(LogChunk("notice", b"starting", number))
                for piece in pieces:
                    relay.show(LogChunk("stdout", piece, number))
                between()
            return relay.mixed_attempts("job_1")

    monkeypatch.delenv("CI", raising=False)
    return play


def through_a_pipe(play, attempts, *, shared=False):
    near, far = os.pipe()
    with open(near, "rb") as reader:
        with open(far, "w") as writer:
            mixed = play(writer, attempts, stderr=writer if shared else None)
        return reader.read(), mixed


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("last", [[b"two", b"!"], []])
def test_a_file_ends_with_the_last_attempt_after_what_it_held_before(play, tmp_path, mode, last):
    with (tmp_path / "f").open(mode) as file:
        print("before", file=file, flush=True)
        assert not play(file, [[b"the first", b" attempt"], [b"x"], last])
    assert (tmp_path / "f").read_bytes() == b"before\n" + b"".join(last)


def test_what_another_program_added_to_the_file_stays(play, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context((tmp_path / "f").open("a")) for _ in range(2))
        assert play(ours, [[b"1"], [b"2"]], between=lambda: print("-", file=theirs, end="", flush=True))
    assert (tmp_path / "f").read_text() == "1-2-"


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([[b"ab", b"c"], [b"a"], [b"a", b"bcd", b"e"]], (b"abcde", False)),
        ([[], [b"a"]], (b"a", False)),
        ([[b"abc"], [b"a", b"bX", b"Y"]], (b"abcabXY", True)),
        ([[b"abc"], [b"ab"]], (b"abc", True)),
        ([[b"abc"], []], (b"abc", True)),
    ],
)
def test_a_pipe_gets_repeated_bytes_once_and_any_difference_is_a_failure(play, attempts, expected):
    assert through_a_pipe(play, attempts) == expected


def test_a_log_shows_every_attempt_and_does_not_fail(play, monkeypatch):
    data, mixed = through_a_pipe(play, [[b"one\n"], [b"one\ntwo\n"], [b"3\n"]], shared=True)
    assert (data.replace(b"sandfleet: starting\n", b""), mixed) == (b"one\none\ntwo\n3\n", False)
    monkeypatch.setenv("CI", "true")
    assert through_a_pipe(play, [[b"one\n"], [b"two\n"]]) == (b"one\ntwo\n", False)
