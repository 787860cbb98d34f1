"""The life of an attempt."""

import asyncio
import errno
import posixpath
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from sandfleet._errors import HostError, SandfleetError
from sandfleet_store.counts import observe
from sandfleet_store.fleet import Fleet
from sandfleet_store.ledger.attempts import FAULT, Claim, Outcome, Report
from sandfleet_store.patience import patiently
from sandfleet_templates.parts import Image

from ..cores import Cores, Tenancy
from ..gate import Gate, stop
from ..guest import Context, Guest, GuestError, GuestLost
from ..images import Images
from ..pool import Kind, Pool
from ..vm import Driver, Machine, Shape, VmFault
from ..vm.driver import DiskFull
from ..vm.shield import to_the_end
from . import command
from .artifacts import Artifacts
from .inputs import Inputs
from .output import Output

log = structlog.get_logger()

# A guest that trickles its artifacts must not keep its VM for ever.
_COLLECT_WITHIN = 900.0


@dataclass(frozen=True)
class Workshop:
    """What the attempts of one worker share."""

    fleet: Fleet
    driver: Driver
    images: Images
    pool: Pool
    cores: Cores
    gate: Gate
    spool: Path


class Attempt:
    def __init__(self, shop: Workshop, claim: Claim) -> None:
        self._shop, self._claim, self._spec = shop, claim, claim.spec
        self._scale = shop.fleet.settings.deadline_scale
        self._output = Output(shop.fleet, claim, shop.spool)
        self._artifacts = Artifacts(shop.fleet, claim, shop.spool)
        self._seconds = {"queued": claim.waited}
        self._facts: dict[str, Any] = {"vmm": shop.driver.vmm, "accel": shop.driver.accel}
        self._teardown: asyncio.Task[None] | None = None

    async def run(self, cancelled: asyncio.Event) -> None:
        """Cancelling this task abandons the attempt: it commits nothing, and still releases everything."""
        async with AsyncExitStack() as stack:
            stack.callback(self._output.close)
            stack.push_async_callback(self._artifacts.close)
            stack.push_async_callback(self._await_teardown)
            outcome = await self._work_until(cancelled)
            report = None
            try:
                report = await self._store()
            except Exception as error:
                outcome = self._blame(error)
            attempts, claim = self._shop.fleet.ledger.attempts, self._claim
            counted = await patiently(
                "the commit", lambda: attempts.commit(claim.job, claim.token, outcome, report)
            )
            log.info("attempt ended", **vars(outcome), start=self._facts.get("start"), counted=counted)

    async def _work_until(self, cancelled: asyncio.Event) -> Outcome:
        work, cancel = asyncio.create_task(self._work()), asyncio.create_task(cancelled.wait())
        async with AsyncExitStack() as stack:
            for task in (asyncio.create_task(self._output.ship()), cancel, work):
                stack.push_async_callback(stop, task)
            await asyncio.wait([work, cancel], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                return Outcome("cancelled", "cancelled on request")
            return self._blame(error) if (error := work.exception()) else work.result()

    async def _work(self) -> Outcome:
        shop, spec = self._shop, self._spec
        async with AsyncExitStack() as stack:
            with self._phase("template"):
                image = await shop.images.get(self._claim.template, self._output.notice)
            with self._phase("start"):
                kind = Kind(image, Shape(spec.cpus, spec.memory, spec.disk))
                machine, self._facts["start"] = await shop.pool.take(kind)
            stack.callback(self._retire, machine, kind)
            stack.enter_context(shop.cores.running(machine.pid, Tenancy(spec.priority, spec.cpus)))
            stack.push_async_callback(stop, asyncio.create_task(shop.gate.govern(machine)))
            outcome = await self._in_guest(machine.guest, image)
            if outcome.state == "timed_out":
                with suppress(GuestLost):
                    await machine.pause()  # raises a fault if it was the VMM that hung, and not the command
            return outcome

    async def _in_guest(self, guest: Guest, image: Image) -> Outcome:
        spec, gate = self._spec, self._shop.gate
        context = Context(
            posixpath.join(image.cwd, spec.cwd) if spec.cwd else image.cwd, spec.user or image.user
        )
        inputs = Inputs(self._shop.fleet.store, self._claim, guest, context)
        with self._phase("inputs"):
            await inputs.copy_in()
        await gate.passage()
        grace = command.KILL_GRACE * self._scale
        with self._phase("run"):
            env = self._environment(image)
            process = await guest.spawn(context, spec.argv, env=env, pids=spec.pids, stdin=inputs.stdin())
            outcome = await command.watch(process, self._output, gate, spec.timeout, grace)
        if not spec.artifacts:
            return outcome
        with self._phase("artifacts"):
            try:
                # What the command left running could change the files while they are read.
                if await gate.limit(grace, process.kill()) and await gate.limit(
                    _COLLECT_WITHIN * self._scale, self._artifacts.collect(guest, context)
                ):
                    return outcome
                problem = "the guest took too long"
            except (GuestLost, GuestError) as error:
                problem = str(error)
        reason = "; ".join(filter(None, [outcome.reason, f"its artifacts were not all collected: {problem}"]))
        return Outcome(
            "timed_out" if outcome.state == "timed_out" else "failed", reason, outcome.exit_code or None
        )

    def _environment(self, image: Image) -> dict[str, str]:
        claim = self._claim
        traced = {"TRACEPARENT": claim.traceparent} if claim.traceparent else {}
        own = {"SANDFLEET_JOB_ID": claim.job, "SANDFLEET_ATTEMPT": str(claim.attempt)}
        return {**image.env, **traced, **own, **self._spec.env}

    def _retire(self, machine: Machine, kind: Kind) -> None:
        """The VM goes while the result is stored, since neither needs the other."""
        self._facts["usage"] = vars(machine.usage())
        self._teardown = asyncio.create_task(self._shop.pool.destroy(machine, kind))

    async def _await_teardown(self) -> None:
        if self._teardown:
            await to_the_end(self._teardown)

    async def _store(self) -> Report:
        with self._phase("store"):
            listing = await self._artifacts.store()
            await self._output.store()
        counts = observe("wait", self._spec.priority, self._claim.waited)
        for phase, seconds in self._seconds.items():
            counts |= observe("phase", phase, seconds)
        if start := self._facts.get("start"):
            counts[f"starts|{start}"] = 1
        timings = {phase: round(seconds * 1000, 1) for phase, seconds in self._seconds.items()}
        result = {**self._facts, **self._output.summary(), **listing, "timings": timings}
        return Report(result, self._output.size, counts)

    def _blame(self, error: BaseException) -> Outcome:
        """The one place that tells the job's own failures from the fleet's."""
        if isinstance(error, GuestLost | GuestError):
            return Outcome("failed", str(error))
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = HostError(f"the host's disk is full under {self._shop.spool}; free some space there")
        if isinstance(error, VmFault | SandfleetError):
            return Outcome(FAULT, str(error), lasting=isinstance(error, HostError | DiskFull))
        log.error("attempt crashed", exc_info=error)
        return Outcome(FAULT, f"the worker failed with {type(error).__name__}; its log has the cause")

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[name] = time.monotonic() - start
