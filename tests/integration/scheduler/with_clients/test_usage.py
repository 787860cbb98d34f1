"""Usage through HTTP, both clients and the command line."""

import asyncio
import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from sandfleet import AsyncClient, Client, InvalidRequest
from sandfleet.models import usage as usage_models
from tests.integration.scheduler.with_clients.test_sdk import call
from tests.support.stand_in import retention
from tests.support.usage import backdate, reading


@pytest.fixture
def use(cluster, fleet, worker):
    async def use(api, cpu_seconds, hours=0, **fields):
        attempt = await worker.claim(job := await api.submit(**fields))
        with cluster.redis.client() as redis:
            backdate(redis, job, token := attempt.claim.token, hours)
        await fleet.ledger.meters.report(job, token, reading(cpu_ms=cpu_seconds * 1000), last=True)
        await attempt.write(b"output")
        await attempt.end()
        return job

    return use


async def cpu(api, **params):
    report = await api.json("GET", "/v1/usage", params=params)
    return {row["key"]: row["cpu_seconds"] for row in report["rows"]}


async def test_a_tenant_sees_its_own_and_an_operator_all(api, operator, connect, use):
    await use(api, 1, labels={"customer": "a"})
    await use(operator, 20, labels={"customer": "a"})
    admin, reader = await connect("acme", ["admin"]), await connect("default", ["read"])
    assert await cpu(admin, by="tenant") == {"acme": 1}
    assert await cpu(reader, by="tenant") == {"default": 20}
    assert await cpu(operator, by="tenant") == {"acme": 1, "default": 20}
    for tenant, seconds in [({}, 20), ({"tenant": "acme"}, 1), ({"tenant": "*"}, 21)]:
        assert await cpu(operator, by="label:customer", **tenant) == {"a": seconds}
    await admin.refusal(403, "GET", "/v1/usage", params={"tenant": "*"})
    await admin.refusal(404, "GET", "/v1/usage", params={"tenant": "default"})
    for wrong in ({"by": "label:"}, {"by": "week"}, {"since": "soon"}, {"cursor": "kA"}, {"cursor": "k_w=="}):
        assert (await api.refusal(422, "GET", "/v1/usage", params=wrong)).startswith(next(iter(wrong)))


async def test_it_outlasts_the_jobs(api, fleet, use):
    job = await use(api, 720, hours=72, labels={"customer": "a"})
    await retention(fleet, archive_after=0).clean()
    assert (await api.job(job))["usage"]["cpu_seconds"] == 720  # from the archive
    assert await fleet.usage.objects("acme")
    await retention(fleet, keep_jobs=0.001).clean()
    await api.refusal(404, "GET", f"/v1/jobs/{job}")
    assert (await cpu(api, by="label:customer"))["a"] == 720
    assert (await api.json("GET", "/v1/usage"))["total"]["stored_gib_days"] > 0
    cut = (datetime.now(UTC) - timedelta(hours=30)).replace(minute=0, second=0, microsecond=0).isoformat()
    halves = [(await cpu(api, by="template", **{end: cut}))["code"] for end in ("until", "since")]
    assert 409 < halves[0] < 421
    assert sum(halves) == pytest.approx(720)
    await retention(fleet, keep_usage=1).clean()
    assert len(await cpu(api)) <= 2


async def test_a_graders_usage_is_shown_apart_and_has_its_jobs_labels(api, fleet, worker, use):
    job = await use(api, 1, labels={"customer": "a"}, grade={"command": "true"})
    attempt = await worker.claim(grader := (await api.job(job))["grade"]["id"])
    await fleet.ledger.meters.report(grader, attempt.claim.token, reading(cpu_ms=20_000), last=True)
    await attempt.end(score=1)
    status = await api.job(job)
    assert (status["usage"]["cpu_seconds"], status["grade"]["usage"]["cpu_seconds"]) == (1, 20)
    assert await cpu(api, by="label:customer") == {"a": 21}


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_a_client_gets_all_pages(api, cluster, use, kind, monkeypatch):
    monkeypatch.setattr(usage_models, "MOST_ROWS", 1)
    values = ["", "a&b=c#", "😀" * 1024, "😁"]
    for seconds, labels in enumerate([*({"c d": value} for value in values), {}], 1):
        await use(api, seconds, labels=labels)
    client, now = cluster.client(token=api.token.token, kind=kind), datetime.now(UTC)
    for since in (
        now - timedelta(1),
        (now - timedelta(1)).date(),
        timedelta(1),
        now.timestamp() - 3600,
        "1d",
    ):
        assert (await call(client.usage, since=since)).total.runs == 5
    report = await call(client.usage, by="label:c d")
    assert [(row.key, row.cpu_seconds) for row in report.rows] == [
        *zip([*values, None], range(1, 6), strict=True)
    ]
    assert (report.total, report.next) == ((await call(client.usage)).total, None)
    assert (await call(client.usage, since=now + timedelta(hours=2))).rows == []
    with pytest.raises(InvalidRequest, match="label:KEY"):
        await call(client.usage, by="customer")
    await call(client.close)


async def test_the_command_prints_a_table_json_or_csv(api, cluster, use):
    for seconds, labels in enumerate([{"c": "007"}, {"c": '=1+"2"\r\x1b'}, {}], 1):
        await use(api, seconds, labels=labels)

    async def printed(*flags):
        arguments = "usage", "--since", "1d", "--by", "label:c", *flags
        return (
            await asyncio.to_thread(cluster.cli, *arguments, token=api.token.token, check=True)
        ).stdout.decode()

    table, as_json, as_csv = await asyncio.gather(printed(), printed("--json"), printed("--csv"))
    assert [line.split()[:3] for line in table.splitlines()[1:]] == [
        ["007", "1", "1.00"],
        ['=1+"2"\\r\\x1b', "1", "2.00"],
        ["-", "1", "3.00"],
        ["total", "3", "6.00"],
    ]
    assert json.loads(as_json)["total"]["cpu_seconds"] == 6
    rows = [(row["key"], row["cpu_seconds"]) for row in csv.DictReader(io.StringIO(as_csv, newline=""))]
    assert rows == [("'007", "1.0"), ('\'=1+"2"\r\x1b', "2.0"), ("", "3.0")]
