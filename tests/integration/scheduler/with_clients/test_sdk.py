"""Each test runs with `AsyncClient`, and with `Client` in a thread."""

import asyncio
import inspect
import io

import pytest

from sandfleet import (
    AsyncClient,
    Client,
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    TooLarge,
    WaitTimeout,
)
from sandfleet.transfer import packing, shared_inputs
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.log_format import STDERR
from tests.support.stand_in import eventually


async def call(method, *arguments, **options):
    if inspect.iscoroutinefunction(method):
        return await method(*arguments, **options)
    return await asyncio.to_thread(method, *arguments, **options)


async def step(items):
    return await (anext(items, None) if inspect.isasyncgen(items) else asyncio.to_thread(next, items, None))


async def rest(items):
    found = []
    while item := await step(items):
        found.append(item)
    return found


async def close(items):
    await (items.aclose() if inspect.isasyncgen(items) else asyncio.to_thread(items.close))


@pytest.fixture(params=[Client, AsyncClient])
async def sdk(request, cluster, api):
    client = cluster.client(token=api.token.token, kind=request.param)
    yield client
    await call(client.close)


def numbered(count, **fields):
    return ({"command": str(number), **fields} for number in range(count))


async def submitted(api, count):
    """Wait until the tenant has this many jobs, and return their ids, oldest first."""

    async def enough():
        jobs = (await api.json("GET", "/v1/jobs"))["jobs"]
        return len(jobs) >= count and [job["id"] for job in reversed(jobs)]

    return await eventually(enough)


async def test_a_failed_command_is_a_result_with_its_whole_output(sdk, worker, tmp_path):
    job = await call(sdk.submit, "true", labels={"a": "b"})
    attempt = await worker.claim(job.id)
    await attempt.write(b"long" * 5000)
    await attempt.write(b"\xff", STDERR)
    await attempt.end(Outcome("failed", exit_code=3), {"out/50% #1?": b"report"})
    result = await call(sdk.job(job.id).wait)
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"long" * 5000, b"\xff")
    assert [chunk.stream for chunk in await rest(job.logs(follow=True))] == ["stdout", "stderr"]
    assert [path.read_bytes() for path in await call(job.download, tmp_path)] == [b"report"]
    assert [found.id for found in await rest(sdk.jobs(state="failed", labels={"a": "b"}))] == [job.id]


async def test_a_wait_that_times_out_says_why_and_leaves_the_job(sdk):
    job = await call(sdk.submit, "true")
    with pytest.raises(WaitTimeout, match="no worker is online"):
        await call(job.wait, 0.05)
    assert (await call(job.status)).state == "queued"
    await call(job.cancel)
    assert (await call(job.wait)).state == "cancelled"


async def test_refusals_arrive_as_their_own_errors(sdk):
    with pytest.raises(TooLarge, match="upload limit of 2 MiB"):
        await call(sdk.submit, "true", stdin=bytes(2**21 + 1))
    with pytest.raises(TooLarge, match="limit of 1M"):
        await call(sdk.submit, ["x" * 100_000] * 100)
    for job_id in ("job_1", "../tokens"):
        with pytest.raises(NotFound):
            await call(sdk.job(job_id).status)


async def test_a_folder_is_uploaded_once(sdk, fleet, tmp_path):
    (tmp_path / "file").write_text("content")
    for _ in range(2):
        await call(sdk.submit, "true", inputs=[tmp_path])
    assert len([found async for found in fleet.store.list()]) == 1


async def test_map_keeps_the_order_of_its_input(sdk, api, worker):
    results = asyncio.create_task(rest(sdk.map(numbered(4))))
    for job in reversed(await submitted(api, 4)):
        await worker.run(job)
    assert [result.command for result in await results] == ["0", "1", "2", "3"]


async def test_an_unordered_map_yields_jobs_as_they_end(sdk, api, worker):
    results = sdk.map(numbered(3), ordered=False)
    for position in (2, 0, 1):
        result = asyncio.create_task(step(results))
        await worker.run((await submitted(api, 3))[position])
        assert (await result).command == str(position)
    assert await step(results) is None


async def test_map_waits_at_the_quota_and_reads_each_stream_once(sdk, api, connect, fleet, worker):
    await connect("acme", max_queued=1)
    jobs = [{"command": "cat", "stdin": io.BytesIO(b"stream %d" % number)} for number in range(3)]
    results = asyncio.create_task(rest(sdk.map(jobs)))

    async def second_was_read():
        return jobs[1]["stdin"].tell() and len([found async for found in fleet.store.list()]) > 1

    await eventually(second_was_read)
    for position in range(3):
        attempt = await worker.claim((await submitted(api, position + 1))[position])
        await attempt.write(await fleet.store.get_bytes(*attempt.claim.uploads.values()))
        await attempt.end()
    assert [result.stdout for result in await results] == [b"stream 0", b"stream 1", b"stream 2"]


async def test_closing_a_map_cancels_its_window_and_submits_no_more(sdk, api, worker):
    results = sdk.map(numbered(10**9), window=3)
    first = asyncio.create_task(step(results))
    await worker.run((await submitted(api, 3))[0])
    await first
    await close(results)
    assert [job.state for job in await rest(sdk.jobs())] == ["cancelled", "cancelled", "succeeded"]


