"""Usage is counted once, from a worker's report to the object store, and adds up in every grouping."""

import asyncio
import gzip
import random
import time
from collections import Counter

import pytest

from sandfleet.errors import HostError, Unavailable
from sandfleet.models.fleet import TenantRules
from sandfleet_store.ledger.accounts.amounts import Amounts, JobUsage
from sandfleet_store.ledger.leases.attempts import FAULT, AttemptReport, Outcome
from sandfleet_store.objects import Corrupt, open_store
from sandfleet_store.usage.segments import date_of
from sandfleet_store.usage.store import UsageStore
from tests.support.ledger import NO_OUTAGE, fall_silent, submit
from tests.support.usage import HOUR_MS, backdate, reading, run, totals

DAY = 86400


@pytest.fixture
async def objects(tmp_path):
    store = open_store(tmp_path.as_uri())
    yield store
    await store.close()


@pytest.fixture
def usage(ledger, objects):
    return UsageStore(ledger.meters, objects)


async def total(usage, tenant="default"):
    return (await totals(usage, "tenant", tenant=tenant)).get(tenant, Amounts())


async def run_for_days(bench, redis, labels=None, **amounts):
    """For the last three, so that at least two whole days are due for the store."""
    job = await submit(bench.ledger, labels=labels or {})
    backdate(redis, job, token := await bench.start(job), 73)
    await bench.ledger.meters.report(job, token, reading(**amounts), last=True)
    await bench.ledger.attempts.commit(job, token, Outcome("succeeded"))


def large_labels(number):
    """Seventeen of these fill a segment."""
    return {f"note{i}": f"{number:04}".ljust(1024, "x") for i in range(60)}


async def test_repeated_and_late_reports_add_nothing(bench, ledger, usage, redis):
    token = await bench.start(job := await submit(ledger))
    for cpu, last in [(5, False), (5, False), (9, False), (7, False), (12, True), (12, True), (9, False)]:
        await ledger.meters.report(job, token, reading(cpu_ms=cpu, sent_bytes=2**50 + cpu), last=last)
    assert await total(usage) == Amounts(cpu_ms=12, sent_bytes=2**50 + 12, runs=1)
    assert redis.keys("sf:meter:*") == []


async def test_a_repeated_claim_is_one_run_and_keeps_its_meter(bench, ledger, usage):
    token = await bench.start(job := await submit(ledger))
    await ledger.meters.report(job, token, reading(cpu_ms=5))
    assert await ledger.attempts.claim(job, 1, bench.lease, token)
    await ledger.meters.report(job, token, reading(cpu_ms=8))
    assert await total(usage) == Amounts(cpu_ms=8, runs=1)


async def test_a_status_has_the_usage_of_all_attempts(bench, ledger, usage):
    job = await submit(ledger, retries=1)
    endings = Outcome(FAULT, "its VMM died"), Outcome("failed", exit_code=1), Outcome("succeeded")
    for peak, outcome in zip((10, 30, 20), endings, strict=True):
        token = await bench.start(job)
        await ledger.meters.report(job, token, JobUsage(Amounts(1500, 512_000), 1, 2, peak), last=True)
        last = {"usage": {"cpu_seconds": 1.5, "disk_used_bytes": peak}}
        await ledger.attempts.commit(job, token, outcome, AttemptReport(last))
    assert (await bench.get(job)).status().usage == {
        "cpu_seconds": 4.5,
        "memory_gib_seconds": 1.5,
        "runs": 3,
        "stored_bytes": 0,
        "sent_bytes": 0,
        "received_bytes": 0,
        "disk_read_bytes": 3,
        "disk_written_bytes": 6,
        "peak_memory_bytes": 30,
        "disk_used_bytes": 20,
    }
    assert await total(usage) == Amounts(4500, 1_536_000, runs=3)


async def test_a_run_counts_even_after_it_has_lost_its_job_and_its_record(bench, ledger, usage, redis):
    token = await bench.start(job := await submit(ledger, max_faults=0, labels={"customer": "a"}))
    await ledger.meters.report(job, token, reading(cpu_ms=5))
    fall_silent(redis, "w")
    await ledger.workers.expire(NO_OUTAGE)
    assert (await bench.get(job)).status().usage["cpu_seconds"] == 0.005
    assert redis.ttl(f"sf:meter:{job}:{token}") > 0  # for a worker that never comes back
    await ledger.jobs.forget([job])
    await ledger.meters.report(job, token, reading(cpu_ms=8), last=True)
    assert await totals(usage, "label:customer") == {"a": Amounts(cpu_ms=8, runs=1)}
    assert not redis.exists(f"sf:job:{job}")


