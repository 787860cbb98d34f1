"""What the ledger counts of sandboxes and volumes, and which trace it gives an attempt."""

import json

from sandfleet_store.histograms import histograms
from sandfleet_store.ledger.connection import new_id
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.storage.volumes import NewVersion
from sandfleet_store.runtime import tracing
from tests.support.ledger import submit
from tests.unit.store.ledger.test_rescues import Box


async def states(bench):
    return {state: count for state, count in (await bench.ledger.sandboxes.count_by_state()).items() if count}


async def counted(bench, *names):
    counts = await bench.ledger.backlog.counts()
    return [counts.get(name, 0) for name in names]


async def frozen_box(bench):
    sandbox, token = await bench.sandbox()
    await bench.publish(sandbox, token, token)
    assert await bench.ledger.sandboxes.mark_frozen(sandbox, token, again=False)
    return Box(bench, sandbox)


async def test_a_sandbox_is_counted_in_one_state_until_it_ends(bench):
    await submit(bench.ledger)
    box = await frozen_box(bench)
    assert await states(bench) == {"frozen": 1}
    await box.wake()
    assert await states(bench) == {"queued": 1}
    run = await box.run()
    await bench.sandbox()
    assert await states(bench) == {"running": 2}
    await box.lose(run)
    assert await states(bench) == {"running": 1, "lost": 1}
    await bench.ledger.jobs.cancel("default", box.id)
    assert await states(bench) == {"running": 1}


async def test_sandboxes_that_an_earlier_release_stored_or_changed_are_counted_right(bench, redis):
    box = await frozen_box(bench)
    redis.delete("sf:sandboxes_in:frozen")
    redis.sadd("sf:sandboxes_in:running", box.id, "sbx_gone")
    assert await states(bench) == {}
    async for _ in bench.ledger.accounts.recount():
        pass
    assert await states(bench) == {"frozen": 1}


async def test_a_wake_is_timed_from_the_queue_and_counted_once(bench, redis):
    run = await (box := await frozen_box(bench)).claim()
    redis.hincrby(f"sf:job:{box.id}", "queued", -70_000)
    for _ in range(2):  # as after a lost reply
        assert await bench.ledger.sandboxes.go_live(box.id, run.token, "boot")
    counts = await bench.ledger.backlog.counts()
    buckets, seconds = histograms(counts, "sandbox_wake")["boot"]
    assert [dict(buckets)[bound] for bound in ("60.0", "300.0", "+Inf")] == [0, 1, 1]
    assert seconds >= 70
    assert histograms(counts, "sandbox_create")["restore"][0][-1] == ("+Inf", 1)


async def test_losses_are_counted_by_their_cause_and_a_rollback_only_when_files_are_gone(bench):
    names = "sandbox_losses|fleet", "sandbox_losses|guest", "sandbox_rollbacks"
    box = await frozen_box(bench)
    await box.lose(run := await box.run())
    await box.rescue(run)
    run = await box.run()
    assert await counted(bench, *names) == [1, 0, 0]
    await bench.ledger.attempts.commit(box.id, run.token, Outcome("failed", "the guest panicked"))
    await box.lose(await box.claim())  # a start that fails loses nothing
    await box.run()
    assert await counted(bench, *names) == [1, 1, 1]


async def test_volumes_count_with_the_size_of_their_current_versions(bench):
    ledger, names = bench.ledger, ("volumes", "volume_bytes", "volume_saves|exclusive", "volume_saves|cache")

    async def save(name, mode, size, state="succeeded"):
        job = await submit(ledger, volumes=[{"name": name, "path": "/data", "mode": mode}])
        token, version = await bench.start(job), NewVersion(new_id("ver"), json.dumps({"size": size}), [])
        await ledger.volumes.stage(job, token, {name: version})
        await ledger.attempts.commit(job, token, Outcome(state))

    await save("data", "exclusive", 100)
    await save("data", "exclusive", 2**47)
    await save("npm", "cache", 7)
    await save("pip", "cache", 9, "failed")
    assert await counted(bench, *names) == [2, 2**47 + 7, 2, 1]
    await ledger.volumes.remove("default", "data", "somebody")
    assert await ledger.volumes.evict("default", -1)
    assert await counted(bench, *names) == [0, 0, 2, 1]


async def test_a_sandboxs_start_is_in_the_trace_of_the_call_that_woke_it_and_no_later_start_is(
    bench, monkeypatch
):
    box, sandboxes = await frozen_box(bench), bench.ledger.sandboxes
    monkeypatch.setattr(tracing, "current_text", lambda: "the waker's")
    await box.wake()
    claim = await bench.claim(box.id)
    assert claim.trace == "the waker's"
    await sandboxes.go_live(box.id, claim.token, "restore")
    await bench.publish(box.id, claim.token, claim.token)
    await sandboxes.mark_frozen(box.id, claim.token, again=True)
    assert (await bench.claim(box.id)).trace is None
