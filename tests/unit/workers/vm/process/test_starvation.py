import pytest

from sandfleet_workers.vm.process.starvation import Starvation, ThreadTimes


def running_time(cpus, *each_second):
    """Of 100 seconds, in each of which its threads run and wait for so long."""
    starvation = Starvation(cpus)
    for second in range(1, 101):
        threads = {
            str(n): ThreadTimes(ran * second, waited * second) for n, (ran, waited) in enumerate(each_second)
        }
        starvation.add(1, threads)
    return 100 - starvation.seconds


@pytest.mark.parametrize(
    ("cpus", "threads", "counted"),
    [
        pytest.param(1, [(0, 0)], 100, id="asleep"),
        pytest.param(1, [(0.1, 0.9), (0, 0.3)], 10, id="beside busy neighbours"),
        pytest.param(4, [(0.5, 0.5), (0, 0), (0, 0), (0, 0)], 50, id="one of its CPUs is busy"),
        pytest.param(2, [(0.25, 0.75)] * 8, 100, id="crowding itself"),
        pytest.param(1, [(0, 1)], 2, id="never run"),
    ],
)
def test_only_a_wait_for_others_is_taken_off_and_never_all_of_the_time(cpus, threads, counted):
    assert running_time(cpus, *threads) == pytest.approx(counted)


def test_waits_cannot_be_saved_up():
    starvation = Starvation(1)
    for _ in range(100):
        starvation.add(1, {"1": ThreadTimes(0, 1000)})
    assert starvation.seconds < 4
