import pytest

from sandfleet_cli.console import interrupts
from sandfleet_cli.console.interrupts import Interrupts


def interrupts_on(step):
    try:
        step()
    except KeyboardInterrupt:
        return True
    return False


@pytest.mark.parametrize(("same_stop", "again"), [(3600, False), (-1, True)], ids=["a volley", "later"])
def test_only_a_later_signal_breaks_off_the_cleaning_up(monkeypatch, same_stop, again):
    monkeypatch.setattr(interrupts, "_SAME_STOP", same_stop)
    signals = Interrupts()
    assert [interrupts_on(signals.arrived) for _ in range(2)] == [True, again]


def test_a_held_signal_arrives_on_release():
    signals = Interrupts()
    steps = signals.hold, signals.release, signals.hold, signals.arrived, signals.release
    assert list(map(interrupts_on, steps)) == [False, False, False, False, True]
