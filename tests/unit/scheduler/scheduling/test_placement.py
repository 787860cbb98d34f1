import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import pytest

from sandfleet_scheduler.scheduling.placement import place
from sandfleet_store.ledger.scheduling.view import (
    Lane,
    LaneHead,
    LaneKey,
    ResourceVector,
    Share,
    View,
    WorkerRecord,
    machine_kind,
)

OVERTAKE_FOR = 10
KIND = machine_kind("base@1", 1, 128, 64)


def host(name, cpus, memory=65536, disk=65536, **more):
    return WorkerRecord(name, ResourceVector(cpus, cpus, memory, disk), **more)


@dataclass
class Job:
    id: str
    seq: int
    key: LaneKey
    queued: int
    lasts: int
    avoid: str | None
    started: int | None = None
    worker: str | None = None


class Simulation:
    """Keeps the books as the ledger does, and checks every choice against capacity and quota."""

    def __init__(self, *hosts, depth=32, shared=False, **shares):
        self.hosts = {each.name: each for each in hosts}
        self.shares, self._shared = defaultdict(Share, shares), shared
        self.queued, self.running, self.started = {}, [], []
        self.now, self._floor, self._depth, self._seq = 0, 0.0, depth, itertools.count()

    def submit(self, tenant="a", *, priority=50, cpus=1, memory=128, disk=64, lasts=1, avoid=None):
        seq, key = next(self._seq), LaneKey(priority, tenant, "base@1", cpus, memory, disk)
        job = self.queued[f"job_{seq}"] = Job(f"job_{seq}", seq, key, self.now, lasts, avoid)
        return job

    def backlog(self, count, *arguments, **fields):
        return [self.submit(*arguments, **fields) for _ in range(count)]

    def schedule(self):
        before = len(self.started)
        while choices := place(self._view(), OVERTAKE_FOR):
            for choice in choices:
                self._start(self.queued.pop(choice.job), choice)
        return self.started[before:]

    def run(self, seconds):
        for _ in range(seconds):
            self.schedule()
            self.now += 1
            for job in [job for job in self.running if job.started + job.lasts <= self.now]:
                self.running.remove(job)
                self._charge(job, ResourceVector.minus)

    def _view(self):
        lanes = defaultdict(list)
        for job in self.queued.values():
            lanes[job.key].append(LaneHead(job.id, job.seq, self.now - job.queued, job.avoid))
        return View(
            list(self.hosts.values()),
            [Lane(key, len(heads), heads[: self._depth]) for key, heads in lanes.items()],
            {key.tenant: self.shares[key.tenant] for key in lanes},
            self._floor,
            shared=self._shared,
        )

    def _start(self, job, choice):
        job.started, job.worker, self._floor = self.now, choice.worker, choice.floor
        self._charge(job, ResourceVector.plus, turn=choice.turn)
        self.running.append(job)
        self.started.append(job)
        chosen, share = self.hosts[job.worker], self.shares[job.key.tenant]
        assert chosen.state == "ready"
        assert all(used <= most for used, most in zip(chosen.used, chosen.capacity, strict=True))
        assert share.allows(share.used)

    def _charge(self, job, change, **more):
        chosen, share = self.hosts[job.worker], self.shares[job.key.tenant]
        self.hosts[job.worker] = replace(chosen, used=change(chosen.used, job.key.need))
        self.shares[job.key.tenant] = replace(share, used=change(share.used, job.key.need), **more)


def tenants(jobs):
    return Counter(job.key.tenant for job in jobs)


def test_one_point_of_priority_passes_a_whole_queue():
    fleet = Simulation(host("h", 1))
    earlier, urgent = fleet.backlog(5), fleet.submit("b", priority=51)
    fleet.run(6)
    assert fleet.started == [urgent, *earlier]


def test_priority_beats_weight():
    fleet = Simulation(host("h", 4), heavy=Share(weight=10_000))
    fleet.backlog(4, "heavy")
    urgent = fleet.backlog(4, "light", priority=51)
    assert fleet.schedule() == urgent


