"""`max_requests` and `max_waiting`: only that tenant is refused, and its SDK rides the refusals out."""

import asyncio
import secrets
import time
from contextlib import ExitStack

import pytest

from sandfleet import AsyncClient, WaitTimeout
from sandfleet_store.ledger.connection import key
from tests.support.cluster import clean_environment, sandfleet
from tests.support.raw_http import Connection, request, stalled_socket
from tests.support.stand_in import eventually

WAITS = {
    "long poll": ("GET", "/v1/jobs/{}?wait=300", ""),
    "many jobs": ("POST", "/v1/jobs/wait", '{{"ids": ["{}"], "wait": 300}}'),
    "log stream": ("GET", "/v1/jobs/{}/logs?follow=true", ""),
    "tether": ("POST", "/v1/jobs/{}/tether?wait=300&grace=600", ""),
}


@pytest.fixture
def limited(connect):
    """A server remembers what a tenant has used, so each of these has a new name."""
    return lambda **rules: connect(f"limited-{secrets.token_hex(4)}", **rules)


def waiting_call(api, job, kind="long poll"):
    method, path, body = WAITS[kind]
    return request(method, path.format(job), api.token.token, body.format(job).encode())


async def until_a_wait_gets(status, api, job):
    async def answered():
        return (await api.get(f"/v1/jobs/{job}", params={"wait": 0.01})).status_code == status

    await eventually(answered)


async def fill_places(stack, api, call, count):
    """Return once each has a place, and one more has been refused."""
    connections = [stack.enter_context(await Connection.open(api.base_url.port)) for _ in range(count + 1)]
    calls = [asyncio.create_task(each.ask(call)) for each in connections]
    for each in calls:
        stack.callback(each.cancel)
    return await next(asyncio.as_completed(calls))


async def test_past_max_requests_only_that_tenant_is_refused_until_the_rule_is_raised(limited, api, operator):
    hasty = await limited(max_requests=2)
    while (answer := await hasty.get("/v1/whoami")).is_success:
        pass
    assert (answer.status_code, answer.headers["retry-after"], answer.json()["code"]) == (
        429,
        "1",
        "rate_limited",
    )
    assert "2 requests a second (`max_requests`)" in answer.json()["detail"]
    await api.submit()
    await operator.json("PATCH", f"/v1/tenants/{hasty.token.tenant}", json={"max_requests": None})
    for _ in range(10):
        await hasty.json("GET", "/v1/whoami")


async def test_a_tenants_very_first_requests_are_limited_too(limited):
    hasty = await limited(max_requests=1)
    with ExitStack() as stack:
        connections = [stack.enter_context(await Connection.open(hasty.base_url.port)) for _ in range(20)]
        began = time.monotonic()
        answers = await asyncio.gather(
            *(each.ask(request("GET", "/v1/whoami", hasty.token.token)) for each in connections)
        )
    assert 1 <= [status for status, _ in answers].count(200) <= 1 + time.monotonic() - began


async def test_a_request_reads_only_its_token_and_a_refused_one_nothing(limited, cluster):
    hasty = await limited(max_requests=20)
    await hasty.json("GET", "/v1/whoami")
    with cluster.redis.client() as redis, redis.monitor() as monitor:
        began = time.monotonic()
        statuses = [
            each.status_code for each in await asyncio.gather(*(hasty.get("/v1/whoami") for _ in range(60)))
        ]
        seconds = time.monotonic() - began
        redis.echo("the end")
        seen = list(iter(lambda: monitor.next_command()["command"], "ECHO the end"))
    assert sum(hasty.token.id in command for command in seen) == statuses.count(200)
    assert seen.count(f"HGETALL {key('tenant', hasty.token.tenant)}") <= seconds + 1


async def test_a_revoked_token_stops_counting_against_its_tenant(limited, fleet):
    hasty = await limited(max_requests=2)
    await hasty.json("GET", "/v1/whoami")
    await fleet.ledger.tokens.revoke(hasty.token.id)
    assert {(await hasty.get("/v1/whoami")).status_code for _ in range(10)} == {401}


@pytest.mark.parametrize("kind", WAITS)
async def test_past_max_waiting_a_wait_is_refused_until_a_caller_hangs_up(limited, api, kind):
    busy = await limited(max_waiting=3)
    job, ended = await busy.submit(), await busy.submit()
    with ExitStack() as stack:
        status, body = await fill_places(stack, busy, waiting_call(busy, job, kind), 3)
        assert (status, b"has 3 waiting calls" in body, b"`max_waiting`" in body) == (429, True, True)
        await busy.json("POST", f"/v1/jobs/{ended}/cancel")
        assert (await busy.json("GET", f"/v1/jobs/{ended}?wait=300"))["state"] == "cancelled"
        assert (await busy.get(f"/v1/jobs/{ended}/logs?follow=true")).is_success
        await api.json("GET", f"/v1/jobs/{await api.submit()}?wait=0.01")
    await until_a_wait_gets(200, busy, job)


@pytest.mark.full
async def test_of_2000_waiting_calls_half_are_refused_by_default_and_all_are_let_go(limited, api):
    busy = await limited(max_requests=None)
    job, refusals = await busy.submit(), []

    async def wait(connection):
        while b"in progress" in (body := (await connection.ask(waiting_call(busy, job)))[1]):
            await asyncio.sleep(0.2)
        refusals.append(body)

    async def half_refused():
        return len(refusals) >= 1000

    with ExitStack() as stack:
        for _ in range(2000):
            stack.callback(
                asyncio.create_task(
                    wait(stack.enter_context(await Connection.open(api.base_url.port)))
                ).cancel
            )
        await eventually(half_refused)
        await api.json("GET", f"/v1/jobs/{await api.submit()}?wait=0.01")
        assert [b"1,000 waiting calls" in body for body in refusals] == [True] * 1000
    await until_a_wait_gets(200, busy, job)


