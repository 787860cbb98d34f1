from sandfleet.models.fleet import TenantRules
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.jobs import access
from sandfleet_store.ledger.jobs.access import AccessPair
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings


async def queued(ledger, tenant="default"):
    return (await ledger.jobs.enter(tenant, Submission(SandboxSpec(), "base@1"), SubmitSettings(0))).id


async def indexed(ledger):
    return set((await ledger.access.since(0, 100))[0])


async def test_a_pair_is_noted_once_and_leaves_with_its_sandbox(ledger, redis):
    sandbox = await queued(ledger)
    for key in "aba":
        await ledger.access.note(AccessPair(sandbox, key))
    assert await ledger.access.of(sandbox) == [(sandbox, "b"), (sandbox, "a")]
    pairs, mark = await ledger.access.since(0, 100)
    assert sorted(pairs) == [(sandbox, "a"), (sandbox, "b")]
    assert await ledger.access.since(mark + 1, 100) == ([], mark + 1)
    await ledger.jobs.cancel("default", sandbox, "done", actor="me")
    for gone in (sandbox, "sbx_none"):
        await ledger.access.note(AccessPair(gone, "c"))
    assert redis.keys("sf:access*") == redis.keys("*sbx_none*") == []


async def test_a_sandbox_keeps_its_latest_keys(ledger, monkeypatch):
    monkeypatch.setattr(access, "MOST_KEYS", 2)
    sandbox = await queued(ledger)
    for key in "abac":
        await ledger.access.note(AccessPair(sandbox, key))
    assert await indexed(ledger) == set(await ledger.access.of(sandbox)) == {(sandbox, "a"), (sandbox, "c")}


async def test_a_tenant_past_its_limit_pushes_out_only_its_own(ledger, monkeypatch):
    monkeypatch.setattr(access, "MOST_PAIRS", 2)
    await ledger.tenants.put("acme", TenantRules())
    theirs, ours = AccessPair(await queued(ledger, "acme"), "a"), await queued(ledger)
    for pair in (theirs, *(AccessPair(ours, key) for key in "abcd")):
        await ledger.access.note(pair)
    assert await indexed(ledger) == {theirs, (ours, "c"), (ours, "d")}
