"""The filters of listings, and the uploads that an approver may read."""

from datetime import datetime, timedelta

import pytest

from sandfleet_scheduler.api.filters import WorkFilter
from sandfleet_store.ledger.indexes import Sieve
from tests.support.stand_in import queue_many

ODD = ['quo"te\\', "Ünï ✓ 😀", "a=b", "line\nbreak", "%d[^$", " padded ", "/"]


async def ids(api, kind="jobs", **params):
    page = await api.json("GET", f"/v1/{kind}", params=params)
    assert page["next"] is None
    return [each["id"] for each in page[kind]]


async def test_a_label_is_found_whatever_its_characters(api):
    jobs = {text: await api.submit(labels={"Key": text}) for text in ODD}
    await api.submit(command=" ".join(f'"Key": "{text}" Key={text}' for text in ODD))
    for text, job in jobs.items():
        assert await ids(api, label=f"Key={text}") == [job]
        assert await ids(api, search=f" key = {text} ") == [job]
        assert await ids(api, search=text[1:] or text) == [job] or "=" in text
    assert await ids(api, search="Key=padde") == []
    assert len(await ids(api, search="  ")) == len(ODD) + 1


async def test_redis_gets_a_bounded_part_of_long_filters_and_the_server_checks_the_rest(api):
    labels = {f"k{n}": "a" + '"' * 500 for n in range(6)}
    job = await api.submit(labels=labels)
    await api.submit(labels=labels | {"k5": "b" + '"' * 500})
    assert await ids(api, label=[f"{name}={value}" for name, value in labels.items()]) == [job]
    assert await ids(api, search=f"k5={labels['k5']}") == [job]
    sieve = WorkFilter(labels.items(), '"' * 1300).sieve
    assert sum(map(len, [*sieve.texts, *sieve.words])) <= 600


async def test_jobs_are_filtered_by_when_they_ended(api, worker):
    await worker.run(job := await api.submit())
    await api.submit()
    ended = datetime.fromisoformat((await api.job(job))["finished_at"])
    assert await ids(api, ended_since=ended.isoformat()) == [job]
    assert await ids(api, ended_since="1h") == [job]
    assert "is not a time" in await api.refusal(422, "GET", "/v1/jobs", params={"ended_since": "soon"})
    assert await ids(api, ended_since=(ended + timedelta(milliseconds=1)).isoformat()) == []


@pytest.mark.full
async def test_one_request_finds_a_label_far_back_in_steps_that_are_bounded(api, fleet):
    old = await api.submit(labels={"suite": "nightly"})
    await queue_many(fleet, "acme", 5000, labels={"suite": "nightly-2"})
    assert await ids(api, label="suite=nightly") == [old]
    assert await ids(api, search=old[:-4]) == [old]
    step = await fleet.ledger.indexes.newest("jobs", "acme", None, Sieve(words=["none"]), most=9, size=10**9)
    assert (step.found, step.seen) == ([], 500)
    step = await fleet.ledger.indexes.newest("jobs", "acme", None, Sieve(words=["none"]), most=9, size=1000)
    assert step.seen < 10
    assert (await api.json("POST", "/v1/jobs/cancel", json={"labels": {"suite": "nightly"}}))["ids"] == [old]


async def test_an_approver_reads_only_the_uploads_that_the_work_names(api, connect):
    approver = await connect("acme", ["approve"])
    named, other = [(await api.upload(data)).removeprefix("upload:") for data in (b"0123456789", b"other")]
    job = await api.submit(inputs=[{"source": f"upload:{named}", "path": "in"}])
    route = f"/v1/jobs/{job}/uploads/{named}"
    for params, data in (
        ({}, b"0123456789"),
        ({"offset": 7}, b"789"),
        ({"offset": 2, "size": 3}, b"234"),
        ({"offset": 8, "size": 100}, b"89"),
        ({"offset": 99, "size": 1}, b""),
        ({"offset": 99}, b""),
    ):
        response = await approver.get(route, params=params)
        assert (response.content, response.headers["content-security-policy"]) == (data, "sandbox")
    assert "reads no upload" in await approver.refusal(404, "GET", f"/v1/jobs/{job}/uploads/{other}")
    assert (await approver.get("/v1/audit", params={"subject": job})).text.count('"input.read"') == 6


async def test_a_sandbox_that_a_worker_of_0_1_0_is_freezing_is_listed_as_it_is_shown(api, fleet, worker):
    box = (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    await worker.claim(box)
    with fleet.ledger.connection.redis() as redis:
        await redis.hset(f"sf:job:{box}", mapping={"state": "freezing", "live": 1})
        shown = (await api.json("GET", f"/v1/sandboxes/{box}"))["state"]
        found = [await ids(api, "sandboxes", state=state) for state in (shown, "waiting")]
        await redis.hset(f"sf:job:{box}", "state", "running")
    assert (shown, found) == ("running", [[box], [box]])


async def test_an_approver_reads_the_copy_that_has_mended_an_upload(api, connect, fleet):
    approver, sha256 = (
        await connect("acme", ["approve"]),
        (await api.upload(b"input")).removeprefix("upload:"),
    )
    job = await api.submit(inputs=[{"source": f"upload:{sha256}", "path": "in"}])
    lost, *_ = await fleet.ledger.inventory.upload("acme", sha256)
    await fleet.store.delete(lost)
    await fleet.ledger.uploads.report_damage("acme", sha256, lost)
    await api.upload(b"input")
    assert (await approver.get(f"/v1/jobs/{job}/uploads/{sha256}")).content == b"input"
