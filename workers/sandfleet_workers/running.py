"""The attempts that this worker has, kept in step with those that the ledger says it owns."""

import asyncio
import secrets
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import structlog

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec import JobSpec
from sandfleet.models.templates import BuildSpec
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.ledger.leases.workers import OwnedAttempt
from sandfleet_store.runtime.aio import stop
from sandfleet_store.runtime.retries import retry_while_unavailable

from .attempt.builds.runner import BuildAttempt
from .attempt.jobs.runner import JobAttempt
from .attempt.lifecycle import Attempt, AttemptSignals
from .attempt.workshop import Workshop
from .sandbox.runner import SandboxAttempt

log = structlog.get_logger()

_KINDS: dict[type, type[Attempt[Any]]] = {
    JobSpec: JobAttempt,
    BuildSpec: BuildAttempt,
    SandboxSpec: SandboxAttempt,
}


@dataclass
class _RunningAttempt:
    task: "asyncio.Task[None]" = field(init=False)
    job: str
    orders: AttemptSignals = field(default_factory=AttemptSignals)
    attempt: Attempt[Any] | None = None  # once it is claimed


class RunningAttempts:
    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._entries: dict[str, _RunningAttempt] = {}  # by token

    def __len__(self) -> int:
        return len(self._entries)

    def claimed(self) -> set[str]:
        return {token for token, entry in self._entries.items() if entry.attempt}

    def sandbox(self, sandbox: str, token: str) -> SandboxAttempt | None:
        entry = self._entries.get(token)
        attempt = entry.attempt if entry and entry.job == sandbox else None
        return attempt if isinstance(attempt, SandboxAttempt) and attempt.live else None

    def deliver(self, job: str, attempt: int, lease: str) -> None:
        """The token is recorded before the claim, so the ledger never has one that this worker lacks."""
        token, entry = secrets.token_hex(8), _RunningAttempt(job)
        self._entries[token] = entry
        entry.task = asyncio.create_task(self._run(job, attempt, lease, token, entry))
        entry.task.add_done_callback(lambda _: self._entries.pop(token))

    async def _run(self, job: str, attempt: int, lease: str, token: str, entry: _RunningAttempt) -> None:
        structlog.contextvars.bind_contextvars(job=job, attempt=attempt)
        attempts, replicas = self._shop.fleet.ledger.attempts, self._shop.fleet.settings.replicas
        try:
            claim = await retry_while_unavailable(
                "the claim", lambda: attempts.claim(job, attempt, lease, token, replicas)
            )
            if claim is None:
                log.debug("stale delivery dropped")
                return
            entry.attempt = _KINDS[type(claim.spec)](self._shop, claim, entry.orders)
            structlog.contextvars.bind_contextvars(tenant=claim.tenant, traceparent=claim.traceparent)
            log.info("attempt started", template=claim.template)
            await entry.attempt.run()
        except Exception:
            log.exception("attempt crashed")  # the next renewal finds it missing, and reports the fault

    async def reconcile(
        self, claimed_before: Set[str], owned: dict[str, OwnedAttempt], *, draining: bool
    ) -> None:
        """`claimed_before` was taken before the ledger was asked: later claims cannot be in its answer."""
        # Most of these have just committed. The rest were lost in a failover of Redis, and must not go on.
        for token in claimed_before - owned.keys():
            if entry := self._entries.get(token):
                entry.task.cancel()
        for token, (job, cancel, preempt) in owned.items():
            if token not in self._entries:
                # Fenced, so it does nothing to an attempt that has committed since the ledger answered.
                lost = Outcome(FAULT, "its worker lost track of it")
                await self._shop.fleet.ledger.attempts.commit(job, token, lost)
            elif cancel:
                self._entries[token].orders.cancel.set()
            elif preempt or draining:
                self._entries[token].orders.vacate.set()

    async def finish(self) -> None:
        while self._entries:
            await asyncio.wait([entry.task for entry in self._entries.values()])

    async def abandon(self) -> None:
        await asyncio.gather(*(stop(entry.task) for entry in list(self._entries.values())))
