"""What a worker checks before it starts a VM, against a real server and ledger. No VM is started."""

import json
from contextlib import nullcontext
from unittest.mock import AsyncMock, Mock

import pytest

from sandfleet_store.ledger.leases.attempts import AttemptReport, Outcome
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.runtime.aio import background
from sandfleet_workers.attempt.authorization import Authorizer
from sandfleet_workers.attempt.secrets import StartRefused, follow_brokered
from sandfleet_workers.masking import Masker, Masks
from sandfleet_workers.network.gateway import BrokeredSecret
from tests.support.stand_in import eventually

VALUE = {"value": "first-value"}
BROKERED = VALUE | {"hosts": ["api.test"]}


@pytest.fixture
async def admin(connect):
    return await connect("acme", ["admin"])


class Bench:
    def __init__(self, fleet, worker, api):
        self.worker, self.api, self.ledger = worker, api, fleet.ledger
        settings = fleet.settings.model_copy(update={"minters": {"one": ["echo", "minted-value"]}})
        self.snapshots = Mock()
        self.authorize = Authorizer(
            fleet.ledger, fleet.keys, fleet.values, self.snapshots, settings
        ).authorize

    async def start(self, job):
        attempt = await self.worker.claim(job)
        attempt.secrets = await self.authorize(attempt.claim)
        return attempt

    async def save(self, attempt):
        snapshot = self.ledger.snapshots.new_id()
        await self.ledger.snapshots.publish(attempt.claim.job, attempt.claim.token, snapshot, "0" * 64, [])
        return snapshot

    async def frozen(self, **fields):
        job = await self.api.submit(after="freeze", **fields)
        attempt = await self.start(job)
        snapshot = await self.save(attempt)
        await attempt.end()
        return {"source": job, "snapshot": snapshot}

    async def suspended(self, **fields):
        attempt = await self.start(job := await self.api.submit(**fields))
        await self.save(attempt)
        await self.ledger.attempts.suspend(job, attempt.claim.token, AttemptReport({}))
        return await eventually(lambda: self.worker.try_claim(job, 1))

    async def set(self, name="KEY", body=VALUE):
        return (await self.api.json("PUT", f"/v1/secrets/{name}", json=body))["closed"]

    async def remove(self, name="KEY"):
        return (await self.api.json("DELETE", f"/v1/secrets/{name}"))["closed"]

    async def refusal(self, origin):
        return await self.api.refusal(403, "POST", "/v1/jobs", json={"command": "true", "from": origin})


@pytest.fixture
async def bench(fleet, worker, admin):
    await worker.leave()
    return Bench(fleet, await worker.join(network=True), admin)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "removed or has expired"),
        ({"value": "second-value"}, "replaced"),
        (VALUE | {"templates": ["other"]}, "no longer for the template"),
        (BROKERED, "now brokered"),
    ],
    ids=["removed", "replaced", "scope", "brokered"],
)
async def test_a_change_closes_the_memory_that_holds_the_value_until_it_is_undone(bench, change, cause):
    await bench.set()
    parent = await bench.frozen(secrets=["KEY"])
    child = await bench.frozen(**{"from": parent["source"]})
    rebooted = await bench.frozen(**{"from": parent["source"], "disk_only": True})
    queued = await bench.api.submit(**{"from": child["snapshot"]})
    assert await bench.set() == [], "the same value closes nothing"

    assert await (bench.set(body=change) if change else bench.remove()) == [parent, child]
    for origin in (parent["source"], child["snapshot"]):
        assert cause in (refusal := await bench.refusal(origin))
        assert "disk_only" in refusal
    with pytest.raises(StartRefused, match=cause):
        await bench.start(queued)
    await bench.frozen(**{"from": parent["source"], "disk_only": True})
    await bench.frozen(**{"from": rebooted["source"]})

    await bench.set()
    await bench.frozen(**{"from": child["source"]})