@pytest.mark.parametrize(("bad", "error"), [({"cpus": 0}, InvalidRequest), ({"priority": 51}, Forbidden)])
async def test_a_refused_job_is_named_by_its_index_and_ends_the_map(sdk, connect, bad, error):
    await connect("acme", max_priority=50)
    with pytest.raises(error, match="job at index 2"):
        await rest(sdk.map([*numbered(2), *numbered(1, **bad)]))
    assert {job.state for job in await rest(sdk.jobs())} == {"cancelled"}


async def test_equal_keys_in_a_map_each_get_the_one_result(sdk, api, worker):
    results = asyncio.create_task(rest(sdk.map([{"command": "true", "idempotency_key": "k"}] * 2)))
    [job] = await submitted(api, 1)
    await worker.run(job)
    assert [result.id for result in await results] == [job, job]


async def test_a_named_map_continues_and_runs_only_what_has_not_finished(sdk, puppet):
    jobs = [{"command": command, "max_faults": 0} for command in ("same", "fail", "fault", "same")]
    first = await rest(sdk.map(jobs, name="eval"))
    assert [result.state for result in first] == ["succeeded", "failed", "errored", "succeeded"]
    puppet.healed = True
    second = await rest(sdk.map([{"command": "new"}, *jobs], name="eval"))
    assert [a.id == b.id for a, b in zip(first, second[1:], strict=True)] == [True, True, False, True]
    assert puppet.started == {"same": 2, "fail": 1, "fault": 2, "new": 1}
    [batch] = await rest(sdk.batches())
    assert (batch.name, batch.counts) == ("eval", {"succeeded": 4, "failed": 1})
    assert len(await rest(sdk.jobs(batch=batch.id, state="succeeded"))) == 4


async def test_a_map_repeats_each_job_in_place(sdk, puppet):
    results = await rest(sdk.map(numbered(2), repeat=3, window=2))
    assert [result.stdout for result in results] == [b"0"] * 3 + [b"1"] * 3
    assert puppet.started == {"0": 3, "1": 3}


async def test_a_map_that_is_stopped_yields_what_it_submitted_and_then_says_why(sdk, puppet):
    results, states = sdk.map([{"command": "fault", "max_faults": 0}] * 9, window=2, max_errors=1), []

    async def read():
        while result := await step(results):
            states.append(result.state)

    with pytest.raises(Conflict, match="1 of its jobs errored"):
        await read()
    assert "errored" in states
    assert len(states) == len(await rest(sdk.jobs())) < 9


async def test_a_map_whose_batch_is_cancelled_gets_cancelled_results(sdk, api):
    results = asyncio.create_task(rest(sdk.map(numbered(3))))
    await submitted(api, 3)
    [batch] = await rest(sdk.batches())
    assert (await call(sdk.cancel_batch, batch.id)).counts == {"cancelled": 3}
    assert [result.state for result in await results] == ["cancelled"] * 3


async def test_a_map_goes_on_after_retention_took_its_batch(sdk, fleet, puppet):
    results = sdk.map(numbered(2), window=1)
    await fleet.ledger.jobs.forget([(await step(results)).id])
    assert await rest(sdk.batches()) == []
    assert [result.stdout for result in await rest(results)] == [b"1"]


async def test_a_map_reads_a_shared_input_once_and_a_changed_one_again(sdk, puppet, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_inputs, "_SETTLED_NS", 0)
    packed, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda local, *more: packed.append(local) or pack(local, *more))

    def jobs():
        for text in ("one", "three"):
            (tmp_path / "data").write_text(text)
            yield from numbered(5, inputs=[tmp_path])

    assert len(await rest(sdk.map(jobs()))) == 10
    assert len(packed) == 2


async def test_wait_all_gives_every_job_in_the_order_asked(sdk, api, worker):
    first, second = await api.submit(), await api.submit()
    await worker.run(second, outcome=Outcome("failed", exit_code=3))
    with pytest.raises(WaitTimeout, match=f"job {first} is still queued after 0.05 s"):
        await call(sdk.wait_all, [second, first], 0.05)
    for wrong in ("job_" + "0" * 25, "sbx_1", "../x"):
        with pytest.raises(NotFound):
            await call(sdk.wait_all, [first, wrong])
    waiting = asyncio.ensure_future(call(sdk.wait_all, [first, second, first]))
    await worker.run(first)
    assert [(id, job.state) for id, job in (await waiting).items()] == [
        (first, "succeeded"),
        (second, "failed"),
    ]


async def test_cancel_jobs_takes_all_that_have_every_label_and_no_others(sdk, api, connect):
    labels = {"run": "7", "a=b": "c=d"}
    other = await connect("other")
    foreign, partly = await other.submit(labels=labels), await api.submit(labels={"run": "7"})
    batch = (await api.json("POST", "/v1/batches", json={}))["id"]
    items = [{"job": job} for job in numbered(205, labels=labels)]
    ids = (await api.json("POST", f"/v1/batches/{batch}/jobs", json={"items": items}))["ids"]
    await api.json("POST", f"/v1/jobs/{ids.pop()}/cancel")
    with pytest.raises(InvalidRequest, match="labels"):
        await call(sdk.cancel_jobs, labels={})

    assert await call(sdk.cancel_jobs, labels=labels) == ids[::-1]
    assert {job.state for job in (await call(sdk.wait_all, ids, 0)).values()} == {"cancelled"}
    assert [(await other.job(foreign))["state"], (await api.job(partly))["state"]] == ["queued"] * 2
    assert await call(sdk.cancel_jobs, labels=labels) == []
