"""Usage, put into a ledger as workers do and read as the API does."""

from sandfleet_store.ledger.accounts.amounts import Amounts, JobUsage
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.usage.totals import GroupPage, UsageQuery
from tests.support.ledger import submit

ALWAYS = range(10**8)
HOUR_MS = 3_600_000


def reading(**amounts):
    return JobUsage(Amounts(**amounts))


def backdate(redis, job, token, hours):
    """Make it so that the run last reported that long ago."""
    redis.hincrby(f"sf:meter:{job}:{token}", "at", -hours * HOUR_MS)


async def run(bench, labels=None, tenant="default", **amounts):
    job = await submit(bench.ledger, tenant, labels=labels or {})
    token = await bench.start(job)
    await bench.ledger.meters.report(job, token, reading(**amounts), last=True)
    assert await bench.ledger.attempts.commit(job, token, Outcome("succeeded"))
    return job


async def _no_pause():
    pass


async def totals(usage, by, hours=ALWAYS, *, tenant="default", limit=1000, pause=_no_pause):
    """Amounts by key, from all pages."""
    rows, after = [], None
    while True:
        await UsageQuery(usage, by, hours, page := GroupPage(limit, after), pause).add(tenant)
        found, after = page.finish()
        rows += found
        if after is None:
            assert len(dict(rows)) == len(rows)
            assert Amounts.total(amounts for _, amounts in rows) == page.total
            return dict(rows)
