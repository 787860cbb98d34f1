"""Batches over HTTP."""

from types import SimpleNamespace

import pytest

from sandfleet.errors import QuotaExceeded
from sandfleet.models.batches import Items
from sandfleet.models.spec.job import JobSpec
from sandfleet_scheduler.admission.pipeline import Admitter
from sandfleet_scheduler.api.middleware.calls import take_turn
from sandfleet_scheduler.scheduling.fleet_view import FleetView
from sandfleet_store.ledger.jobs import jobs as ledger_jobs
from sandfleet_store.ledger.jobs.jobs import Accepted
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from tests.support.stand_in import eventually


def items(*jobs, occurrence=0):
    return {"items": [{"job": {"command": "true", **job}, "occurrence": occurrence} for job in jobs]}


def numbered(count):
    return [{"command": str(number)} for number in range(count)]


@pytest.fixture
def batch_of(api):
    async def batch_of(**spec):
        route = "/v1/batches/" + (await api.json("POST", "/v1/batches", json=spec))["id"]

        async def send(*jobs, **options):
            return await api.json("POST", f"{route}/jobs", json=items(*jobs, **options))

        async def add(*jobs, **options):
            receipt = await send(*jobs, **options)
            assert receipt["refusal"] is None
            return receipt["ids"]

        async def reaches(**counts):
            async def look():
                status = await api.json("GET", route)
                return status["counts"] == counts and status

            return await eventually(look)

        return SimpleNamespace(id=route.rpartition("/")[2], route=route, send=send, add=add, reaches=reaches)

    return batch_of


async def test_a_request_that_is_repeated_queues_nothing_twice(batch_of):
    for batch in (await batch_of(), await batch_of(name="named")):
        first = await batch.add(*numbered(150))
        assert await batch.add(*numbered(150)) == first
        assert len({*first, *await batch.add(*numbered(2), occurrence=1)}) == 152
        assert len({*await batch.add({}, {}, occurrence=None)}) == 2
        assert (await batch.reaches(queued=154))["total"] == 154


async def test_an_item_runs_again_when_its_content_an_input_or_its_template_changes(api, batch_of, worker):
    await worker.build(api, "app")
    batch = await batch_of(name="eval")

    async def job_of(data, **fields):
        inputs = [{"source": await api.upload(data), "path": "in"}]
        return (await batch.add({"template": "app", "labels": {"id": "7"}, "inputs": inputs, **fields}))[0]

    ids = [await job_of(b"a"), await job_of(b"b"), await job_of(b"a", command="other")]
    assert await job_of(b"a", cpus=1) == ids[0]
    await worker.build(api, "app")
    assert len({*ids, await job_of(b"a")}) == 4


async def test_items_are_accepted_up_to_the_first_refusal(batch_of, connect):
    await connect("acme", max_queued=120, max_priority=50)
    batch = await batch_of()
    receipt = await batch.send({}, {"priority": 51}, {"cpus": 2})
    assert (len(receipt["ids"]), receipt["refusal"]["index"], receipt["refusal"]["code"]) == (
        1,
        1,
        "forbidden",
    )
    refusal = (await batch.send(*numbered(300), {"priority": 51}))["refusal"]
    assert (refusal["index"], refusal["code"], refusal["retry_after"]) == (119, "quota_exceeded", 2)
    await batch.reaches(queued=120)


async def test_a_check_finds_what_would_be_refused_and_queues_nothing(api):
    taken = await api.submit(idempotency_key="k")
    unsent = {"inputs": [{"source": "upload:" + "0" * 64, "path": "in"}]}
    for job, cause in [
        ({"template": "cod"}, "Did you mean 'code'"),
        ({"secrets": ["KEY"]}, "KEY"),
        ({"idempotency_key": "k", "cpus": 2}, taken),
    ]:
        refusal = (await api.json("POST", "/v1/jobs/check", json=items(unsent, job)))["refusal"]
        assert (refusal["index"], cause in refusal["detail"]) == (1, True)
    assert await api.json("POST", "/v1/jobs/check", json=items({"idempotency_key": "k"})) == {"refusal": None}
    assert len((await api.json("GET", "/v1/jobs"))["jobs"]) == 1