@pytest.mark.parametrize("depth", [1, 3, 32])
def test_a_tenants_jobs_start_in_order_across_shapes(depth):
    fleet = Simulation(host("h", 20), depth=depth)
    jobs = [fleet.submit(memory=memory) for memory in [128] * 7 + [256, 128, 512] * 4]
    assert fleet.schedule() == jobs


def test_many_slots_are_shared_by_weight():
    fleet = Simulation(host("h1", 8), host("h2", 8), a=Share(weight=3))
    fleet.backlog(200, "b", lasts=3)
    fleet.backlog(200, "a", lasts=2)
    for _ in range(20):
        fleet.schedule()
        assert tenants(fleet.running) == {"a": 12, "b": 4}
        fleet.run(1)


def test_one_slot_is_shared_by_weight_over_time():
    fleet = Simulation(host("h", 1), a=Share(weight=4), b=Share(weight=2))
    for tenant in "cba":
        fleet.backlog(50, tenant)
    fleet.run(70)
    assert tenants(fleet.started) == {"a": 40, "b": 20, "c": 10}


def test_an_idle_tenant_saves_up_no_turns():
    fleet = Simulation(host("h", 1))
    fleet.backlog(60, "a")
    fleet.run(30)
    fleet.backlog(30, "b")
    fleet.run(10)
    assert tenants(fleet.started[30:]) == {"a": 5, "b": 5}


def test_a_share_is_measured_in_the_resource_that_a_tenant_uses_most():
    fleet = Simulation(host("h", 12, memory=12 * 1024))
    fleet.backlog(12, "memory", memory=3072)
    fleet.backlog(12, "cpu")
    assert tenants(fleet.schedule()[:8]) == {"memory": 2, "cpu": 6}


@pytest.mark.parametrize("quota", [{"max_cpus": 2}, {"max_memory": 300}])
def test_a_tenant_at_its_quota_leaves_the_rest_to_others(quota):
    fleet = Simulation(host("h", 8), a=Share(**quota))
    fleet.backlog(8, "a", priority=90)
    fleet.backlog(8, "b", priority=10)
    assert tenants(fleet.schedule()) == {"a": 2, "b": 6}


def test_a_warm_vm_is_preferred_then_a_snapshot_then_idleness():
    fleet = Simulation(
        host("busy", 2, used=ResourceVector(1, 1, 0, 0)),
        host("idle", 1),
        host("snapshot", 1, bases=frozenset({KIND})),
        host("warm", 8, used=ResourceVector(6, 6, 0, 0), warm={KIND: 1}),
    )
    fleet.backlog(5)
    assert [job.worker for job in fleet.schedule()] == ["warm", "snapshot", "idle", "busy", "warm"]


@pytest.mark.parametrize(("disk", "chosen"), [(100, "warm"), (101, "snapshot"), (256, "idle")])
def test_a_snapshot_draws_every_disk_of_its_class_and_a_warm_vm_only_its_own(disk, chosen):
    busy = ResourceVector(1, 1, 0, 0)
    fleet = Simulation(
        host("idle", 4),
        host("snapshot", 4, used=busy, bases=frozenset({KIND})),
        host("warm", 2, used=busy, bases=frozenset({KIND}), warm={machine_kind("base@1", 1, 128, 100): 1}),
    )
    fleet.submit(disk=disk)
    assert [job.worker for job in fleet.schedule()] == [chosen]


def test_a_warm_vm_that_is_one_tenants_own_draws_only_that_tenants_jobs():
    kinds = {tenant: machine_kind("base@1", 1, 128, 64, tenant) for tenant in "ab"}
    fleet = Simulation(
        *(host(name, 4, warm={kind: 4}, bases=frozenset({kind})) for name, kind in kinds.items())
    )
    for tenant in "bba":
        fleet.submit(tenant)
    assert {(job.key.tenant, job.worker) for job in fleet.schedule()} == {("a", "a"), ("b", "b")}


def test_a_job_returns_to_the_host_of_its_fault_only_if_no_other_has_room():
    fleet = Simulation(host("faulty", 4, warm={KIND: 4}), host("other", 1))
    fleet.backlog(2, avoid="faulty")
    assert [job.worker for job in fleet.schedule()] == ["other", "faulty"]


