import pytest

from sandfleet_store.ledger.accounts.history import SPANS
from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.stand_in import eventually

MINUTE = 60_000


@pytest.fixture
def redis(cluster):
    with cluster.redis.client() as client:
        yield client


def end_jobs(redis, name, how_many, *, ago, wait=100, run=900):
    """Records of acme's jobs that all ended in one millisecond."""
    ended = redis.time()[0] * 1000 - ago
    times = {"created": ended - run - wait, "queued": ended - run - wait, "claimed": ended - run}
    with redis.pipeline() as together:
        for job in (f"{name}-{number}" for number in range(how_many)):
            together.hset(
                f"sf:job:{job}", mapping={"tenant": "acme", "state": "succeeded", "finished": ended, **times}
            )
            together.zadd("sf:finished", {job: ended})
        together.execute()


async def history(api, fleet, span="1h"):
    while await fleet.ledger.history.record():
        pass
    return await api.json("GET", "/v1/history", params={"span": span})


async def succeeded(api, fleet, span="1h"):
    return (await history(api, fleet, span))["overall"]["ended"]["succeeded"]


async def test_it_counts_a_tenants_own_jobs_and_keeps_its_backlog(api, connect, fleet, worker):
    await worker.run(await api.submit())
    await worker.run(await api.submit(), outcome=Outcome("failed", exit_code=1))
    await worker.leave()
    box = await api.json("POST", "/v1/sandboxes", json={})
    waiting = [await api.submit() for _ in range(3)]
    await fleet.ledger.history.record()
    await api.json("DELETE", f"/v1/sandboxes/{box['id']}")
    for job in waiting:
        await api.json("POST", f"/v1/jobs/{job}/cancel")

    async def complete():
        overall = (await history(api, fleet))["overall"]
        return overall["ended"]["cancelled"] >= 3 and overall

    overall = await eventually(complete)
    assert overall["ended"] == {"succeeded": 1, "failed": 1, "cancelled": 3, "timed_out": 0, "errored": 0}
    assert overall["queued"] == 4
    assert 0 < overall["wait"]["p50"] <= overall["total"]["p95"]
    foreign = (await history(await connect("rival"), fleet))["overall"]
    assert (foreign["queued"], set(foreign["ended"].values()), foreign["total"]) == (0, {0}, None)


async def test_each_job_counts_once_however_many_end_at_once_and_whoever_records(api, fleet, redis):
    end_jobs(redis, "first", 250, ago=20 * MINUTE)
    assert [await succeeded(api, fleet) for _ in range(2)] == [250, 250]
    redis.delete("sf:finished")  # as retention does
    end_jobs(redis, "second", 7, ago=2 * MINUTE)
    assert {span: await succeeded(api, fleet, span) for span in SPANS} == {
        "15m": 7,
        "1h": 257,
        "24h": 257,
        "7d": 257,
    }
    ended = [period["ended"]["succeeded"] for period in (await history(api, fleet))["periods"]]
    assert (len(ended), [count for count in ended if count]) == (60, [250, 7])


async def test_percentiles_are_right_to_within_a_tenth(api, fleet, redis):
    end_jobs(redis, "quick", 90, ago=3 * MINUTE, wait=20, run=980)
    end_jobs(redis, "slow", 10, ago=2 * MINUTE, wait=30_000, run=570_000)
    overall = (await history(api, fleet))["overall"]
    assert overall["wait"] == pytest.approx({"p50": 0.02, "p95": 30}, rel=0.1)
    assert overall["total"] == pytest.approx({"p50": 1, "p95": 600}, rel=0.1)


async def test_a_ring_overwrites_its_oldest_points_and_expires(api, fleet, redis):
    step, length = SPANS["15m"]
    for back in range(2 * length, 0, -1):
        end_jobs(redis, f"at-{back}", 1, ago=back * step)
    assert await succeeded(api, fleet, "1h") == 2 * length
    assert await succeeded(api, fleet, "15m") < length
    assert redis.hlen(f"sf:history:acme:{step}") == length
    assert 0 < redis.pttl(f"sf:history:acme:{step}") <= step * length


async def test_an_unknown_span_is_refused_with_the_known_ones(api):
    assert "24h" in await api.refusal(422, "GET", "/v1/history", params={"span": "1y"})
