"""An upgrade: today's server starts on the ledger and the objects that a released fleet left."""

import asyncio
import json
import math
import shutil
from dataclasses import replace

import pytest

from sandfleet import HostError, verify_webhook
from sandfleet.models import audit
from sandfleet_scheduler.scheduling.recount import recount
from sandfleet_scheduler.scheduling.retention import Retention
from sandfleet_store.chunks.names import FLEET, Namespace
from sandfleet_store.records import archive_key
from sandfleet_workers.attempt.host_state import HostState
from sandfleet_workers.attempt.jobs.inputs import read_upload
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.network.gateway.state import GatewayState
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.part import Part
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.pool.template_versions import VersionDocument
from sandfleet_workers.sandbox.session.state import SessionState
from sandfleet_workers.snapshots.manifest import SnapshotManifest
from tests.compatibility.freeze_fleet import OWN, SECRET, TENANT
from tests.compatibility.samples import (
    FOR_EVER,
    STORED,
    answer,
    filled_store,
    known_part,
    parse_whole,
    read,
)
from tests.support.ledger import fall_silent
from tests.support.snapshots import part_store
from tests.support.stand_in import eventually


async def _is_stored(fleet, sha256):
    """Under its owner's name for it, or its hash as in 0.1.0."""
    keyring = await fleet.keys.load()
    names = [Namespace(keyring, owner).part(sha256) for owner in (TENANT, FLEET)]
    return await fleet.ledger.parts.find(*names, sha256)


def test_every_answer_is_as_it_was(old):
    for path, then in read(old.release, "answers.json").items():
        assert known_part(answer(old.responses[path]), then) == then, path


def test_a_long_log_and_a_long_list_of_artifacts_are_whole(old):
    result = old.client.job(old.large).wait()
    assert result.stdout == b"y\n" * 550_000
    assert {f"out/{number:0200}" for number in range(1, 81)} <= {each.path for each in result.artifacts}


def test_the_audit_trail_verifies_and_goes_on(old):
    old.client.set_secret("NEW", "a new value")
    head = audit.AuditHead(**old.cluster.call("GET", "/v1/audit/head"))
    assert head.seq > len(read(old.release, "answers.json")["/v1/audit"])
    assert audit.verify(map(json.dumps, old.client.audit()), head).first == 1


async def test_secrets_decrypt(old):
    found, keyring = await old.fleet.vault.get(TENANT, ["PLAIN", "BROKERED"]), await old.fleet.keys.load()
    assert [each.value(keyring) for each in found] == [SECRET, SECRET]


def test_a_webhook_verifies(old):
    sent = read(old.release, "webhook.json")
    secret = old.cluster.call("GET", f"/v1/tenants/{TENANT}/webhook-secret")["secret"]
    event = verify_webhook(sent["body"].encode(), sent["headers"], secret, tolerance=math.inf)
    assert (event.type, event.data.id) == ("job.failed", old.failed)


def test_an_idempotency_key_still_names_its_job(old):
    assert old.client.submit("true", idempotency_key="once", **OWN).id == old.keyed


async def test_a_queued_job_runs_to_its_end(old):
    attempt = await old.worker.claim(old.queued)
    spec = attempt.claim.spec
    assert (spec.argv, spec.secrets) == (["cat", "input"], ["PLAIN"])
    async for chunk in read_upload(old.fleet.store, attempt.claim, spec.inputs[0].source):
        await attempt.write(chunk)
    await attempt.end()
    result = old.client.job(old.queued).wait()
    assert (result.state, result.stdout) == ("succeeded", b"an upload\n")


async def test_a_held_job_runs_on_its_template_once_approved(old):
    approver = old.cluster.call("POST", "/v1/tokens", json={"roles": ["approve"]})["token"]
    with old.cluster.client(token=approver) as client:
        client.approve(old.held)
    attempt = await old.worker.claim(old.held)
    document = VersionDocument.parse("tools@1", attempt.claim.templates["tools@1"].document)
    assert (document.config.env["TOOLS"], document.config.workdir) == ("1", "/workspace")
    assert await _is_stored(old.fleet, document.digest)
    await attempt.end()
    assert old.client.job(old.held).wait().state == "succeeded"


async def test_the_job_of_a_lost_worker_runs_again(old):
    fall_silent(old.redis, "worker-1")
    # Or it would get a whole lease to come back, counted from when Redis did.
    old.redis.hset("sf:worker:worker-1", "lease_time", 0)
    old.redis.delete("sf:pulse")
    await old.worker.run(old.running, b"again")
    job = old.client.job(old.running)
    assert [each.outcome for each in job.wait().history] == ["fault", "succeeded"]
    assert [chunk.data for chunk in job.logs(attempt=1)] == [b"live\n"]