@pytest.mark.parametrize("state", ["draining", "quarantined", "stalled", "offline"])
def test_only_a_ready_host_gets_jobs(state):
    fleet = Simulation(host("h", 4, state=state))
    fleet.submit()
    assert fleet.schedule() == []


def blocked_by_a_long_job(**large):
    fleet = Simulation(host("h", 4))
    fleet.submit(lasts=1000)
    fleet.schedule()
    fleet.submit(**large)
    return fleet


def test_small_jobs_pass_a_large_one_until_it_is_overdue():
    fleet = blocked_by_a_long_job(cpus=4)
    early = fleet.submit()
    assert fleet.schedule() == [early]
    fleet.run(OVERTAKE_FOR)
    fleet.submit()
    assert fleet.schedule() == []


def test_a_lower_level_never_takes_the_room_that_a_large_job_waits_for():
    fleet = blocked_by_a_long_job(cpus=4, priority=51)
    fleet.submit("b")
    assert fleet.schedule() == []


def test_a_job_that_no_host_could_run_holds_nothing_up():
    fleet = blocked_by_a_long_job(cpus=5, priority=90)
    fleet.submit("b", lasts=1000)
    fleet.run(100 * OVERTAKE_FOR - 1)
    small = fleet.submit()
    assert fleet.schedule() == [small]


def test_a_lone_tenants_overdue_job_holds_one_host_only():
    fleet = Simulation(host("h1", 4), host("h2", 4))
    fleet.backlog(2, lasts=1000)
    fleet.schedule()
    fleet.submit(cpus=4)
    fleet.run(50 * OVERTAKE_FOR)
    fleet.backlog(6)
    assert list(Counter(job.worker for job in fleet.schedule()).values()) == [3]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize(
    "streams",
    [
        pytest.param([("a", 50, 14)], id="its tenant's flood"),
        pytest.param([("b", 50, 14)], id="another's flood"),
        pytest.param([("a", 50, 14), ("b", 50, 14)], id="two floods"),
        pytest.param([("a", 50, 14), ("b", 50, 3)], id="a flood and another's trickle"),
        pytest.param([("a", 10, 14), ("b", 50, 3)], id="a low flood and another's trickle"),
    ],
)
def test_a_large_job_never_starves(streams, hosts, seed):
    chance, fleet, large = random.Random(seed), Simulation(*(host(f"h{n}", 4) for n in range(hosts))), None
    while not (large and large.worker):
        assert fleet.now < 20 * OVERTAKE_FOR
        for tenant, priority, at_once in streams:
            for _ in range(at_once - tenants([*fleet.running, *fleet.queued.values()])[tenant]):
                fleet.submit(tenant, priority=priority, lasts=chance.randint(8, 20))
        if fleet.now == 20:
            large = fleet.submit("a", cpus=4)
        fleet.run(1)


def test_small_jobs_do_not_keep_a_large_one_out_of_its_tenants_quota():
    fleet = Simulation(host("h", 16), a=Share(max_cpus=4))
    fleet.submit(lasts=5)
    large = fleet.submit(cpus=4)
    for _ in range(2 * OVERTAKE_FOR):
        fleet.submit(lasts=3)
        fleet.run(1)
    assert large.worker


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_jobs_ends_within_capacity_and_quota(seed):
    chance = random.Random(seed)
    hosts = (
        host("big", 8, 4096, 512),
        host("thin", 4, 512),
        WorkerRecord("one", ResourceVector(1, 8, 4096, 512)),
    )
    fleet = Simulation(*hosts, depth=chance.choice([1, 4]), a=Share(3, max_cpus=6), b=Share(max_memory=2048))
    for _ in range(80):
        fleet.submit(
            chance.choice("abc"),
            priority=chance.choice([10, 50, 90]),
            cpus=chance.choice([1, 1, 2, 6]),
            memory=chance.choice([128, 2048]),
            disk=chance.choice([64, 512]),
            lasts=chance.randint(1, 9),
        )
        fleet.run(chance.random() < 0.3)
    while fleet.queued:
        fleet.schedule()
        assert fleet.running, "the fleet is idle while jobs wait"
        fleet.run(1)