async def test_a_sandbox_shows_its_usage_while_it_runs(bench, ledger):
    sandbox, token = await bench.sandbox()
    await ledger.meters.report(sandbox, token, reading(cpu_ms=250))
    used = (await bench.get(sandbox)).sandbox_status().usage
    assert (used["cpu_seconds"], used["runs"]) == (0.25, 1)


async def test_what_a_run_adds_to_the_store_counts_once(bench, ledger, usage):
    token = await bench.start(job := await submit(ledger, labels={"customer": "a"}))
    for _ in range(2):
        await ledger.attempts.append_log(job, token, 2000, 0, b"x")
        await ledger.attempts.append_log(job, token, 1000, 0, b"x")  # opened again, as after a suspension
        await ledger.accounts.count_artifacts(job, token, 50_000)
        await bench.publish(job, token, "memory", "disk")  # of 100 bytes each
        await bench.stage(job, token, data="files")
    await ledger.attempts.commit(job, token, Outcome("succeeded"), AttemptReport({}, log_size=3000))
    assert await totals(usage, "label:customer") == {"a": Amounts(stored_bytes=53_300, runs=1)}


async def test_a_run_over_midnight_is_split_by_its_time_on_each_day(bench, ledger, usage, redis):
    token = await bench.start(job := await submit(ledger))
    backdate(redis, job, token, 25)
    began = int(redis.hget(f"sf:meter:{job}:{token}", "at"))
    await ledger.meters.report(job, token, reading(cpu_ms=10**9 + 7))
    ended = int(redis.hget(f"sf:meter:{job}:{token}", "at"))
    days, midnight = await totals(usage, "day"), (began // (DAY * 1000) + 1) * DAY * 1000
    share = (midnight - began) / (ended - began)
    assert days[date_of(began // (DAY * 1000))].cpu_ms == int((10**9 + 7) * share)
    assert sum(day.cpu_ms for day in days.values()) == 10**9 + 7
    hour = began // HOUR_MS + 1
    [one] = (await totals(usage, "day", range(hour, hour + 1))).values()
    assert one.cpu_ms == pytest.approx(10**9 * HOUR_MS / (ended - began), abs=2)


async def test_stored_bytes_count_by_time_also_while_no_server_ran(ledger, usage, redis):
    redis.hset("sf:tenant:default", mapping={"stored_bytes": 2**30, "snapshot_bytes": 2**30})
    await ledger.meters.sample_storage("default", 400 * DAY)
    at, size = redis.hget("sf:usage_sampled", "default").split()
    redis.hset("sf:usage_sampled", "default", f"{(began := int(at) - 72 * HOUR_MS)} {int(size)}")
    redis.hset("sf:tenant:default", "snapshot_bytes", 0)
    await ledger.meters.sample_storage("default", 400 * DAY)
    at, size = map(int, redis.hget("sf:usage_sampled", "default").split())
    kept = await totals(usage, "template")
    assert kept == {None: Amounts(kept_byte_seconds=round(2**31 * (at - began) / 1000))}
    assert size == 2**30
    assert list((await totals(usage, "day")).values())[1].public()["stored_gib_days"] == pytest.approx(2)


async def test_groupings_agree_before_and_after_the_rows_are_stored(bench, usage, redis):
    chance, expected = random.Random(24), Counter()
    for number in range(24):
        customer = chance.choice(["a", "", 'é "\\/\n😀', None])
        labels = large_labels(number) | ({} if customer is None else {"customer": customer})
        await run(bench, labels, cpu_ms=(cpu := chance.randrange(10**6)))
        expected[customer] += cpu
    await run_for_days(bench, redis, {"customer": "a"}, cpu_ms=999_983)
    expected["a"] += 999_983

    async def reports():
        groupings = ("day", "template", "tenant", "label:customer", "label:note7", "label:nobody's")
        return {by: await totals(usage, by, limit=13) for by in groupings}

    before = await reports()
    await usage.store_due("default")
    assert len(await usage.objects("default")) >= 3
    assert await reports() == before
    assert {key: each.cpu_ms for key, each in before["label:customer"].items()} == expected
    assert (len(before["label:note7"]), list(before["template"])) == (25, ["base"])
    assert len({Amounts.total(groups.values()) for groups in before.values()}) == 1


@pytest.mark.full
async def test_redis_keeps_at_most_a_segment_of_rows_however_many_labels_there_are(bench, usage, redis):
    for number in range(36):
        await run(bench, large_labels(number), cpu_ms=1)
    await usage.store_due("default")
    left = sum(len(row) for name in redis.keys("sf:usage_rows:*") for row in redis.hkeys(name))
    assert left < 1 << 20
    assert [each.cpu_ms for each in (await totals(usage, "label:note0")).values()] == [1] * 36


async def test_rows_that_wait_for_the_store_count_against_the_ledgers_quota(bench, ledger, usage, redis):
    await run_for_days(bench, redis, cpu_ms=10**6)
    waiting = (await ledger.accounts.space("default")).ledger
    await usage.store_due("default")
    assert (await ledger.accounts.space("default")).ledger < 1 << 20 < waiting


async def test_servers_that_race_or_die_while_storing_count_it_once(bench, usage, redis, monkeypatch):
    await run_for_days(bench, redis, cpu_ms=10**6)

    async def die(*_):
        raise Unavailable("it died")

    with monkeypatch.context() as patch:
        patch.setattr(usage.meters, "mark_stored", die)
        with pytest.raises(Unavailable):
            await usage.store_due("default")
    assert (await total(usage)).cpu_ms == 10**6
    segment, day = await usage.meters.close_segment("default")
    await asyncio.gather(usage.store_due("default"), usage.store_due("default"))
    await usage.meters.mark_stored("default", segment, day, Amounts(cpu_ms=1))  # one that had stalled
    assert (await total(usage)).cpu_ms == (await totals(usage, "template"))["base"].cpu_ms == 10**6


async def test_a_report_is_whole_though_its_rows_are_stored_while_it_reads(bench, usage, redis):
    await run_for_days(bench, redis, cpu_ms=10**6)
    pauses = iter(range(100))

    async def pause():
        if next(pauses) == 1:  # it has the list of segments
            await usage.store_due("default")

    assert (await totals(usage, "template", pause=pause))["base"].cpu_ms == 10**6
    assert await usage.objects("default")


async def test_a_ledger_from_a_backup_has_the_usage_of_its_time(bench, usage, redis):
    await run_for_days(bench, redis, cpu_ms=1000)
    backup = {name: redis.dump(name) for name in redis.keys("*")}
    await run_for_days(bench, redis, cpu_ms=50_000)
    await usage.store_due("default")
    redis.flushall()
    for name, value in backup.items():
        redis.restore(name, 0, value)
    await usage.store_due("default")
    assert await totals(usage, "template") == {"base": Amounts(cpu_ms=1000, runs=1)}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "is missing"), (b"\x1f\x8bnonsense", "is damaged"), (gzip.compress(b'{"format": 2}'), "newer")],
    ids=["missing", "damaged", "newer"],
)
async def test_an_unreadable_segment_is_an_error_and_no_smaller_total(
    bench, usage, objects, redis, content, complaint
):
    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    name = (await usage.objects("default"))[0]
    await (objects.put_bytes(name, content) if content else objects.delete(name))
    with pytest.raises(HostError, match=f"{name} .*{complaint}"):
        await totals(usage, "template")
    assert (await total(usage)).cpu_ms == 10**6


