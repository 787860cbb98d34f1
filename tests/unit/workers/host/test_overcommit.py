import random

import pytest

from sandfleet_workers.host.overcommit import Overcommit, SandboxUse

CAPACITY, MARGIN = 8192, 512


@pytest.fixture
def judge():
    policy = Overcommit(CAPACITY, host_cpus=2)
    return lambda uses, jobs=0: policy.judge(jobs + sum(each.reserved for each in uses.values()), uses)


def sandboxes(count, used):
    return {str(number): SandboxUse(1024, used, idle_for=number) for number in range(count)}


def test_what_sandboxes_do_not_use_is_offered_but_for_two_margins(judge):
    assert judge(sandboxes(1, 64)) == ({"0": 0}, [], set())
    offered = sum(judge(sandboxes(10, 64)).unused.values())
    assert 0 <= 10 * 960 - 2 * MARGIN - offered < 100


def test_nothing_is_frozen_while_all_that_is_reserved_fits(judge):
    assert judge(sandboxes(8, 1024))[1:] == ([], set())


def test_under_pressure_the_longest_idle_go_and_only_those_that_grow_on_are_stopped(judge):
    uses = sandboxes(20, 390)
    assert judge(uses)[1:] == (["19", "18"], set())
    uses |= {name: uses[name]._replace(leaving_for=0.0) for name in ("19", "18")}
    uses["0"] = SandboxUse(1024, 450)
    assert judge(uses)[1:] == ([], {"0"})
    del uses["19"], uses["18"]
    assert judge(uses)[1:] == ([], set())


def test_others_go_in_place_of_one_whose_freeze_does_not_end(judge):
    uses = sandboxes(10, 400) | {"stuck": SandboxUse(4096, 4000, leaving_for=1.0)}
    assert judge(uses).freeze == []
    assert judge(uses | {"stuck": SandboxUse(4096, 4000, leaving_for=11.0)}).freeze == ["9", "8", "7"]


def test_of_busy_sandboxes_the_largest_goes(judge):
    uses = {name: SandboxUse(4096, used) for name, used in {"a": 1000, "b": 4000, "c": 2800}.items()}
    assert judge(uses).freeze == ["b"]


@pytest.mark.parametrize("seed", range(20))
def test_real_use_stays_within_the_capacity_though_no_freeze_ever_ends(judge, seed):
    dice, uses, jobs = random.Random(seed), {}, 0
    for step in range(300):
        offered, freeze, stop = judge(uses, jobs)
        uses |= {name: uses[name]._replace(leaving_for=0.0) for name in freeze}
        room = CAPACITY - jobs - sum(each.reserved - offered[name] for name, each in uses.items())
        running = sorted(uses.keys() - stop)
        for name in dice.sample(running, min(2, len(running))) * (step > 30):  # one for each CPU
            uses[name] = uses[name]._replace(used=min(uses[name].used + dice.randrange(80), 1024))
        if room >= 1024 and dice.random() < 0.05:
            jobs += 1024
        elif room >= 1024:
            uses[str(step)] = SandboxUse(1024, 60)
        assert jobs + sum(each.used for each in uses.values()) <= CAPACITY
    assert jobs + 1024 * len(uses) > 2 * CAPACITY
    assert stop