async def test_an_expiry_closes_it_too(bench):
    await bench.set()
    parent = await bench.frozen(secrets=["KEY"])
    await bench.set(body=VALUE | {"expires": "1ms"})

    async def expired():
        return not (await bench.api.json("GET", "/v1/secrets"))["secrets"]

    await eventually(expired)
    assert "expired" in await bench.refusal(parent["source"])


async def test_a_job_that_waits_for_its_parent_is_checked_when_it_starts(bench):
    await bench.set()
    parent = await bench.start(await bench.api.submit(secrets=["KEY"], after="freeze"))
    await bench.remove()
    child = await bench.api.submit(**{"from": parent.claim.job})
    await bench.save(parent)
    await parent.end()
    with pytest.raises(StartRefused, match="removed"):
        await bench.start(child)


async def test_a_brokered_secret_was_never_in_memory(bench):
    await bench.set(body=BROKERED)
    parent = await bench.frozen(secrets=["KEY"], network={"allow": ["api.test"]})
    assert await bench.remove() == []
    await bench.frozen(**{"from": parent["source"]})


async def test_a_snapshot_of_the_first_release_is_closed_only_by_the_values_that_its_guest_had(bench):
    await bench.set()
    await bench.set("BROKERED", BROKERED | {"value": "never-in-the-guest"})
    parent = await bench.frozen(secrets=["KEY", "BROKERED"], network={"allow": ["api.test"]})
    with bench.ledger.connection.redis() as redis:
        await redis.hset(f"sf:snapshot:{parent['snapshot']}", "grant", '{"secrets": ["BROKERED", "KEY"]}')
    state = AsyncMock(return_value=json.dumps({"format": 1, "masked": [VALUE["value"]]}))
    bench.snapshots.fetch = AsyncMock(return_value=nullcontext(Mock(host_state=state)))

    assert await bench.remove("BROKERED") == []
    child = await bench.frozen(**{"from": parent["source"]})
    assert await bench.remove() == [parent, child]
    with pytest.raises(StartRefused, match=r"KEY that has been removed.*disk_only"):
        await bench.start(await bench.api.submit(**{"from": parent["source"]}))


async def test_a_brokered_secrets_new_value_is_masked_in_output_that_is_under_way(bench, fleet):
    await bench.set(body=BROKERED)
    attempt = await bench.start(await bench.api.submit(secrets=["KEY"], network={"allow": ["api.test"]}))
    brokered = BrokeredSecret("KEY", "placeholder", VALUE["value"], ("api.test",))
    masker = Masker(masks := Masks([brokered.value]))
    assert masker.feed(b"second-value\n") == b"second-value\n"

    async def is_sent():
        return brokered.value == "second-value"

    following = follow_brokered(
        fleet.vault, fleet.keys, attempt.claim, attempt.secrets.opened, [brokered], masks
    )
    async with background(following):
        await bench.set(body=BROKERED | {"value": "second-value"})
        await eventually(is_sent)
    assert masker.feed(b"first-value second-value\n") == b"*** ***\n"


async def test_a_rescued_snapshot_closes_only_if_it_has_memory(bench):
    await bench.set()
    claim = (await bench.start(await bench.api.submit(secrets=["KEY"]))).claim
    record = (await bench.ledger.jobs.read(claim.tenant, [claim.job]))[claim.job]
    disk, whole = (SandboxRun.of(record, claim.token) for _ in range(2))
    for run, needs in ((disk, ""), (whole, "a-platform")):
        await bench.ledger.rescues.publish(run, "0" * 64, [], needs, "any")
        await bench.ledger.snapshots.keep(run.snapshot, 3600)
    assert [each["snapshot"] for each in await bench.remove()] == [whole.snapshot]
    assert (await bench.start(await bench.api.submit(**{"from": disk.snapshot}))).secrets.in_memory == []


async def test_a_minted_value_is_open_for_as_long_as_its_minter_is_bound(bench, operator):
    async def bind(minter):
        return await operator.json("PUT", "/v1/secrets/KEY?tenant=acme", json={"minter": minter})

    await bind("one")
    parent = await bench.frozen(secrets=["KEY"])
    child = await bench.frozen(secrets=["KEY"], **{"from": parent["source"]})
    assert (await bind("another"))["closed"] == [parent, child]