async def test_the_cap_holds_on_the_server_and_lets_the_urgent_in_first(api, batch_of, worker, fleet):
    batch = await batch_of(name="capped", concurrency=1)
    first, cancelled, normal, urgent = await batch.add(*numbered(3), {"priority": 90})
    attempt = await worker.claim(first)
    await worker.run(await api.submit())  # the scheduler has since had its chance
    assert "limits how many jobs run at once" in (await api.job(urgent))["waiting"]
    await api.json("POST", f"/v1/jobs/{cancelled}/cancel")
    await attempt.end(Outcome(FAULT, "crashed"))
    await worker.run(first)
    attempt = await worker.claim(urgent)
    assert "limits how many" in (await api.job(normal))["waiting"]
    assert (await batch_of(name="capped", concurrency=2)).id == batch.id
    await worker.run(normal)
    await attempt.end()
    assert (await batch.reaches(succeeded=3, cancelled=1))["state"] == "finished"


async def test_held_jobs_take_no_place_under_the_cap(api, connect, batch_of, worker):
    await connect("acme", policy={"hold": [{"what": ["job"], "templates": ["base"]}]})
    batch = await batch_of(concurrency=1)
    held, free = await batch.add({"template": "base"}, {})
    attempt = await worker.claim(free)
    await (await connect("acme", ["approve"])).json("POST", f"/v1/jobs/{held}/approve")
    assert "limits how many" in (await api.job(held))["waiting"]
    await attempt.end()
    await worker.run(held)
    await batch.reaches(succeeded=2)


async def test_a_cancelled_batch_opens_again_only_when_its_running_jobs_have_ended(api, batch_of, worker):
    batch = await batch_of(name="eval", concurrency=1)
    ids = await batch.add(*numbered(450))
    attempt = await worker.claim(ids[0])
    await api.json("POST", f"/v1/jobs/{ids[1]}/cancel")
    assert (await api.json("POST", f"{batch.route}/cancel"))["counts"] == {"running": 1, "cancelled": 449}
    assert "cancelled on request" in (await batch.send({}))["refusal"]["detail"]
    assert "still cancelling 1" in await api.refusal(503, "POST", "/v1/batches", json={"name": "eval"})
    await attempt.end()  # it succeeds before its worker hears of the cancel

    await batch_of(name="eval", concurrency=1)
    again = await batch.add(*numbered(450))
    assert (again[:2], {*again[2:]} & {*ids}) == (ids[:2], set())
    await batch.reaches(succeeded=1, cancelled=1, queued=448)


async def test_the_fleets_errors_stop_a_batch_and_the_users_failures_do_not(batch_of, puppet):
    batch = await batch_of(concurrency=1, max_errors=2)
    commands = ["fail 1", "fail 2", "fault 1", "true", "fault 2", "never 1", "never 2"]
    await batch.add(*({"command": command, "max_faults": 0} for command in commands))
    status = await batch.reaches(failed=2, succeeded=1, errored=2, cancelled=2)
    assert (status["state"], status["reason"]) == ("stopped", "2 of its jobs errored")
    assert list(puppet.started) == commands[:5]


async def test_an_item_whose_job_has_expired_runs_again_and_a_full_batch_is_refused(
    batch_of, fleet, worker, monkeypatch
):
    batch = await batch_of(name="eval")

    async def add(command, **terms):
        submission = Submission(JobSpec(command=command), "base@1", occurrence=0)
        return (await fleet.ledger.jobs.submit_all("acme", [submission], SubmitSettings(**terms), batch.id))[
            0
        ]

    first = (await add("a")).id
    await worker.run(first)
    monkeypatch.setattr(ledger_jobs, "MAX_ITEMS", 1)
    assert (await add("a")).id == first
    assert "items, which is the limit" in str(await add("b"))
    assert (await add("a", keep_jobs=0)).id != first


