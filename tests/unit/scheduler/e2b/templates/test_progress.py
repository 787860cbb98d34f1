"""A build's log and failure, in E2B's steps."""

from types import SimpleNamespace

import pytest

from sandfleet import LogChunk
from sandfleet.models.dockerfile.syntax import instructions
from sandfleet_scheduler.e2b.templates import marks
from sandfleet_scheduler.e2b.templates.progress import failure, log_lines
from sandfleet_scheduler.e2b.templates.recipe import Base, translate
from sandfleet_scheduler.e2b.templates.steps import Definition
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_workers.attempt.builds.step_vms import StepFailed


def build_of(command):
    """Its label, and its RUN as a worker reads it."""
    definition = Definition.model_validate({"steps": [{"type": "RUN", "args": [command]}]})
    recipe, lines = translate(definition, Base("e2b@1", True, marks.Marks()), marks.Marks(), {})
    return lines, next(each for each in instructions(recipe["dockerfile"]) if each.name == "RUN")


async def read(chunks, lines, *, ended):
    async def stream():
        for name, data in chunks:
            yield LogChunk(name, data, 1)

    return [(each.step, each.message) async for each in log_lines(stream(), lines, ended=ended)]


async def test_a_log_is_whole_lines_and_only_ever_grows():
    lines, run = build_of('echo "hi"')
    chunks = [
        ("notice", b"FROM e2b@1"),
        ("notice", b"[1/9] ARG _E2B_NEWLINE"),
        ("notice", f"[{run.line - 1}/9] {run}".encode()),
        ("stdout", b"one\r\ntw"),
        ("stderr", b"caf\xc3"),
        ("stdout", b"o\n"),
        ("stderr", b"\xa9"),
        ("notice", f"[{run.line}/9] LABEL a=b".encode()),
        ("stdout", b"last"),
    ]
    whole = await read(chunks, lines, ended=True)
    of_run = [("1", each) for each in ('[1] RUN echo "hi"', "one", "two", "café")]
    assert whole == [("base", "FROM e2b@1"), *of_run, ("finalize", "last")]
    for count in range(len(chunks)):
        part = await read(chunks[:count], lines, ended=False)
        assert part == whole[: len(part)]


@pytest.mark.parametrize("length", range(20, 36))
def test_a_failure_names_its_step_and_its_command_however_that_was_cut(length):
    lines, run = build_of("x" * length + '"')
    reason = StepFailed(run, Outcome("failed", exit_code=3)).outcome.reason
    step, message = failure(SimpleNamespace(reason=reason, labels={marks.LINES: lines}), "base")
    assert step == "1"
    assert (
        message.rstrip("0123456789").removesuffix(": it exited with ").rstrip('x".') == "step 1 failed. RUN "
    )


def test_a_failure_with_no_line_belongs_to_the_step_that_the_log_ends_in():
    assert failure(SimpleNamespace(reason=None, state="cancelled"), "2") == (
        "2",
        "the build ended as cancelled",
    )
