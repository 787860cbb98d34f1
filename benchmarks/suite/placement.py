"""Whether the size of a fleet and its backlog shows in the cost of placing one job."""

import os
import secrets
import time
from collections import deque
from contextlib import AsyncExitStack, ExitStack

from sandfleet.models.fleet import TenantRules
from sandfleet_scheduler.scheduling.scheduler import Scheduler
from sandfleet_store.backends import open_backends
from sandfleet_store.runtime.settings import Settings
from tests.support.ledger import HOUR, join, submit
from tests.support.redis import RedisServer

from .meters import cpu_ms
from .row import Figure, Row
from .simulated import room, run_job

_SLOTS = 4
_COPIES_AT_ONCE = 10_000
# Submitting a million jobs would take minutes, so each tenant's first is copied, whole, under new ids.
_COPY = """
local model = 'sf:job:' .. ARGV[1]
local tenant, lane = unpack(redis.call('HMGET', model, 'tenant', 'lane'))
for _ = 1, tonumber(ARGV[2]) do
  local seq = redis.call('INCR', 'sf:seq')
  local id = string.format('job_%025d', seq)
  redis.call('COPY', model, 'sf:job:' .. id)
  redis.call('HSET', 'sf:job:' .. id, 'id', id, 'seq', seq)
  redis.call('ZADD', 'sf:lane:' .. lane, seq, id)
  redis.call('ZADD', 'sf:jobs:' .. tenant, seq, id)
end
redis.call('HINCRBY', 'sf:tenant:' .. tenant, 'queued', ARGV[2])
"""


def placement(bench):
    """CPU time of the real scheduler and its Redis, from when a slot is free until nothing more fits."""
    large, small = bench.size((1_000_000, 1000, 100), (5000, 50, 10)), (1000, 10, 1)
    with bench.folder() as folder, ExitStack() as stack:
        servers = [stack.enter_context(RedisServer(folder / name, appendonly=False)) for name in "ab"]
        sides = [_Side(server, folder, *size) for server, size in zip(servers, (large, small), strict=True)]
        bench.run(_measure(sides, bench.size(25, 1)))
    what = "one placement: {:,} jobs, {:,} hosts, {} tenants".format(*large)
    figure = Figure(what, sides[0].cost, "{:,}, {} and {}".format(*small), sides[1].cost, "ms", at_most=3)
    facts = {"redis_cpu_ms": sides[0].in_redis / sides[0].placed, "queued_job_kib": sides[0].job_kib}
    return Row([figure], facts | {"placements": sides[0].placed})


async def _measure(sides, seconds):
    """A mean, and over many seconds, so that what the scheduler does only now and then is in it."""
    async with AsyncExitStack() as stack:
        for side in sides:
            await side.fill(stack)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for side in sides:
                await side.replace_a_job()


class _Side:
    def __init__(self, server, folder, jobs, hosts, tenants):
        self._server, self._store = server, (folder / "objects").as_uri()
        self._jobs, self._hosts, self._tenants = jobs, hosts, [f"tenant-{n}" for n in range(tenants)]
        self._running = deque()
        self.placed, self.in_redis, self._in_scheduler = 0, 0.0, 0.0

    @property
    def cost(self):
        return (self.in_redis + self._in_scheduler) / self.placed

    async def fill(self, stack):
        """Every slot is taken, and the whole backlog waits."""
        settings = Settings(
            redis_url=self._server.url,
            allow_lossy_redis=True,
            store_url=self._store,
            fleet_key=secrets.token_hex(32),
            claim_within=HOUR,
        )
        fleet = await stack.enter_async_context(open_backends(settings))
        self._ledger, self._scheduler = fleet.ledger, Scheduler(fleet)
        each = (self._jobs + self._hosts * _SLOTS) // len(self._tenants)
        with self._server.client() as redis:
            for tenant in self._tenants:
                # Without `max_cpus`, a tenant that runs alone leaves one slot free for others.
                await self._ledger.tenants.put(tenant, TenantRules(max_cpus=self._hosts * _SLOTS))
                model = await submit(self._ledger, tenant)
                for done in range(1, each, _COPIES_AT_ONCE):
                    redis.eval(_COPY, 0, model, min(each - done, _COPIES_AT_ONCE))
            self.job_kib = redis.info("memory")["used_memory"] / 1024 / each / len(self._tenants)
        names = [f"host-{n}" for n in range(self._hosts)]
        self._leases = {name: await join(self._ledger, name, capacity=room(_SLOTS)) for name in names}
        await self._place(self._hosts * _SLOTS)

    async def replace_a_job(self):
        job, attempt, worker = self._running.popleft()
        await run_job(self._ledger, self._leases[worker], job, attempt)
        await self._ledger.workers.renew(worker, self._leases[worker])
        await submit(self._ledger, self._tenants[self.placed % len(self._tenants)])
        ours, its = cpu_ms(os.getpid()), cpu_ms(self._server.pid)
        await self._place(1)
        self._in_scheduler += cpu_ms(os.getpid()) - ours
        self.in_redis += cpu_ms(self._server.pid) - its
        self.placed += 1

    async def _place(self, expected):
        before = len(self._running)
        while (placed := await self._scheduler.place()) is not None:
            self._running += placed
        if len(self._running) - before != expected:
            raise RuntimeError(f"{len(self._running) - before} jobs were placed in room for {expected}")
