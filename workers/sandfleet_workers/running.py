"""The attempts that this worker has, kept in step with those that the ledger says it owns."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog

from sandfleet_store.ledger.leases.attempts import FAULT, Attempts, Claim, Outcome
from sandfleet_store.ledger.leases.workers import OwnedAttempt, ResetSandbox
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import retry_while_unavailable

from .attempt.lifecycle import AttemptSignals
from .attempt.spans import attempt_span

log = structlog.get_logger()


@dataclass
class _RunningAttempt:
    task: "asyncio.Task[None]" = field(init=False)
    signals: AttemptSignals = field(default_factory=AttemptSignals)
    claimed: bool = False
    changes: int = 0


class RunningAttempts:
    def __init__(
        self,
        ledger: Attempts,
        replicas: int | None,
        run: Callable[[Claim[Any], AttemptSignals], Awaitable[None]],
    ) -> None:
        self._ledger, self._replicas, self._run_claim = ledger, replicas, run
        self._entries: dict[str, _RunningAttempt] = {}  # by token

    def __len__(self) -> int:
        return len(self._entries)

    def claimed(self) -> set[str]:
        return {token for token, entry in self._entries.items() if entry.claimed}

    def deliver(self, job: str, attempt: int, lease: str) -> None:
        """The token is recorded before the claim, so the ledger never has one that this worker lacks."""
        token, entry = secrets.token_hex(8), _RunningAttempt()
        self._entries[token] = entry
        entry.task = asyncio.create_task(self._run(job, attempt, lease, token, entry))
        entry.task.add_done_callback(lambda _: self._entries.pop(token))

    async def _run(self, job: str, attempt: int, lease: str, token: str, entry: _RunningAttempt) -> None:
        structlog.contextvars.bind_contextvars(job=job, attempt=attempt)
        try:
            claiming = partial(self._ledger.claim, job, attempt, lease, token, self._replicas)
            claim = await retry_while_unavailable("the claim", claiming)
            if claim is None:
                log.debug("stale delivery dropped")
                return
            entry.claimed = True
            structlog.contextvars.bind_contextvars(tenant=claim.tenant, traceparent=claim.traceparent)
            log.info("attempt started", template=claim.template)
            with attempt_span(claim):
                await self._run_claim(claim, entry.signals)
        except Exception:
            log.exception("attempt crashed")  # the next renewal finds it missing, and reports the fault

    def reset(self, sandbox: ResetSandbox, lease: str) -> None:
        """Before `reconcile`, which would save the old run's memory for a rescue."""
        if entry := self._entries.get(sandbox.discarded):
            entry.signals.cancel.set()
        self.deliver(sandbox.job, sandbox.attempt, lease)

    async def reconcile(
        self, claimed_before: Set[str], owned: dict[str, OwnedAttempt], *, draining: bool
    ) -> None:
        """`claimed_before` was taken before the ledger was asked: later claims cannot be in its answer."""
        # Most of these have just committed. The rest were lost in a failover of Redis, and must not go on.
        for token in claimed_before - owned.keys():
            if entry := self._entries.get(token):
                entry.task.cancel()
        for token, (job, cancel, preempt, changes) in owned.items():
            if token not in self._entries:
                # Fenced, so it does nothing to an attempt that has committed since the ledger answered.
                lost = Outcome(FAULT, "its worker lost track of it")
                await self._ledger.commit(job, token, lost)
            elif cancel:
                self._entries[token].signals.cancel.set()
            elif preempt or draining:
                self._entries[token].signals.vacate.set()
            if (entry := self._entries.get(token)) and entry.changes != changes:
                entry.changes = changes
                entry.signals.changed.set()

    async def finish(self) -> None:
        while self._entries:
            await asyncio.wait([entry.task for entry in self._entries.values()])

    async def abandon(self) -> None:
        await asyncio.gather(*(stop(entry.task) for entry in list(self._entries.values())))
