"""Leases and tethers while the servers' pulse has gaps."""

import pytest

from tests.support.ledger import join, let_time_pass, record, submit

# In hours, so that the time which a test takes is of no account.
LEASE, GAP, TICK = (hours * 3600 for hours in (20, 1.25, 1))


async def pulse(ledger, redis, *pauses):
    """Do what a server does after each pause, and return the workers whose lease ended."""
    ended = []
    for pause in pauses:
        let_time_pass(redis, pause)
        ended += await ledger.workers.expire(GAP)
        await ledger.sandboxes.end_lifetimes()
    return ended


async def test_a_dead_workers_lease_and_a_tether_end_though_the_server_stalls_now_and_then(ledger, redis):
    await pulse(ledger, redis, 0)
    await join(ledger, "dead", lease_time=LEASE)
    alive, job = await join(ledger, "alive", lease_time=LEASE), await submit(ledger)
    await ledger.jobs.tether(job, "request")
    await ledger.jobs.tether(job, "request", LEASE)
    ended = []
    for rounds in range(7):
        if rounds == 4:
            assert (ended, (await record(ledger, job)).state) == ([], "queued")
        ended += await pulse(ledger, redis, 1.2 * GAP, *[TICK] * 4)
        assert await ledger.workers.renew("alive", alive)
    assert (ended, (await record(ledger, job)).state) == (["dead"], "cancelled")


@pytest.mark.parametrize("outages", [1, 5])
async def test_outages_of_redis_end_no_lease_however_long_they_are(ledger, redis, outages):
    await pulse(ledger, redis, 0)
    lease = await join(ledger, "cut off", lease_time=LEASE)
    assert await pulse(ledger, redis, *[TICK] * 4, *[10 * LEASE, TICK] * outages, *[TICK] * 14) == []
    assert await ledger.workers.renew("cut off", lease)