async def test_a_suspended_job_goes_on_after_a_replacement_and_its_snapshot_is_closed(bench):
    await bench.set()
    attempt = await bench.suspended(secrets=["KEY"], after="freeze")
    await bench.set(body={"value": "second-value"})
    await bench.authorize(attempt.claim)
    await bench.save(attempt)
    await attempt.end()
    assert "replaced" in await bench.refusal(attempt.claim.job)


async def test_a_suspended_job_whose_secret_is_removed_leaves_its_files(bench):
    await bench.set()
    attempt = await bench.suspended(secrets=["KEY"])
    await bench.remove()
    with pytest.raises(
        StartRefused, match=r"--from snap_\w+ --disk-only` opens what it had flushed"
    ) as refused:
        await bench.authorize(attempt.claim)
    await attempt.end(Outcome("cancelled"))
    await bench.ledger.snapshots.collect(0, 0)
    snapshot = (await bench.api.job(attempt.claim.job))["snapshot"]
    assert (snapshot in str(refused.value), "removed" in await bench.refusal(snapshot)) == (True, True)
    await bench.frozen(**{"from": snapshot, "disk_only": True})


async def test_an_ancestors_value_is_masked_however_many_came_after_it(bench):
    await bench.set()
    parent = await bench.frozen(secrets=["KEY"])
    child = await bench.start(await bench.api.submit(**{"from": parent["source"]}))
    assert (child.secrets.opened, child.secrets.in_memory) == ([], [VALUE["value"]])


async def test_the_list_of_what_closes_is_whole_beyond_one_page(bench):
    await bench.set()
    attempt = await bench.start(await bench.api.submit(secrets=["KEY"]))
    snapshots = []
    for _ in range(205):
        snapshots.append(await bench.save(attempt))
        await bench.ledger.snapshots.keep(snapshots[-1], 3600)
    assert [each["snapshot"] for each in await bench.remove()] == snapshots


async def test_a_rule_that_came_after_the_submit_holds_a_queued_job(bench, operator, connect):
    job = await bench.api.submit(artifacts=["out"])
    rule = {"what": ["job", "artifacts"], "reason": "a new rule"}
    await operator.json("PATCH", "/v1/tenants/acme", json={"policy": {"hold": [rule]}})
    with pytest.raises(StartRefused):
        await bench.start(job)
    status = await bench.api.job(job)
    assert (status["state"], status["attempts"], "a new rule" in json.dumps(status)) == ("held", 0, True)

    await (await connect("acme", ["approve"])).json("POST", f"/v1/jobs/{job}/approve")
    await (await bench.start(job)).end(artifacts={"out": b"data"})
    status = await bench.api.job(job)
    assert (status["state"], status["attempts"], status["export"]) == ("succeeded", 1, "held")


async def test_a_rule_that_came_after_the_submit_holds_what_starts_from_a_held_export(bench, operator):
    parent = await bench.api.submit(after="freeze", labels={"data": "customer"})
    child = await bench.api.submit(**{"from": parent})
    rule = {"what": "artifacts", "labels": {"data": "customer"}}
    await operator.json("PATCH", "/v1/tenants/acme", json={"policy": {"hold": [rule]}})
    await bench.save(attempt := await bench.start(parent))
    await attempt.end()
    with pytest.raises(StartRefused, match="whose export is held"):
        await bench.start(child)
    assert (await bench.api.job(child))["state"] == "held"


async def test_a_queued_job_is_refused_an_ancestors_secret_that_the_policy_no_longer_allows(bench, operator):
    await bench.set()
    child = await bench.api.submit(**{"from": (await bench.frozen(secrets=["KEY"]))["source"]})
    await operator.json("PATCH", "/v1/tenants/acme", json={"policy": {"secrets": []}})
    with pytest.raises(StartRefused, match="the secret KEY, which its snapshot may still hold"):
        await bench.start(child)
