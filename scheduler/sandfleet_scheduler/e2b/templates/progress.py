"""A build's log and its end, in the steps of the definition that it was made from."""

import re
from collections.abc import AsyncGenerator, AsyncIterable
from itertools import accumulate
from typing import NamedTuple

from sandfleet import JobStatus, LogChunk

from . import marks

_LONGEST_LINE = 8192
# The fleet shortens an instruction, so it may end anywhere.
_COMMAND = re.compile(
    r'RUN \["/bin/sh", "-c", "(?:cd; )?eval \\"\$_E2B_RUN\\"", "((?:[^"\\]|\\.)*)(?:"\]|\\?$)?'
)
_COUNTED = re.compile(r"\[(\d+)/\d+\] (.*)", re.DOTALL)
_LOCATED = re.compile(r"line (\d+), (.*)", re.DOTALL)
_OWN = ("ARG ", "LABEL ", "USER ", "WORKDIR /")  # a user's WORKDIR is in quotes


class BuildLogLine(NamedTuple):
    step: str
    level: str
    message: str


def step_at(line: int, lines: str) -> str:
    """E2B counts steps from 1, between `base` and `finalize`."""
    ends = accumulate(map(int, filter(str.isdecimal, lines)))
    number = next((number for number, end in enumerate(ends) if line <= end), None)
    return "finalize" if number is None else str(number or "base")


def _readable(instruction: str) -> str:
    if command := _COMMAND.match(instruction):
        return "RUN " + re.sub(
            r"\\(.)", lambda each: {"n": "\n", "t": "\t"}.get(each[1], each[1]), command[1]
        )
    if instruction.startswith("RUN "):
        return "Setting up a user"
    return re.sub(r'^COPY --from=\S+|\\"', lambda each: "COPY" * each[0].startswith("COPY"), instruction)


async def log_lines(
    chunks: AsyncIterable[LogChunk], lines: str, *, ended: bool
) -> AsyncGenerator[BuildLogLine, None]:
    """What a longer log gives begins with what a shorter one gave, so the SDK can count what it has."""
    step, unfinished = "base", {"stdout": b"", "stderr": b""}

    def output(data: bytes) -> BuildLogLine:
        return BuildLogLine(step, "info", data.decode(errors="replace").rstrip("\r"))

    def rests() -> list[BuildLogLine]:
        found = [output(rest) for rest in unfinished.values() if rest]
        unfinished.update(stdout=b"", stderr=b"")
        return found

    async for chunk in chunks:
        if chunk.stream != "notice":
            *whole, rest = (unfinished[chunk.stream] + chunk.data).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                whole, rest = [*whole, rest], b""
            unfinished[chunk.stream] = rest
            for data in whole:
                yield output(data)
            continue
        for rest_of_line in rests():
            yield rest_of_line
        if not (counted := _COUNTED.fullmatch(text := chunk.data.decode(errors="replace"))):
            yield BuildLogLine(step, "info", text)
            continue
        step = step_at(int(counted[1]) + 1, lines)  # FROM is not counted
        if not counted[2].startswith(_OWN):
            yield BuildLogLine(step, "info", f"[{step}] {_readable(counted[2])}")
    for rest_of_line in rests() if ended else ():
        yield rest_of_line


def state_of(job: JobStatus) -> str:
    """E2B's `waiting` is for a build whose steps have not arrived, and not for one in a queue."""
    return "building" if not job.done else "ready" if job.state == "succeeded" else "error"


def failure(job: JobStatus, last_step: str) -> tuple[str, str]:
    """The step that failed, and why. `last_step` is the one that its log ends in."""
    reason = job.reason or f"the build ended as {job.state}"
    if not (located := _LOCATED.fullmatch(reason)):
        return last_step, reason
    step, rest = step_at(int(located[1]), job.labels.get(marks.LINES, "")), located[2]
    # A RUN is quoted up to its 80th character, and any other instruction only by its name.
    end = rest.find('"]: ', 0, 82) + 2 if '"]: ' in rest[:82] else 80
    if rest.startswith("RUN ["):
        rest = _readable(rest[:end]) + "..." * (not rest[:end].endswith('"]')) + rest[end:]
    return step, f"step {step} failed. {rest}"
