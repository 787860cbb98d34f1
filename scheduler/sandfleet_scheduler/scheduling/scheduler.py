"""The scheduling loop. Every server runs one; the ledger checks each decision, so they need no leader."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

import structlog

from sandfleet_store.backends import Backends
from sandfleet_store.ledger.scheduling.backlog import Assignment, Choice
from sandfleet_store.runtime import celery_tasks
from sandfleet_store.runtime.aio import background
from sandfleet_store.runtime.retries import repeat_forever
from sandfleet_store.runtime.settings import Settings

from .placement import place
from .preemption import Preemption

log = structlog.get_logger()

_DEPTH = 32
_TICK = 0.25
_TICKS_PER_LEASE = 80  # at least, wherever the tick is longer than usual
_OUTAGE = 5  # ticks. A longer pause between two counts as an outage of Redis.
# Placement is woken by changes. This catches what only time changes, such as the end of a quarantine.
_LOOK_ANYWAY = 1.0
_SETTLE_WEBHOOK_WITHIN = 60.0
_RECORD_EVERY = 1.0
_STEPS_AT_ONCE = 25  # steps, of some hundred jobs each


def tick_for(settings: Settings) -> float:
    """Longer on a slow host, which rounds of upkeep at the usual pace would keep busy."""
    return max(_TICK, min(_TICK * settings.deadline_scale, settings.lease / _TICKS_PER_LEASE))


class Scheduler:
    def __init__(self, backends: Backends) -> None:
        self._settings, self._ledger, self._sender = backends.settings, backends.ledger, backends.sender
        self._mirror = backends.ledger.backlog.mirror(_DEPTH)
        self._tick = tick_for(backends.settings)
        self._refused: tuple[str, str] | None = None

    async def run(self) -> None:
        # Not a task group, which cancels only once: the Redis client may swallow that, and we never stop.
        async with background(
            repeat_forever("placing jobs", self._place, longest_pause=_TICK),
            repeat_forever("recovering leases", self._recover, longest_pause=_TICK),
            repeat_forever("repeating deliveries", self._repeat, longest_pause=_TICK),
            repeat_forever("recording history", self._record, longest_pause=_RECORD_EVERY),
        ):
            await asyncio.Future()

    async def place(self) -> list[Assignment] | None:
        """One step: send the next jobs to workers. Returns them, or None if no job can start now."""
        if not (choices := await self._plan()):
            return None
        assignments = await self._ledger.backlog.assign(choices, self._settings.claim_within)
        refused = None if assignments else (choices[0].job, choices[0].worker)
        if refused and refused == self._refused:  # once is a race with another server
            self._mirror.invalidate()
        self._refused = refused
        await self._deliver(assignments)
        return assignments

    async def _place(self) -> None:
        while await self.place() is not None:
            pass
        await self._ledger.backlog.changed(_LOOK_ANYWAY)

    async def _plan(self) -> list[Choice]:
        view = await self._mirror.view()
        preemption = Preemption(view.preemptible, self._settings.preempt_guard) if view.preemptible else None
        choices = place(view, self._settings.overtake_for, preemption)
        if preemption and preemption.chosen:
            log.info("preempting", jobs=preemption.chosen)
            await self._ledger.backlog.preempt(preemption.chosen)
        return choices

    async def _recover(self) -> None:
        for worker in await self._ledger.workers.expire(_OUTAGE * self._tick):
            log.warning("lease expired", worker=worker)
        await self._ledger.backlog.end_backoff()
        await self._ledger.waiting.advance()
        await self._ledger.sandboxes.end_lifetimes(self._settings.keep_sandboxes)
        await asyncio.sleep(self._tick)

    async def _repeat(self) -> None:
        await self._deliver(await self._ledger.backlog.redeliver(self._settings.claim_within))
        for tenant, job in await self._ledger.webhooks.take(_SETTLE_WEBHOOK_WITHIN):
            await self._sender.send(celery_tasks.WEBHOOK, celery_tasks.WEBHOOK_QUEUE, tenant, job)
        await self._ledger.batches.advance(_STEPS_AT_ONCE)
        await self._ledger.accounts.unblock(_STEPS_AT_ONCE)
        await self._ledger.backlog.end_stranded(self._settings.resume_within)
        await asyncio.sleep(2 * self._tick)

    async def _record(self) -> None:
        if not await self._ledger.history.record():
            await asyncio.sleep(_RECORD_EVERY)

    async def _deliver(self, assignments: Iterable[Assignment]) -> None:
        """One message for each worker, since each costs a write that Redis flushes."""
        attempts = defaultdict(list)
        for job, attempt, worker in assignments:
            attempts[worker].append((job, attempt))
            log.debug("assigned", job=job, attempt=attempt, worker=worker)
        for worker, its in attempts.items():
            await self._sender.send(celery_tasks.ATTEMPT, celery_tasks.WORKER_QUEUES + worker, *its)
