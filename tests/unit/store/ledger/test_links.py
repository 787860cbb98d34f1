from datetime import UTC, datetime, timedelta

import pytest

from sandfleet.errors import InvalidRequest
from sandfleet.models.links import PreviewRequest
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.jobs import links
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings


async def create(ledger, sandbox, expires="1h"):
    return await ledger.links.create_preview(
        "default", sandbox, PreviewRequest(port=80, expires=expires), "me"
    )


async def test_the_ledger_and_the_trail_hold_no_part_of_a_url(ledger, bench, redis):
    sandbox, _ = await bench.sandbox()
    label, preview = await create(ledger, sandbox)
    assert await ledger.links.previews(sandbox) == [await ledger.links.preview(preview.id)] == [preview]
    stored = redis.get(f"sf:preview:{preview.id}")
    for _ in range(2):
        await ledger.links.revoke_previews("default", sandbox, "you", preview.id)
    events = [each for each in (await ledger.audit.pending("default", 100))[1] if "preview" in each]
    assert [(each["event"], each["actor"], each["preview"]) for each in events] == [
        ("preview.created", "me", preview.id),
        ("preview.revoked", "you", preview.id),
    ]
    assert label[-40:] not in f"{stored}{events}"
    assert redis.keys("sf:preview*") == []
    assert not redis.hexists("sf:charges", f"sf:preview:{preview.id}")


async def test_a_sandbox_has_a_limit_of_previews_and_revokes_only_its_own(ledger, bench, monkeypatch):
    monkeypatch.setattr(links, "MOST_PREVIEWS", 2)
    (one, _), (other, _) = await bench.sandbox(), await bench.sandbox()
    (_, first), (_, second) = await create(ledger, one), await create(ledger, one)
    with pytest.raises(InvalidRequest, match="revoke some"):
        await create(ledger, one)
    await ledger.links.revoke_previews("default", other, "me", second.id)
    await ledger.links.revoke_previews("default", one, "me", first.id)
    assert [second, (await create(ledger, one))[1]] == await ledger.links.previews(one)


async def test_links_are_valid_until_they_are_revoked_or_their_sandbox_ends(ledger):
    made = await ledger.jobs.enter("default", Submission(SandboxSpec(), "base@1"), SubmitSettings(0))
    sandbox = made.id
    assert not await ledger.links.any_valid()
    await create(ledger, sandbox)
    assert await ledger.links.any_valid()
    await ledger.links.revoke_previews("default", sandbox, "me")
    assert not await ledger.links.any_valid()

    await create(ledger, sandbox)
    await ledger.jobs.cancel("default", sandbox)
    assert not await ledger.links.any_valid()


async def test_an_artifact_link_counts_until_it_expires(ledger):
    for hours, valid in ((-1, False), (1, True), (-1, True)):
        expiry = datetime.now(UTC) + timedelta(hours=hours)
        await ledger.links.note_artifact_link("default", "job_1", "0" * 64, expiry, "me")
        assert await ledger.links.any_valid() == valid
