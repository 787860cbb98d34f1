from hypothesis import given
from hypothesis import strategies as st

from sandfleet_workers.host.cores import CpuClaim, share_cores

LOW, NORMAL, HIGH = CpuClaim(10, 1), CpuClaim(50, 1), CpuClaim(90, 1)


def shared(cores, *vms):
    return [sorted(found) for found in share_cores(range(cores), dict(enumerate(vms))).values()]


def test_an_urgent_job_gets_as_many_cores_as_it_has_cpus():
    assert shared(4, NORMAL, CpuClaim(90, 2)) == [[0, 1], [2, 3]]


def test_below_high_all_share():
    assert shared(4, LOW, CpuClaim(89, 1)) == [[0, 1, 2, 3]] * 2


def test_no_core_is_spare_while_ordinary_jobs_need_it():
    assert shared(2, HIGH, NORMAL, NORMAL) == [[0, 1]] * 3


def test_low_jobs_need_no_core():
    assert shared(2, HIGH, LOW, LOW) == [[1], [0], [0]]


def test_the_last_core_stays_with_the_worker_and_the_most_urgent_job_chooses_first():
    assert shared(1, HIGH) == [[0]]
    assert shared(2, HIGH, CpuClaim(100, 1)) == [[0], [1]]


@given(st.integers(1, 16), st.lists(st.builds(CpuClaim, st.sampled_from([10, 50, 90]), st.integers(1, 4))))
def test_every_job_has_cores_and_they_are_either_its_own_or_the_common_ones(cores, vms):
    found = shared(cores, *vms)
    own = [(vm, mine) for vm, mine in zip(vms, found, strict=True) if 0 not in mine]
    assert all(found)
    for vm, mine in own:
        assert (vm.priority, vm.cpus) == (90, len(mine))
        assert sum(bool(set(mine) & set(other)) for other in found) == 1
