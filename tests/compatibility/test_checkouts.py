"""A checkout over a VM of release 0.1.0, which has no list of what earlier checkouts brought."""

from types import SimpleNamespace

import pytest

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.submission import Submission, SubmitSettings
from sandfleet_store.records import Records
from sandfleet_workers.attempt.jobs.unlisted_checkouts import refuse_unlisted_checkout
from sandfleet_workers.guest import GuestError
from tests.compatibility.freeze_fleet import TENANT
from tests.compatibility.samples import filled_store, load_ledger, read
from tests.support.redis import RedisServer

FACTS = read("0.1.0", "facts.json")
FOLDER = {"source": f"upload:{'0' * 64}", "path": ".", "archive": True}
CHECKOUT = {**FOLDER, "touch": True}  # as that release sent it


@pytest.fixture(scope="module")
async def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkouts")
    with RedisServer(folder / "redis") as redis, redis.client() as raw:
        load_ledger(raw, read("0.1.0", "ledger.json"))
        store, ledger = await filled_store("0.1.0", folder / "objects"), Ledger(redis.url, timeout=60)
        await ledger.open()
        yield SimpleNamespace(ledger=ledger, records=Records(ledger, store), redis=raw)
        await ledger.close()
        await store.close()


async def stage(old, parent=None, *inputs):
    """The record of a job with these inputs, whose uploads need not exist."""
    made = await old.ledger.jobs.enter(
        TENANT, Submission(JobSpec(command="true"), "base@1"), SubmitSettings(0)
    )
    spec = JobSpec.parse({"command": "true", "from": parent, "inputs": inputs})
    old.redis.hset(f"sf:job:{made.id}", "spec", spec.model_dump_json())
    return made.id


async def snapshot_of_a_sandbox(old, parent):
    spec = SandboxSpec.parse({"from": parent})
    made = await old.ledger.jobs.enter(TENANT, Submission(spec, "base@1"), SubmitSettings(0))
    snapshot = old.ledger.snapshots.new_id()
    frozen = old.redis.hget(f"sf:job:{FACTS['sandbox']}", "source").decode()
    old.redis.copy(f"sf:snapshot:{frozen}", f"sf:snapshot:{snapshot}")
    old.redis.hset(f"sf:snapshot:{snapshot}", mapping={"id": snapshot, "source": made.id})
    return snapshot


async def test_a_checkout_goes_over_stages_that_had_none(old):
    frozen = old.redis.hget(f"sf:job:{FACTS['sandbox']}", "source").decode()
    for first in (FACTS["archived"], FACTS["failed"], frozen):
        last = await stage(old, first, FOLDER, {**CHECKOUT, "path": "tests", "read_only": True})
        assert await refuse_unlisted_checkout(old.ledger, old.records, TENANT, last) is None


async def test_a_checkout_is_refused_over_an_earlier_one_however_far_back(old):
    first = await stage(old, None, CHECKOUT)
    second = await stage(old, first)
    for origin in (first, second, await snapshot_of_a_sandbox(old, second)):
        with pytest.raises(GuestError, match=f"{origin} stems from.*Run the earlier stages again.*--input"):
            await refuse_unlisted_checkout(old.ledger, old.records, TENANT, origin)


@pytest.mark.parametrize("gone", [f"job_{'0' * 25}", f"snap_{'0' * 25}"])
async def test_a_checkout_is_refused_where_an_ancestors_record_is_gone(old, gone):
    with pytest.raises(GuestError, match="would remain"):
        await refuse_unlisted_checkout(old.ledger, old.records, TENANT, await stage(old, gone))
