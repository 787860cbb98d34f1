"""A sandbox's idempotency key, inputs and webhook."""

import pytest

from sandfleet.errors import Conflict
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger.connection import key
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome

HOOK = "http://app.test/hook"


async def enter(ledger, spec):
    made = await ledger.jobs.enter("default", Submission(spec, "base@1"), SubmitSettings())
    return made if isinstance(made, str) else made.id


async def freeze(bench, box, token):
    await bench.publish(box, token, token)
    assert await bench.ledger.sandboxes.mark_frozen(box, token, again=False)


async def wake(bench, box):
    await bench.ledger.sandboxes.wake(await bench.get(box))
    return await bench.live(box)


async def deliver_all(ledger, box):
    changes = []
    while change := await ledger.webhooks.next_change("default", box):
        assert await ledger.webhooks.take(60) == [("default", box)]
        for _ in range(2):  # as after a lost reply
            await ledger.webhooks.settle("default", box, failure=None, pauses=[], change=change.number)
        changes.append((change.number, change.state))
    assert await ledger.webhooks.count() == 0
    return changes


async def test_a_key_names_a_sandbox_for_as_long_as_it_lives(ledger, redis):
    spec, once = SandboxSpec(idempotency_key="k"), key("once", "default", "sandbox:k")
    job = await enter(ledger, JobSpec(command="x", idempotency_key="k"))
    first = await enter(ledger, spec)
    assert job != first == await enter(ledger, spec)
    assert (redis.pttl(once), redis.hexists(key("charges"), once)) == (-1, True)
    with pytest.raises(Conflict, match=f"sandbox {first}"):
        await enter(ledger, SandboxSpec(idempotency_key="k", cpus=2))
    await ledger.jobs.cancel("default", first)
    assert not redis.hexists(key("charges"), once)
    assert await enter(ledger, spec) != first


async def test_inputs_are_held_for_a_reset_until_it_is_destroyed(bench, redis):
    ledger, sha256 = bench.ledger, "a" * 64
    await ledger.uploads.complete("default", sha256, await ledger.uploads.begin("default", sha256, 1), 1)
    job = await enter(ledger, JobSpec(command="x"))
    await bench.end(job, "succeeded")

    def holds():
        return int(redis.hget(key("upload", "default", sha256), "users")), redis.hlen(key("readers"))

    inputs = [{"source": source, "path": "a"} for source in (f"upload:{sha256}", f"job://{job}")]
    box, token = await bench.sandbox(inputs=inputs)
    assert holds() == (1, 1)
    await freeze(bench, box, token)
    assert holds() == (1, 1)
    await ledger.jobs.cancel("default", box)
    assert holds() == (0, 0)


async def test_changes_of_state_go_out_in_order_and_a_failure_holds_back_the_rest(bench):
    ledger = bench.ledger
    box, token = await bench.sandbox(webhook=HOOK)
    assert await ledger.sandboxes.go_live(box, token, "restore")  # a repeat
    await freeze(bench, box, token)
    await ledger.attempts.commit(box, await wake(bench, box), Outcome(FAULT, "its VMM died"))
    await ledger.jobs.cancel("default", box)
    assert await ledger.webhooks.settle("default", box, failure="503", pauses=[0], change=1) == "retrying"
    assert (await bench.get(box)).sandbox_status().webhook == "retrying: 503"
    states = ["running", "frozen", "running", "lost", "destroyed"]
    assert await deliver_all(ledger, box) == list(enumerate(states, 1))
    assert (await bench.get(box)).sandbox_status().webhook == "delivered"


async def test_a_receiver_that_is_away_misses_older_changes_but_never_the_last(bench):
    box, token = await bench.sandbox(webhook=HOOK)
    for _ in range(17):
        await freeze(bench, box, token)
        token = await wake(bench, box)
    assert [number for number, _ in await deliver_all(bench.ledger, box)] == [1, *range(5, 36)]