async def test_a_batch_continues_from_its_results_file(old, tmp_path):
    folder = shutil.copytree(STORED / old.release / "batch", tmp_path / "batch")
    before = (folder / "results.jsonl").read_text().splitlines()
    [batch] = old.client.batches()
    [left] = old.client.jobs(batch=batch.id, state="queued")
    await old.worker.run(left.id, b"3\n")
    done = await asyncio.to_thread(
        old.cluster.cli, "batch", "jobs.jsonl", "--out", "results.jsonl", cwd=folder, timeout=30
    )
    assert done.returncode == 1, done.stderr  # its second job failed
    *kept, last = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    assert kept == list(map(json.loads, before))
    assert (last["line"], last["id"], last["stdout"]) == (3, left.id, "3\n")
    assert [each.total for each in old.client.batches()] == [3]


async def _states(old, manifest, folder):
    """The samples hold a real snapshot's small parts only. Nothing in them may be lost by reading."""
    pins, fleet = Pins(PartCache(folder), TENANT), old.fleet
    parts = part_store(pins.parts, fleet.store, fleet.ledger.parts, fleet.keys.load)

    async def fetch(part):
        return (await parts.fetch(pins, "sample", part)).read_bytes()

    content = SnapshotManifest.parse(await fetch(Part(sha256=manifest, size=1 << 20)), manifest)
    for part in content.parts().values():
        assert await _is_stored(fleet, part.sha256)
    return parse_whole(HostState, await fetch(content.host_state)), parse_whole(
        ChannelState, await fetch(content.channel)
    )


async def test_a_frozen_sandbox_wakes_with_the_state_of_its_host(old, tmp_path):
    record = await old.fleet.records.get(TENANT, old.sandbox, "sandbox")
    await old.fleet.ledger.sandboxes.wake(record)
    origin = (await old.worker.claim(old.sandbox)).claim.origin
    host, channel = await _states(old, origin.manifest, tmp_path)
    assert (host.env, host.masked) == ({"A": "1"}, [SECRET])
    process = parse_whole(SessionState, host.session).commands[0]
    assert process.facts.number in channel.calls
    assert [piece.data for piece in process.outbox.pieces] == [b"ready\n"]
    parse_whole(GatewayState, host.gateway)


async def test_a_suspended_job_goes_on_at_a_compatible_worker(old, tmp_path):
    claim = (await eventually(lambda: old.worker.try_claim(old.suspended, 1))).claim
    host, channel = await _states(old, claim.origin.manifest, tmp_path)
    assert host.command.number in channel.calls
    assert host.command.output.tails[1] == b"before\n"


async def test_what_it_stored_counts_against_the_quotas_once(old):
    async def counted():
        await recount(old.fleet)
        await old.fleet.trail.recount(TENANT)
        return await old.fleet.ledger.accounts.space(TENANT)

    tenant, store = await old.fleet.ledger.tenants.get(TENANT), old.fleet.store
    folders = (f"{kind}/{TENANT}/" for kind in ("jobs", "uploads", "audit"))
    listed = sum([found.size for folder in folders async for found in store.list(folder)])
    steps = {json.loads(old.redis.get(step))["sha256"] for step in old.redis.keys(f"sf:step:{TENANT}:*")}
    cache = sum(int(old.redis.hget(f"sf:part:{sha256}", "size")) for sha256 in steps)
    first, second = await counted(), await counted()
    assert first.stored == second.stored == listed + cache + tenant.snapshot_bytes
    records = [
        name for name in old.redis.keys("sf:job:*") if old.redis.hget(name, "tenant") == TENANT.encode()
    ]
    assert first.ledger > sum(len(value) for name in records for value in old.redis.hvals(name)) > 0


async def test_archived_jobs_expire_and_no_others(old, tmp_path):
    store = await filled_store(old.release, tmp_path)
    overdue = old.fleet.settings.model_copy(update={"keep_jobs": -FOR_EVER})
    await Retention(replace(old.fleet, store=store, settings=overdue)).expire()
    left = {each.key.split("/")[2] async for each in store.list("jobs/")}
    await store.close()
    assert left & {old.archived, old.failed} == {old.failed}


async def test_a_newer_ledger_is_refused(old):
    was = old.redis.getset("sf:format", 999)
    try:
        with pytest.raises(HostError, match=r"format 999.*upgrade"):
            await old.fleet.ledger.open()
    finally:
        old.redis.set("sf:format", was)


async def test_a_newer_archived_job_is_refused(old):
    job, store = "job_" + "0" * 25, old.fleet.store
    fields = json.loads(await store.get_bytes(archive_key(TENANT, old.archived)))
    await store.put_bytes(
        archive_key(TENANT, job), json.dumps(fields | {"id": job, "format": "999"}).encode()
    )
    with pytest.raises(HostError, match="newer version"):
        old.client.job(job).status()
