import json
from types import SimpleNamespace

import pytest

from sandfleet import Cell, CellResult, LogChunk
from sandfleet.models.guest.code import CellError
from sandfleet.sandboxes.cells import CellResults
from sandfleet_scheduler.e2b.inside import executions
from sandfleet_scheduler.e2b.inside.executions import Execution, result_of


def printed(outputs):
    return [(each["type"], each["text"]) for each in outputs if "timestamp" in each]


def end(error=None, **facts):
    return Cell(b"", b"", CellResults(), error, "python", 1, **facts)


def test_output_goes_out_in_whole_lines_and_whole_characters():
    execution = Execution()
    pieces = [b"[1]", b" \xc3", b"\xa9\nre", b"st\xc3"]
    sent = [printed(execution.take(LogChunk("stdout", each, 1))) for each in pieces]
    assert sent == [[], [], [("stdout", "[1] é\n")], []]
    assert printed(execution.take(end())) == [("stdout", "rest\ufffd")]


def test_a_line_without_an_end_is_not_held_without_limit():
    assert printed(Execution().take(LogChunk("stdout", b"x" * 100_000, 1))) == [("stdout", "x" * 100_000)]


def test_a_line_that_keeps_growing_is_due_as_soon_as_one_that_rests(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now, time_ns=lambda: 0)
    monkeypatch.setattr(executions, "time", clock)
    execution, left = Execution(), []
    for step, data in enumerate([b".", b".", b".", b"\n.", b"\n"]):
        now = step / 4
        execution.take(LogChunk("stdout", data, 1))
        left.append(execution.patience)
    assert left == [0.5, 0.25, 0, 0.5, 0.5]


def test_a_new_kernels_first_complaint_is_held_until_it_is_known_to_run():
    execution = Execution(is_new_kernel=True)
    assert execution.take(LogChunk("stderr", b"one\n", 1)) == []
    assert printed(execution.flush()) == [("stderr", "one\n")]
    assert printed(execution.take(LogChunk("stderr", b"two\n", 1))) == [("stderr", "two\n")]


@pytest.mark.parametrize(
    ("given", "shown"), [("'a'", "a"), ('"it\'s"', "it's"), ("'", "'"), ("['a']", "['a']")]
)
def test_a_string_is_shown_without_its_quotes(given, shown):
    assert result_of(CellResult({"text/plain": given}))["text"] == shown


def test_numbers_that_json_lacks_become_null():
    result = result_of(CellResult({"e2b/data": '{"a": [NaN, -Infinity, 1e999, 1.5]}'}))
    assert json.dumps(result["data"]) == '{"a": [null, null, null, 1.5]}'


@pytest.mark.parametrize(
    "content",
    ["{", "[" * 100_000, '[{"a":' * 200 + "1" + "}]" * 200],
    ids=["cut short", "too deep", "too deep to be sure of writing"],
)
def test_what_only_claims_to_be_json_is_kept_as_text(content):
    result = result_of(CellResult({"application/json": content}))
    assert (result.get("json"), result["extra"]) == (None, {"application/json": content})


def test_lost_state_and_lost_output_are_said_once():
    notes = printed(Execution().take(end(state_lost=True, reason="a new kernel", truncated=True)))
    assert [text.split()[1] for _, text in notes] == ["a", "some"]
    died = CellError(name="KernelDied", value="it exited", traceback="KernelDied: it exited\n")
    assert printed(Execution().take(end(died, state_lost=True, reason="it exited"))) == []
