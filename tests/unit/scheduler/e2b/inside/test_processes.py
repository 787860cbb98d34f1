"""Calls that name a process which has ended."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from sandfleet import NotFound, ProcessStatus
from sandfleet_scheduler.e2b.inside import processes

ASKED = SimpleNamespace(process=SimpleNamespace(pid=7), signal=9)


class Ended:
    """A sandbox and its one process."""

    def __init__(self, ago):
        then = datetime.now(UTC) - timedelta(seconds=ago)
        facts = {"running": False, "input_open": False, "output_size": 0, "dropped": 0, "exit_code": 3}
        self.last_status = ProcessStatus(
            id="a", command="", pid=7, started_at=then, finished_at=then, **facts
        )
        self.box = self

    async def processes(self):
        return [self.last_status]

    def process(self, id):
        return self

    async def logs(self, **_):
        for chunk in ():
            yield chunk


async def test_connecting_to_one_that_has_just_ended_gives_its_exit_code():
    start, end = [each["event"] async for each in processes.connect(Ended(0), ASKED, None)]
    assert (start, end["end"]["exitCode"]) == ({"start": {"pid": 7}}, 3)


async def test_it_takes_no_signal_and_is_soon_forgotten():
    with pytest.raises(NotFound):
        await processes.send_signal(Ended(0), ASKED)
    with pytest.raises(NotFound):
        await anext(processes.connect(Ended(31), ASKED, None))