async def test_retention_leaves_nothing_of_a_batch_and_spares_one_that_runs(
    cluster, api, batch_of, fleet, worker
):
    async def names():
        return [batch["name"] for batch in (await api.json("GET", "/v1/batches"))["batches"]]

    for name in (None, "old", "new"):
        [job] = await (await batch_of(name=name)).add({})
        await worker.run(job)
        await fleet.ledger.jobs.forget([job])
    [running] = await (await batch_of(name="running")).add({})
    await fleet.ledger.batches.collect(3600, 2)
    assert await names() == ["running", "new", "old"]
    with cluster.redis.client() as redis:
        for rank, batch in enumerate(sorted(redis.zrange("sf:idle_batches", 0, -1))):
            redis.zadd("sf:idle_batches", {batch: rank})
        await fleet.ledger.batches.collect(1e10, 2)
        assert await names() == ["running", "new"]
        await fleet.ledger.batches.collect(3600, 100)
        assert await names() == ["running"]
        await worker.run(running)
        await fleet.ledger.batches.collect(-1, 100)
        await fleet.ledger.jobs.forget([running])
        assert [key for key in redis.keys("*bat*") if b":once:" not in key] == [b"sf:batch_items"]
        assert redis.get("sf:batch_items") == b"0"


async def test_another_tenant_has_its_own_names_and_cannot_list_a_batchs_jobs(batch_of, connect):
    batch, rival = await batch_of(name="eval"), await connect("rival")
    assert (await rival.json("POST", "/v1/batches", json={"name": "eval"}))["id"] != batch.id
    await rival.refusal(404, "GET", "/v1/jobs", params={"batch": batch.id})


async def test_an_item_whose_s3_input_the_server_cannot_see_runs_again_at_each_continuation(api, connect):
    """This server has no AWS credentials."""
    await connect("acme", s3_prefixes=["s3://data/"])
    job = {"command": "true", "inputs": [{"source": "s3://data/set", "path": "in"}]}

    async def add(batch):
        items = {"items": [{"job": job, "occurrence": 0}]}
        return (await api.json("POST", f"/v1/batches/{batch['id']}/jobs", json=items))["ids"]

    batch = await api.json("POST", "/v1/batches", json={"name": "eval"})
    first = await add(batch)
    assert await add(batch) == first
    assert await add(await api.json("POST", "/v1/batches", json={"name": "eval"})) != first


async def test_jobs_behind_a_cap_count_against_the_limit_on_lanes(batch_of, fleet, worker, monkeypatch):
    batch = await batch_of(concurrency=1)
    monkeypatch.setattr(ledger_jobs, "MAX_LANES", 2)

    async def add(*priorities):
        jobs = [Submission(JobSpec(command="true", priority=each), "base@1") for each in priorities]
        return await fleet.ledger.jobs.submit_all("acme", jobs, SubmitSettings(), batch.id)

    replies = await add(50, 51, 51, 53)
    assert [type(reply) for reply in replies] == [Accepted, Accepted, Accepted, QuotaExceeded]
    assert "combinations of priority" in str(replies[-1])
    await worker.run(replies[0].id)
    assert isinstance((await add(53))[0], Accepted)


async def test_a_refused_item_gets_the_job_of_its_key_even_as_the_key_runs_out(
    api, batch_of, connect, fleet, monkeypatch
):
    keyed, batch = {"idempotency_key": "k", "priority": 60}, await batch_of()
    job = await api.submit(**keyed)
    await connect("acme", max_priority=50)
    look = fleet.ledger.jobs.repeated_by

    async def look_just_in_time(*arguments):
        found = await look(*arguments)
        with fleet.ledger.connection.redis() as redis:
            assert await redis.delete("sf:once:acme:key:k")
        return found

    monkeypatch.setattr(fleet.ledger.jobs, "repeated_by", look_just_in_time)
    admitter = Admitter(fleet, FleetView(fleet.ledger), await fleet.ledger.tenants.get("acme"), "owner")
    request = Items.model_validate(items({}, keyed, {"cpus": 2}))
    receipt = await admitter.submit_items(batch.id, request.items, None, take_turn)
    assert (len({*receipt.ids}), receipt.ids[1]) == (3, job)
    await batch.reaches(queued=2)