async def test_sandbox_streams_and_waits_have_places_of_their_own_and_are_let_go(limited):
    busy = await limited(max_waiting=2)
    job, box = await busy.submit(), (await busy.json("POST", "/v1/sandboxes", json={}))["id"]
    stream = request("POST", f"/v1/sandboxes/{box}/exec", busy.token.token, b'{"command": "true"}')
    resume = request("POST", f"/v1/sandboxes/{box}/resume", busy.token.token, b"{}")
    with ExitStack() as stack:
        assert b"2 sandbox streams" in (await fill_places(stack, busy, stream, 2))[1]
        assert b"2 waiting calls" in (await fill_places(stack, busy, resume, 2))[1]
    await until_a_wait_gets(200, busy, job)


async def test_a_refused_tether_still_holds_its_job_and_none_counts_against_the_rate(limited, fleet):
    busy = await limited(max_waiting=1, max_requests=5)
    job = await busy.submit()
    with ExitStack() as stack:
        await fill_places(stack, busy, waiting_call(busy, job), 1)
        for _ in range(20):
            assert "`max_waiting`" in await busy.refusal(429, "POST", f"/v1/jobs/{job}/tether?wait=9&grace=1")
    assert (await fleet.ledger.connection.hash("job", job))["grace"] == "31000"


async def test_bodies_that_never_end_take_only_their_tenants_room(limited, api):
    slow, port = await limited(), api.base_url.port
    large = b'{"command": "true"}'.ljust(2**20)

    async def refusal(method, path):
        answer = await slow.request(method, path, content=large, headers={"content-type": "application/json"})
        return answer.status_code == 429 and answer.json()["detail"]

    for method, path, count, size, says in [
        ("POST", "/v1/jobs", 64, 2**20, "64M of requests"),
        ("PUT", "/v1/uploads/" + "0" * 64, 2, 2 * 2**20, "4M of uploads"),
    ]:
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(
                    stalled_socket(port, request(method, path, slow.token.token, length=size))
                )
            await slow.submit()
            assert says in await eventually(lambda method=method, path=path: refusal(method, path))
            await api.upload(large)
            await api.json("POST", "/v1/jobs", content=large, headers={"content-type": "application/json"})
    await slow.upload(large)


async def test_the_sdk_runs_more_jobs_at_once_than_its_tenant_may_wait_for(limited, cluster, puppet):
    busy = await limited(max_waiting=2, max_requests=20)
    async with cluster.client(token=busy.token.token, kind=AsyncClient, patience=0) as client:
        running = asyncio.gather(*(client.run(f"hang {number}") for number in range(24)))
        await puppet.until_hanging(8)
        puppet.healed = True
        assert [each.stdout for each in await running] == [b"hang %d" % number for number in range(24)]
    assert set(puppet.started.values()) == {1}


@pytest.mark.full
async def test_2000_runs_at_once_all_succeed_under_the_default_limits(limited, cluster, puppet):
    busy = await limited()
    async with cluster.client(token=busy.token.token, kind=AsyncClient) as client:
        running = asyncio.gather(*(client.run(f"hang {number}") for number in range(2000)))
        await puppet.until_hanging(8)

        async def refused():
            answer = await busy.get(f"/v1/jobs/{min(puppet.hanging)}?wait=0.01")
            return "1,000 waiting calls" in answer.text

        await eventually(refused, 120)
        puppet.healed = True
        assert [each.stdout for each in await running] == [b"hang %d" % number for number in range(2000)]
    assert set(puppet.started.values()) == {1}


async def test_the_sdk_rides_out_the_rate_in_a_stream_too(limited, cluster):
    hasty = await limited(max_requests=1)
    job = await hasty.submit()
    async with cluster.client(token=hasty.token.token, kind=AsyncClient, patience=0) as client:
        assert [event["event"] async for event in client.audit(job)] == ["job.submitted"]


async def test_a_wait_that_finds_no_place_still_times_out(limited, cluster):
    busy = await limited(max_waiting=1)
    job = await busy.submit()
    with ExitStack() as stack:
        await fill_places(stack, busy, waiting_call(busy, job), 1)
        async with cluster.client(token=busy.token.token, kind=AsyncClient) as client:
            with pytest.raises(WaitTimeout):
                await client.job(job).wait(0.3)


async def test_a_tethered_run_outlasts_refusals(limited, cluster, fleet, puppet):
    busy = await limited(max_waiting=1)
    env = clean_environment(url=cluster.servers[0].url, token=busy.token.token)
    with ExitStack() as stack:
        await fill_places(stack, busy, waiting_call(busy, await busy.submit(command="hang first")), 1)
        run = asyncio.create_task(
            asyncio.to_thread(sandfleet, "run", "--tether", "1s", "-c", "hang on", env=env)
        )
        await puppet.until_hanging(2)
        job, holders = max(puppet.hanging), set()

        async def refused_thrice():  # which takes longer than its grace
            holders.add((await fleet.ledger.connection.hash("job", job)).get("holder"))
            return len(holders - {None}) >= 3

        await eventually(refused_thrice)
        puppet.healed = True
        assert ((await run).returncode, (await run).stdout) == (0, b"hang on")
