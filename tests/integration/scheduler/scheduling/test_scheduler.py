"""The unit tests again on a real Redis, which also counts its commands."""

from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support.ledger import join, submit
from tests.unit.scheduler.scheduling.test_scheduler import *  # noqa: F403

ONE_SLOT = ResourceVector(1, 1, 4096, 65536)


async def test_a_placement_takes_as_many_commands_in_a_large_fleet_as_in_a_small_one(ledger, redis, place):
    async def commands_with(names):
        leases = {name: await join(ledger, name, capacity=ONE_SLOT) for name in names}
        for _ in range(len(names) + 40):
            await submit(ledger)
        (job, worker), *_ = await place()
        assert await ledger.attempts.claim(job, 1, leases[worker], "token")
        assert await ledger.attempts.commit(job, "token", Outcome("succeeded", exit_code=0))
        redis.config_resetstat()
        assert [each for _, each in await place()] == [worker]
        return redis.info("stats")["total_commands_processed"]

    assert await commands_with(["first"]) == await commands_with([f"more-{n}" for n in range(30)])
