import pytest

from sandfleet_scheduler.metrics import unmet_demand
from sandfleet_scheduler.scheduling.wait_reasons import explain, too_large
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.scheduling.view import Lane, LaneKey, ResourceVector, Share, View, WorkerRecord

KEY = LaneKey(50, "a", "base@1", 2, 1024, 4096)
LARGE, SMALL = ResourceVector(4, 4, 8192, 8192), ResourceVector(1, 1, 8192, 8192)


def lane(length, **changes):
    return Lane(KEY._replace(**changes), length, [])


def queued(**fields):
    known = {"id": "job_1", "tenant": "a", "state": "queued", "created": "0", "queued": "0"}
    return JobRecord.parse({**known, "lane": KEY.encode(), **fields})


def why(*hosts, place=0, lanes=(), share=None, **fields):
    hosts = [WorkerRecord(f"h{n}", capacity, state=state) for n, (capacity, state) in enumerate(hosts)]
    view = View(hosts, list(lanes), {"a": share or Share()}, now=1000)
    return explain(queued(**fields), place, view)


def test_with_no_worker_online():
    assert why() == why((LARGE, "offline")) == "no worker is online"


def test_when_the_only_large_worker_is_offline():
    assert why((LARGE, "offline"), (SMALL, "ready")) == (
        "no worker that is online can run it: it needs 2 CPUs, and the largest worker has 1 CPU"
    )


def test_when_the_workers_that_could_run_it_take_no_jobs():
    assert why((LARGE, "stalled"), (LARGE, "draining"), (SMALL, "ready")) == (
        "no worker that could run it is taking jobs (1 draining, 1 stalled)"
    )


def test_at_its_quota():
    share = Share(used=ResourceVector(1, 1, 1024, 64), max_memory=1536)
    assert why((LARGE, "ready"), share=share) == (
        "waiting for its quota: tenant a may use at most 1.5G of memory at once"
    )


def test_at_both_of_its_quotas():
    share = Share(used=ResourceVector(1, 1, 1024, 64), max_cpus=2, max_memory=1536)
    assert why((LARGE, "ready"), share=share).endswith("at most 2 CPUs and 1.5G of memory at once")


@pytest.mark.parametrize(
    ("used", "named"),
    [
        ([ResourceVector(1, 1, 8000, 64)], "1G of memory"),
        ([ResourceVector(1, 3, 128, 64)], "2 CPUs"),
        ([ResourceVector(1, 1, 128, 8000)], "4G of disk"),
        ([ResourceVector(4, 2, 512, 256)], "a slot"),
        ([LARGE], "a slot, 2 CPUs, 1G of memory and 4G of disk"),
        ([ResourceVector(1, 3, 8000, 64), ResourceVector(1, 1, 8000, 8000)], "1G of memory"),
        ([ResourceVector(1, 3, 128, 64), ResourceVector(1, 1, 8000, 64)], "2 CPUs and 1G of memory"),
    ],
)
def test_it_names_the_resources_that_the_workers_lack(used, named):
    hosts = [WorkerRecord(f"h{n}", LARGE, each) for n, each in enumerate(used)]
    no_help = [WorkerRecord("draining", LARGE, state="draining"), WorkerRecord("small", SMALL)]
    view = View([*hosts, *no_help], [], {})
    assert explain(queued(), 0, view) == f"waiting for a worker with {named} free"


def test_in_a_queue_it_counts_only_its_own_tenants_jobs():
    assert why((LARGE, "ready")) == "waiting for a worker, whose free room goes first to the jobs ahead of it"
    lanes = [lane(3, priority=90), lane(50, priority=10), lane(700, priority=90, tenant="b")]
    assert why((LARGE, "ready"), place=2, lanes=lanes).endswith(", behind at least 5 of your jobs")


def test_between_assignment_and_claim():
    assert why(worker="h1") == "assigned to worker h1, which has not claimed it yet"


def test_in_the_pause_before_a_retry():
    assert why(not_before="5000", reason="exit code 1") == "runs again in 4 s, after: exit code 1"


def test_a_job_is_too_large_unless_one_host_has_all_of_it():
    hosts = [WorkerRecord("cpus", ResourceVector(8, 8, 512, 8192)), WorkerRecord("memory", SMALL)]
    assert too_large(KEY.need, hosts) == (
        "no one worker has all that it needs: 2 CPUs, 1G of memory, 4G of disk"
    )
    assert too_large(KEY.need, [*hosts, WorkerRecord("both", LARGE, used=LARGE)]) is None


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        (Share(), ResourceVector(13, 23, 13 * 1024, 13 * 4096)),
        (Share(max_cpus=8, used=ResourceVector(1, 1, 128, 64)), ResourceVector(5, 7, 5 * 1024, 5 * 4096)),
        (Share(max_memory=2048), ResourceVector(2, 2, 2 * 1024, 2 * 4096)),
        (Share(max_cpus=1, used=ResourceVector(2, 2, 256, 128)), ResourceVector()),
    ],
)
def test_unmet_demand_is_what_quotas_would_let_start_most_urgent_first(share, expected):
    assert unmet_demand(View([], [lane(10), lane(3, priority=90, cpus=1)], {"a": share})) == expected


def test_when_no_vmm_gives_one_guest_so_many_cpus():
    view = View([WorkerRecord("h", LARGE, max_cpus=1)], [], {}, now=1000)
    assert explain(queued(), 0, view) == ("no worker that is online has a VMM that gives one guest 2 CPUs")


def test_when_only_the_room_for_other_tenants_is_left():
    used = ResourceVector(10, 10, 1024, 1024)
    view = View(
        [WorkerRecord("h", ResourceVector(12, 12, 65536, 65536), used)],
        [],
        {"a": Share(used=used)},
        shared=True,
    )
    assert explain(queued(), 0, view).endswith("leaves the last room to others")
