from types import SimpleNamespace

import pytest

from sandfleet_cli.embedded import layout, stall


@pytest.fixture
def stalls_at(monkeypatch):
    """The second at which a worker is given up, given what holds at each second."""

    def stalls_at(moved=lambda now: 0, left=lambda now: 1, full=lambda now: False):
        now = 0
        monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(stall, "traffic", lambda pid: (moved(now), 0))
        monkeypatch.setattr(layout, "is_full", lambda home: full(now))
        watch = stall.StallDetector(1, None, 1)
        for now in range(600):
            if watch.has_stalled(left(now)):
                return now
        return None

    return stalls_at


def busy(now):
    return now * 10**7


def test_down_waits_for_a_worker_that_moves_data_or_gets_rid_of_vms(stalls_at):
    assert stalls_at(moved=busy) is None
    assert stalls_at(left=lambda now: 100 - now // 20) is None


def test_down_gives_up_on_a_worker_that_only_logs(stalls_at):
    assert stalls_at(moved=lambda now: now * 1000) == 31


def test_down_gives_up_on_a_worker_whose_tries_fill_the_disk(stalls_at):
    assert stalls_at(moved=busy, full=lambda now: now == 5) == 16
