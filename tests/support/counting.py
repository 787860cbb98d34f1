"""Follows a guest's process that prints 1, 2, 3 and so on, through snapshots."""

import pytest


async def read_more(machine, number, output, *, lines):
    wanted = output.count(b"\n") + lines
    async for stream, data in machine.guest.process(number).output():
        assert stream == 1, data
        output += data
        if output.count(b"\n") >= wanted:
            return
    pytest.fail("the process has ended")


def assert_counts(output):
    lines = bytes(output).split(b"\n")[:-1]
    assert lines == [b"%d" % number for number in range(1, len(lines) + 1)]
