import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet_cli.console.workflow_commands import WorkflowCommandGuard
from tests.support.github import commands_in

PIECES = st.sampled_from([b":", b"::", b"#", b"##", b"[", b"\n", b"\r", b" ", b"\xc2", b"\xa0", b"x"])
WRITES = st.lists(st.tuples(st.booleans(), st.lists(PIECES, max_size=4).map(b"".join)), max_size=12)


def guarded(data):
    WorkflowCommandGuard(target := io.BytesIO()).write(data)
    return target.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        b"::error::x",
        b"ok\r \t::error::x",
        "\u3000::error::x".encode(),
        "\ufeff::error::x".encode(),
        "::error::x".encode("utf-16"),
        b"see ###[error]x",
    ],
)
def test_every_form_that_the_runner_obeys_is_escaped(data):
    assert commands_in(data)
    assert not commands_in(guarded(data))


@given(st.lists(WRITES, max_size=3), st.booleans())
def test_no_command_arises_across_writes_streams_or_invocations(invocations, merged):
    out = io.BytesIO()
    err = out if merged else io.BytesIO()
    for writes in invocations:
        guards = (first := WorkflowCommandGuard(out)), WorkflowCommandGuard(err, first)
        for stream, data in writes:
            guards[stream].write(data)
        for guard in guards:
            guard.finish()
    assert commands_in(out.getvalue()) == commands_in(err.getvalue()) == []


def test_other_output_passes_at_once_and_unchanged():
    data = b"test_a.py::test_b std::vector\n: a\n## Title [1]\n\xff\0 #"
    assert guarded(data) == data


def test_json_keeps_its_meaning():
    document = {"##[a]": ["::b::", "\\##[c]\n::d::"]}
    safe = guarded(json.dumps(document, indent=2).encode())
    assert (json.loads(safe), commands_in(safe)) == (document, [])
