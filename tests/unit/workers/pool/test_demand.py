from sandfleet_workers.pool.demand import CpuBudget, Demand

PLENTY = 10**6


def after(*starts, most=4, memory=100):
    demand = Demand(most, idle=60)
    for kind, now in starts:
        demand.note_start("t", kind, memory, now)
    return demand


def test_a_kind_gets_one_more_than_its_largest_burst_up_to_the_most():
    assert after(("a", 0), ("a", 10), ("a", 20)).targets(PLENTY, 20) == {"a": 2}
    assert after(("a", 0), ("a", 1), ("a", 20)).targets(PLENTY, 20) == {"a": 3}
    assert after(*[("a", 0)] * 50).targets(PLENTY, 0) == {"a": 4}


def test_a_burst_is_forgotten_and_then_the_kind():
    demand = after(*[("a", 0)] * 3, ("a", 30))
    assert [demand.targets(PLENTY, now) for now in (59, 60, 90)] == [{"a": 4}, {"a": 2}, {}]


def test_every_kind_gets_its_first_vm_before_any_gets_a_second_and_recent_ones_first():
    demand = after(*[("old", 0)] * 3, ("new", 10))
    assert demand.targets(399, 10) == {"new": 2, "old": 1}
    assert demand.targets(100, 10) == {"new": 1}
    assert demand.targets(99, 10) == demand.targets(-100, 10) == {}


def test_a_kind_too_large_for_the_budget_leaves_it_to_the_others():
    demand = after(("small", 0))
    demand.note_start("t", "large", 1000, 1)
    assert demand.targets(500, 1) == {"small": 2}


def test_a_prewarmed_kind_stays_for_ever_but_yields_to_one_in_use():
    demand = after(("used", 0))
    demand.keep({("", "kept"): (100, 1)})
    assert demand.targets(100, 1) == {"used": 1}
    assert demand.targets(100, 10**6) == {"kept": 1}


def test_a_pool_size_of_zero_means_no_pool():
    demand = after(("a", 0), most=0)
    demand.keep({("", "b"): (100, 1)})
    assert demand.targets(PLENTY, 0) == {}


def test_a_tenant_keeps_its_share_however_many_large_and_recent_kinds_another_wants():
    demand = after(*[("quiet", 0)] * 3)
    for number in range(50):
        demand.note_start("noisy", number, 200, 1)
    targets = demand.targets(1000, 1)
    assert (targets.pop("quiet"), sum(targets.values())) == (4, 3)


def test_tenants_that_want_one_kind_share_its_vms():
    demand = after(("a", 0))
    for _ in range(2):
        demand.note_start("other", "a", 100, 0)
    assert demand.targets(300, 0) == demand.targets(PLENTY, 0) == {"a": 3}


def test_an_allowance_grows_back_at_a_tenth_of_a_cpu_up_to_its_most():
    allowance = CpuBudget(60)
    allowance.add("t", -160, 0)
    assert [allowance.left("t", now) for now in (0, 1000, 10**6)] == [-100, 0, 60]
    assert allowance.left("other", 0) == 60
