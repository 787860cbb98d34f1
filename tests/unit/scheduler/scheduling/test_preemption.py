from sandfleet_scheduler.scheduling.placement import place
from sandfleet_scheduler.scheduling.preemption import Preemption
from sandfleet_store.ledger.scheduling.view import (
    Lane,
    LaneHead,
    LaneKey,
    Preemptible,
    ResourceVector,
    Share,
    View,
    WorkerRecord,
)

GUARD = 10


def key(priority, cpus=1, compat=""):
    return LaneKey(priority, "a", "base@1", cpus, 128, 64, compat)


def running(name, priority=10, *, cpus=1, worker="w", ran=100, **more):
    return Preemptible(name, key(priority, cpus), worker, ran, **more)


def host(name="w", cpus=1, used=None, compat="x"):
    used = cpus if used is None else used
    return WorkerRecord(
        name, ResourceVector(cpus, cpus, 9999, 9999), ResourceVector(0, used, 0, 0), compat=compat
    )


def lane(key, jobs=1, prefer=None):
    return Lane(key, jobs, [LaneHead(f"{key.priority}-{n}", n, 0, None, prefer) for n in range(jobs)])


def plan(hosts, lanes, victims=(), share=None):
    preemption = Preemption(victims, GUARD)
    choices = place(View(hosts, lanes, {"a": share or Share()}), 10, preemption)
    return [(choice.job, choice.worker) for choice in choices], preemption.chosen


def test_the_least_urgent_job_in_the_fleet_is_frozen():
    victims = [running("ten", 10), running("five", 5, worker="v"), running("seven", 7, worker="v")]
    assert plan([host(), host("v", 2)], [lane(key(90))], victims) == ([], ["five"])


def test_nothing_is_frozen_while_any_worker_has_room():
    assert plan([host(), host("v", used=0)], [lane(key(90))], [running("low")]) == ([("90-0", "v")], [])


def test_a_job_is_not_frozen_for_one_of_its_own_priority():
    assert plan([host()], [lane(key(10))], [running("low", 10)]) == ([], [])


def test_each_urgent_job_freezes_one_and_no_more():
    victims = [running(name) for name in "abc"]
    assert plan([host(cpus=3)], [lane(key(90), 2)], victims) == ([], ["a", "b"])


def test_room_that_is_being_freed_is_not_made_twice():
    victims = [running("going", asked=True), running("other")]
    assert plan([host(cpus=2)], [lane(key(90))], victims) == ([], [])
    assert plan([host(cpus=2)], [lane(key(90), 2)], victims) == ([], ["other"])


def test_nothing_is_frozen_where_that_would_not_be_enough():
    assert plan([host(cpus=4)], [lane(key(90, cpus=4))], [running("a"), running("b")]) == ([], [])


def test_small_jobs_are_spared_where_a_large_one_has_to_go_anyway():
    victims = [running("small", 1), running("large", 5, cpus=3)]
    assert plan([host(cpus=4)], [lane(key(90, cpus=3))], victims) == ([], ["large"])


def test_room_made_for_an_urgent_job_is_not_given_to_a_lesser_one():
    lanes = [lane(key(90, cpus=2)), lane(key(10))]
    assert plan([host(cpus=2, used=1)], lanes, [running("low")]) == ([], ["low"])


def test_a_resumed_job_runs_a_while_and_longer_each_time():
    def frozen(**history):
        return plan([host()], [lane(key(90))], [running("low", **history)])[1] == ["low"]

    assert frozen(ran=0, suspensions=0)
    assert not frozen(ran=GUARD - 1, suspensions=1)
    assert frozen(ran=GUARD, suspensions=1)
    assert not frozen(ran=GUARD, suspensions=2)
    assert frozen(ran=6 * GUARD, suspensions=1000)


def test_a_job_past_its_quota_freezes_nothing():
    share = Share(max_cpus=1, used=ResourceVector(1, 1, 128, 64))
    assert plan([host()], [lane(key(90))], [running("low")], share) == ([], [])


def test_a_snapshot_goes_to_its_last_worker_and_else_to_a_compatible_one():
    hosts = [host("other", 9, 0, compat="y"), host("idle", 9, 0), host("last", 9, 8)]
    assert plan(hosts, [lane(key(50, compat="x"), 2, prefer="last")])[0] == [
        ("50-0", "last"),
        ("50-1", "idle"),
    ]
    assert plan(hosts, [lane(key(50, compat="z"))])[0] == []