def test_a_mixed_fleet_keeps_snapshots_to_their_vmm_and_large_guests_from_firecracker():
    firecracker = host("firecracker", 128, compat="f", max_cpus=32)
    fleet = Simulation(firecracker, host("qemu", 40, compat="q"))
    jobs = {compat: fleet.submit() for compat in "fqx"}
    for compat, job in jobs.items():
        job.key = job.key._replace(compat=compat)
    large, another = fleet.backlog(2, cpus=33)
    fleet.schedule()
    assert [job.worker for job in (*jobs.values(), large, another)] == [
        "firecracker",
        "qemu",
        None,
        "qemu",
        None,
    ]


def test_a_job_grows_overdue_while_its_lane_is_not_read_again():
    def lane(seq, cpus):
        return Lane(
            LaneKey(50, "a", "base@1", cpus, 128, 64), 1, [LaneHead(f"job_{seq}", seq, 0)], read_at=5000
        )

    view = View(
        [host("h", 4, used=ResourceVector(1, 1, 0, 0))], [lane(1, cpus=4), lane(2, cpus=1)], {"a": Share()}
    )
    overdue = 5000 + 1000 * OVERTAKE_FOR
    assert [choice.job for choice in place(replace(view, now=overdue - 1), OVERTAKE_FOR)] == ["job_2"]
    assert place(replace(view, now=overdue), OVERTAKE_FOR) == []


def test_one_tenants_long_jobs_leave_room_for_another_tenants():
    fleet = Simulation(host("h1", 6), host("h2", 6), shared=True)
    fleet.backlog(50, "hog", lasts=10_000)
    assert len(fleet.schedule()) == 11
    for _ in range(3):
        job = fleet.submit("quiet", memory=512, disk=4096)
        assert fleet.schedule() == [job]
        fleet.run(2)


@pytest.mark.parametrize(
    ("cpus", "more"),
    [(12, {}), (9, {"shared": True}), (12, {"shared": True, "a": Share(max_cpus=100)})],
    ids=["the only tenant", "a small fleet", "a quota that the operator chose"],
)
def test_a_tenant_may_fill_the_fleet(cpus, more):
    fleet = Simulation(host("h", cpus), **more)
    fleet.backlog(50)
    assert len(fleet.schedule()) == cpus


def test_a_job_as_large_as_a_shared_fleet_still_runs():
    fleet = Simulation(host("h", 12), shared=True)
    fleet.backlog(5, lasts=3)
    large = fleet.submit(cpus=12)
    fleet.backlog(500, lasts=3)
    fleet.run(2 * OVERTAKE_FOR)
    assert large.worker


@pytest.mark.parametrize(("cpus", "lasts"), [(2, 7), (12, 10_000)])
def test_a_flood_of_urgent_jobs_leaves_another_tenant_one_slot_after_a_while(cpus, lasts):
    fleet = Simulation(host("h", cpus), shared=True)
    fleet.backlog(500, "hog", priority=100, lasts=lasts)
    fleet.backlog(50, "quiet", lasts=2)
    fleet.backlog(5, "patient", priority=10)
    fleet.run(6 * OVERTAKE_FOR)
    assert set(tenants(fleet.started)) == {"hog"}
    for _ in range(3 * OVERTAKE_FOR):
        fleet.run(1)
        assert tenants(fleet.running)["quiet"] <= 1
    assert tenants(fleet.started)["quiet"] >= 10
    assert "patient" not in tenants(fleet.started)


def test_a_tenant_that_was_shut_out_does_not_starve_a_large_urgent_job():
    fleet = Simulation(host("h", 4), shared=True)
    fleet.backlog(4, "urgent", priority=90, lasts=7 * OVERTAKE_FOR)
    fleet.backlog(500, "other", lasts=5)
    fleet.run(7 * OVERTAKE_FOR)
    large = fleet.submit("urgent", priority=90, cpus=4)
    fleet.run(8 * OVERTAKE_FOR)
    assert large.worker
