import asyncio
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from tests.support.s3 import find_tool
from tests.support.stand_in import StandIn

KEYED = {"command": "true", "idempotency_key": "nightly", "env": {"A": "1", "B": "2"}}


async def listed(api, **params):
    ids, cursor = [], {}
    while True:
        page = await api.json("GET", "/v1/jobs", params=params | cursor)
        assert len(page["jobs"]) <= params.get("limit", 100)
        ids += [job["id"] for job in page["jobs"]]
        if not page["next"]:
            return ids
        cursor = {"cursor": page["next"]}


async def test_the_same_key_and_content_give_the_same_job_however_it_is_spelt(api, worker):
    job = await api.submit(**KEYED)
    await worker.run(job, b"once")
    again = await api.post("/v1/jobs", json={**KEYED, "env": {"B": 2, "A": 1}, "memory": "0.5G"})
    assert (again.status_code, again.json()["id"], again.json()["stdout"]) == (200, job, "once")


async def test_the_same_key_with_other_content_is_a_conflict(api):
    job = await api.submit(**KEYED)
    assert job in await api.refusal(409, "POST", "/v1/jobs", json={**KEYED, "priority": 51})
    assert await listed(api) == [job]


@pytest.mark.parametrize(
    "repeated", [{"json": KEYED}, {"json": {"command": "true"}, "headers": {"sandfleet-request-id": "r1"}}]
)
async def test_concurrent_repeats_make_one_job_even_at_the_quota(connect, repeated):
    api = await connect("limited", max_queued=1)
    answers = await asyncio.gather(*(api.post("/v1/jobs", **repeated) for _ in range(12)))
    assert sorted(answer.status_code for answer in answers) == [200] * 11 + [201]
    assert list({answer.json()["id"] for answer in answers}) == await listed(api)


async def test_keys_belong_to_a_tenant(api, connect):
    assert await api.submit(**KEYED) != await (await connect("rival")).submit(**KEYED)


async def test_a_listing_is_newest_first_in_pages_and_filtered(api):
    jobs = [await api.submit(labels={"odd": n % 2, "sum": "a=b"}) for n in range(7)][::-1]
    for job in jobs[:2]:
        await api.json("POST", f"/v1/jobs/{job}/cancel")
    for limit in (1, 3, 7, 100):
        assert await listed(api, limit=limit) == jobs
    assert await listed(api, limit=2, state="queued") == jobs[2:]
    assert await listed(api, limit=2, label=["odd=1", "sum=a=b"]) == jobs[1::2]
    assert await listed(api, state="cancelled", label="odd=0") == jobs[:1]
    assert await listed(api, label="odd=") == []


async def test_new_jobs_do_not_shift_a_page(api):
    older, _ = await api.submit(), await api.submit()
    cursor = (await api.json("GET", "/v1/jobs?limit=1"))["next"]
    await api.submit()
    assert await listed(api, cursor=cursor) == [older]


async def test_a_wait_returns_at_the_end_or_at_its_time(api, worker):
    job, other = await api.submit(), await api.submit()
    assert (await api.json("GET", f"/v1/jobs/{job}?wait=0.05"))["state"] == "queued"
    one, first, _ = await asyncio.gather(
        api.json("GET", f"/v1/jobs/{job}?wait=300"),
        api.json("POST", "/v1/jobs/wait", json={"ids": [job, other], "wait": 300}),
        worker.run(job),
    )
    assert (one["state"], first["jobs"]) == ("succeeded", [one])


async def test_an_artifact_is_served_inert_by_any_name_and_from_any_offset(api, worker):
    job = await api.submit()
    await worker.run(job, artifacts={"a b/é?\n.html": b"<script>", "empty": b""})
    route = f"/v1/jobs/{job}/artifacts/"
    response = await api.get(route + "a%20b/%C3%A9%3F%0A.html?offset=1")
    assert (response.content, response.headers["content-type"]) == (b"script>", "application/octet-stream")
    assert response.headers["content-disposition"].startswith("attachment")
    assert (await api.get(route + "empty")).raise_for_status().content == b""
    await api.refusal(404, "GET", route + "..%2Frecord.json")


@pytest.mark.parametrize(("trace", "kept"), [("1" * 32, True), ("0" * 32, False), ("xyz", False)])
async def test_only_a_valid_traceparent_is_kept(api, trace, kept):
    header = f"00-{trace}-{'2' * 16}-01"
    job = await api.json("POST", "/v1/jobs", json={"command": "true"}, headers={"traceparent": header})
    assert job["traceparent"] == (header if kept else None)


@pytest.fixture
async def metrics(api, connect, fleet):
    """After one success, fault and cancel, with one job running and five queued."""
    worker = await StandIn(fleet, slots=1).join()
    await worker.run(await api.submit())
    await worker.run(await api.submit(max_faults=0), outcome=Outcome(FAULT, "the VMM died"))
    await worker.claim(await api.submit(cpus=2))
    await api.json("POST", f"/v1/jobs/{await api.submit()}/cancel")
    await api.submit(priority=77, cpus=4)
    limited = await connect("limited", max_cpus=2)
    for _ in range(4):
        await limited.submit(priority="low")
    return (await api.get("/metrics")).text


def test_the_metrics_tell_what_happened(metrics):
    found = {
        " ".join([sample.name.removeprefix("sandfleet_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    expected = {
        "backlog_jobs 10": 4,
        "backlog_jobs 50": 0,
        "backlog_jobs 77": 1,
        "backlog_oldest_seconds 50": 0,
        "unmet_slots": 3,
        "unmet_cpus": 6,
        "unmet_memory_bytes": 3 * 512 * 2**20,
        "workers ready": 1,
        "workers offline": 0,
        "capacity_cpus": 8,
        "used_cpus": 2,
        "used_slots": 1,
        "submitted_total": 9,
        "faults_total": 1,
        "starts_total pool": 2,
        "jobs_total failed": 0,
        "jobs_total succeeded": 1,
        "jobs_total errored": 1,
        "jobs_total cancelled": 1,
        "phase_seconds_bucket 0.1 run": 0,
        "phase_seconds_bucket 0.25 run": 2,
        "phase_seconds_count run": 2,
        "phase_seconds_sum run": 0.4,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert found["backlog_oldest_seconds 77"] > 0


@pytest.mark.skipif(not find_tool("promtool"), reason="promtool is not installed; infra/test installs it")
def test_prometheus_finds_no_fault_with_the_metrics(metrics):
    check = [find_tool("promtool"), "check", "metrics"]
    done = subprocess.run(check, input=metrics, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_a_submit_answers_with_the_job_as_it_is_stored(api):
    job = {"command": "true", "webhook": "https://hooks.example.test/done", "labels": {"a": "b"}}
    answer = await api.json("POST", "/v1/jobs", json=job)
    assert answer == await api.job(answer["id"]) | {"waiting": None}
