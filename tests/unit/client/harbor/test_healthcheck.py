"""An image's HEALTHCHECK gets as long as Docker gives it."""

from types import SimpleNamespace

import pytest

from sandfleet import ExecResult, HostError
from sandfleet.harbor import _commands
from sandfleet.models.oci.config import Healthcheck


class Box:
    """It has a clock of its own, and its probes end as `early` until the time `healthy_at`."""

    def __init__(self, monkeypatch, healthy_at, early):
        self.now, self.probes, self._healthy_at, self._early = 0, [], healthy_at, early
        monkeypatch.setattr(_commands, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(_commands, "asyncio", self)

    async def sleep(self, seconds):
        self.now += seconds

    async def exec(self, argv, **options):
        self.probes.append((self.now, argv))
        return self._early if self.now < self._healthy_at else ExecResult(0, b"", b"")


FAILS, HANGS = ExecResult(1, b"", b"refused"), ExecResult(137, b"", b"", timed_out=True)


@pytest.mark.parametrize("early", [FAILS, HANGS], ids=["fails", "hangs"])
@pytest.mark.parametrize(
    ("fields", "times"),
    [
        ({}, [0, 30, 60, 90]),
        ({"retries": 1, "interval": 10}, [0, 10]),
        ({"retries": 2, "start_period": 12}, [0, 5, 10, 15, 45]),
    ],
)
async def test_it_may_pass_at_dockers_last_probe_and_no_later(monkeypatch, fields, times, early):
    check = Healthcheck(test=("CMD-SHELL", "a | b"), **fields)
    await _commands.wait_until_healthy(box := Box(monkeypatch, times[-1], early), check, {})
    assert box.probes == [(each, ["/bin/sh", "-c", "a | b"]) for each in times]
    with pytest.raises(HostError, match="took over 30 s" if early.timed_out else "exited with 1: refused"):
        await _commands.wait_until_healthy(Box(monkeypatch, times[-1] + 1, early), check, {})


@pytest.mark.parametrize(("test", "probes"), [(("NONE",), []), (("CMD", "a", "b c"), [(0, ["a", "b c"])])])
async def test_a_healthy_image_does_not_wait(monkeypatch, test, probes):
    await _commands.wait_until_healthy(box := Box(monkeypatch, 0, FAILS), Healthcheck(test=test), {})
    assert box.probes == probes