async def test_a_lost_segment_keeps_no_later_rows_in_redis(bench, usage, objects, redis):
    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    lost = {name: await objects.get_bytes(name) for name in await usage.objects("default")}
    await objects.delete_prefix("usage/")
    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    assert len(await usage.objects("default")) > len(lost)
    for name, content in lost.items():
        await objects.put_bytes(name, content)
    assert (await totals(usage, "template"))["base"].cpu_ms == 2 * 10**6


async def test_nor_does_one_that_fails_the_stores_checksum(bench, usage, objects, redis, monkeypatch):
    async def fail_checksum(key):
        raise Corrupt(f"{key} has other bytes")

    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    before = await usage.objects("default")
    monkeypatch.setattr(objects, "get_bytes", fail_checksum)
    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    assert len(await usage.objects("default")) > len(before)
    with pytest.raises(HostError, match="is damaged"):
        await totals(usage, "template")


async def test_days_past_their_retention_are_deleted(bench, usage, objects, redis):
    await run_for_days(bench, redis, cpu_ms=10**6)
    await usage.store_due("default")
    before, first = await totals(usage, "day"), date_of(int(time.time() // DAY) - 2)
    await usage.expire("default", 2 * DAY)
    after = await totals(usage, "day")
    assert after == {day: amounts for day, amounts in before.items() if day >= first} != before
    assert {found.key async for found in objects.list("usage/")} == set(await usage.objects("default"))


async def test_tenants_are_counted_apart(bench, ledger, usage):
    await ledger.tenants.put("acme", TenantRules())
    await run(bench, cpu_ms=1)
    await run(bench, tenant="acme", cpu_ms=20)
    assert [(await total(usage, name)).cpu_ms for name in ("default", "acme")] == [1, 20]
