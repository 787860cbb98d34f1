"""Freezes a running sandbox when it is idle, drained or asked to, and takes its snapshots."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, cast

import structlog

from sandfleet.errors import HostError, Pending, SandfleetError
from sandfleet.models.http.trace_context import TraceContext
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.jobs.sandboxes import Sandboxes
from sandfleet_store.ledger.leases.attempts import FAULT, Outcome
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.aio import racing, stop
from sandfleet_store.runtime.retries import retry_while_unavailable

from ..attempt.lifecycle import Attempt
from ..attempt.outcomes import CANCELLED
from ..attempt.publisher import SnapshotPublisher
from ..attempt.spans import subject_of
from ..attempt.vm import AttemptVm
from ..attempt.volumes import VolumesNotSaved
from ..guest import GuestLost
from ..parts.part import PartDamaged
from ..snapshots.local import LocalSnapshot
from ..vm.driver import VmFault
from .activity import Activity
from .metrics import MetricsSampler
from .network import NetworkFollower
from .pause import PauseFollower

log = structlog.get_logger()

FROZEN, MOVING = Outcome("frozen"), Outcome("moving")
_POLL_EVERY = 0.25
# The call that woke it must get here, and its command must get on, before it may freeze again.
_FIRST_CALL = 1.0
_AFTER_A_FAILED_FREEZE = 10.0
_CALLS_WAIT = 5.0  # for the upload of a freeze
_LAST_CAPTURE_WITHIN = 20.0
_ANSWER_WITHIN = 20.0
_REMEMBERED_REQUESTS = 64


class _NotFrozen(Exception):
    """The VM runs on."""


class SandboxFreezer:
    def __init__(
        self,
        attempt: Attempt[SandboxSpec],
        vm: AttemptVm,
        network: NetworkFollower,
        pause: PauseFollower,
        publisher: SnapshotPublisher,
        ledger: Sandboxes,
        scale: float,
    ) -> None:
        assert vm.session
        self.session, self.activity = vm.session, Activity(vm.session, lambda: vm.egress.traffic)
        self.id, self.machine, self._attempt, self._vm = attempt.claim.job, vm.machine, attempt, vm
        self._publisher, self._ledger, self._scale = publisher, ledger, scale
        self._network, self._pause, self.metrics = network, pause, MetricsSampler(vm.session)
        self._saving = asyncio.Lock()  # one snapshot at a time, so that the last stored is the newest
        self._snapshot_requests: dict[str, asyncio.Task[str]] = {}
        self._freeze_requests = 0
        self._freeze_trace: TraceContext | None = None  # of the latest of those
        self._wake = asyncio.Event()
        self._freeze_tried: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._calls_wait = _CALLS_WAIT * scale

    @property
    def is_vacating(self) -> bool:
        return self._attempt.signals.vacate.is_set()

    def vacate(self) -> None:
        """As in a drain: if a command runs, the sandbox goes on where there is room."""
        self._attempt.signals.vacate.set()
        self._wake.set()

    async def mark_used(self) -> None:
        await retry_while_unavailable("recording a use", lambda: self._ledger.mark_used(self.id))

    async def _mark_saved(self, keep: float) -> bool:
        mark = partial(self._ledger.mark_saved, self.id, self._attempt.claim.token, keep)
        return await retry_while_unavailable("keeping a snapshot", mark)

    async def run_until_frozen(self) -> Outcome:
        not_before = time.monotonic() + _FIRST_CALL
        # Or freezing it in a loop would leave no time for the command that woke it.
        if self._attempt.claim.origin:
            until = time.monotonic() + max(_FIRST_CALL * self._scale, self._attempt.stats.seconds["start"])
            while time.monotonic() < until and not (self.activity.calls and self.session.idle_for()):
                await self._tick()
        while True:
            while not self._freeze_is_due(not_before):
                await self._tick()
            async with self._saving:
                if self._freeze_is_due(not_before):  # a call may have come while the lock was taken
                    asker = self._freeze_trace if self._freeze_requests else None
                    try:
                        with tracing.span_under(asker, "freeze sandbox", subject_of(self._attempt.claim)):
                            if outcome := await self._freeze():
                                return outcome
                    except _NotFrozen as error:
                        self._freeze_tried.set_result(str(error))
                        self._freeze_tried = asyncio.get_running_loop().create_future()
                        if self._pause.is_overdue:
                            return await self._stop_unfrozen(str(error))
                        log.warning("cannot be frozen, and runs on", cause=str(error))
                        not_before = time.monotonic() + _AFTER_A_FAILED_FREEZE
                        await self._tick()  # so that waiting requests see the failure

    async def _stop_unfrozen(self, cause: str) -> Outcome:
        """No lifetime ends a paused sandbox, so it must not run on. Its disk is rescued, as after a crash."""
        self.session.shut()
        await self._vm.recorder.sync()
        await self._vm.close_session()
        await asyncio.shield(self._vm.retire())
        return Outcome(
            FAULT, f"it was stopped, as it was paused and could not be frozen: {cause}", anywhere=True
        )

    async def run_until_saved(self) -> Outcome:
        """Like `run_until_frozen`. But if it is destroyed first, its volumes are saved before that."""
        async with racing(self.run_until_frozen(), self._attempt.signals.cancel.wait()) as (running, _):
            if running.done():
                return cast(Outcome, running.result())
        self.session.shut()
        await self.end_requests()
        if self._vm.teardown:  # a freeze has just saved them
            return CANCELLED
        await self._vm.recorder.thaw()
        async with AsyncExitStack() as still:
            is_saved = await self._read_volumes(still) and await self._stage_volumes()
        if not is_saved:
            with suppress(HostError, Pending):  # a snapshot may yet keep what they lack
                await self._snapshot(0)
        return CANCELLED

    async def _read_volumes(self, still: AsyncExitStack) -> bool:
        attempt, machine = self._attempt, self._vm.machine
        if not attempt.volumes.are_exclusive:
            return False
        async with racing(
            attempt.volumes.read_changes(self._vm, attempt.masks, still), machine.is_withheld.wait()
        ) as (reading, _):
            failure = (
                reading.exception() if reading.done() else VolumesNotSaved("its worker was short of memory")
            )
        if failure:
            await self._note_unsaved(failure)
        return not failure

    async def _stage_volumes(self) -> bool:
        try:
            await self._attempt.volumes.stage()
        except (VolumesNotSaved, VmFault, OSError, SandfleetError) as error:
            await self._note_unsaved(error)
            return False
        return True

    async def _note_unsaved(self, error: BaseException) -> None:
        """Its disk still has the changes, so it freezes or ends all the same."""
        log.warning("its volumes were not saved", cause=(cause := self._attempt.masks.text(str(error))))
        await self._attempt.volumes.note_failure(cause)

    async def _store(self, snapshot: LocalSnapshot, with_volumes: bool) -> str:
        if with_volumes:
            await self._stage_volumes()
        return await self._publisher.publish(snapshot)

    async def _tick(self) -> None:
        """Wait until it is time to check again. Raises the VM's failure."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_EVERY):
                await self._wake.wait()
        self._wake.clear()
        if failure := self._vm.machine.guest.channel.failure:
            raise failure

    def _freeze_is_due(self, not_before: float) -> bool:
        saving = not all(task.done() for task in self._snapshot_requests.values())
        is_busy = saving or self._network.is_busy
        idle = 0 < self._attempt.claim.spec.idle_timeout <= self.activity.idle_for() and not is_busy
        unasked = (idle or self.is_vacating) and time.monotonic() >= not_before
        return self._freeze_requests > 0 or unasked

    async def _freeze(self) -> Outcome | None:
        """The VM ends only once its snapshot is durable. None if it had to run on before then."""
        self.session.shut()
        # Only a drain interrupts commands that nobody asked to stop, so those go on elsewhere at once.
        moving, calls = self.session.busy and not self._freeze_requests, self.activity.calls
        self._publisher.failure = None
        log.debug("freezing")
        try:
            async with (
                AsyncExitStack() as still
            ):  # or its volumes would lack the last writes before the freeze
                with_volumes = await self._read_volumes(still)
                snapshot = await self._vm.capture()
        except VmFault as error:
            self.session.reopen()
            raise _NotFrozen(error) from None
        log.debug("saved locally")
        async with AsyncExitStack() as stack:
            stack.enter_context(snapshot)
            storing = asyncio.create_task(self._store(snapshot, with_volumes))
            storing.add_done_callback(lambda _: self._wake.set())
            stack.push_async_callback(stop, storing)
            deadline, has_warned = time.monotonic() + self._calls_wait, False
            while not storing.done():
                keeps_calls_waiting = self.activity.calls > calls and time.monotonic() > deadline
                if self._publisher.failure or keeps_calls_waiting:
                    if not self._pause.is_paused:
                        break
                    if not has_warned:
                        log.warning("is paused, so it stands still until its snapshot is stored")
                        has_warned = True
                await self._tick()
            if not storing.done() or storing.exception():
                await self._run_on_while(storing)
                return None
        self._freeze_tried.set_result(None)
        await self._vm.close_session()
        await asyncio.shield(self._vm.retire())
        await self.mark_used()
        return MOVING if moving else FROZEN

    async def _run_on_while(self, storing: "asyncio.Task[str]") -> None:
        """The next freeze has only what changes meanwhile to upload, and calls wait longer for that."""
        cause = self._publisher.failure or "the upload is slow"
        log.warning("runs on until its snapshot is stored", cause=cause)
        await self._vm.recorder.thaw()
        self.session.reopen()
        self._calls_wait *= 2
        while not storing.done():
            if self._pause.is_paused:  # the next freeze stops the guest, and waits for the store
                return
            await self._tick()
        try:
            storing.result()
        except PartDamaged as error:
            raise _NotFrozen(error) from None
        await self._mark_saved(0)

    async def capture_for_rescue(self) -> None:
        """The worker must give the VM up. Its memory has its processes and its unsynced writes."""
        vm = self._vm
        self.session.shut()
        await self.end_requests()
        if vm.machine.frozen or not vm.machine.alive:
            return
        vm.recorder.skip_slow_sync = True
        capturing = asyncio.create_task(vm.capture())
        await asyncio.wait([capturing], timeout=_LAST_CAPTURE_WITHIN * self._scale)
        if not capturing.done():
            vm.retire()
        try:
            (await capturing).release()
        except (VmFault, GuestLost) as error:
            log.warning("only its disk can be rescued", cause=str(error))

    async def end_requests(self) -> None:
        self._freeze_tried.cancel()
        await asyncio.gather(*map(stop, self._snapshot_requests.values()))

    def note_call(self, action: str) -> None:
        can_wait = action in ("control/snapshot", "control/network")  # for the end of a freeze
        if action not in ("control/freeze", "control/metrics") and (self.session.is_open or not can_wait):
            self.activity.note_call()

    async def control(self, action: str, body: dict[str, Any]) -> dict[str, Any]:
        """A server's request. Once begun it goes on without the server, and a repeat joins it."""
        if action == "resume":
            return {}
        if action == "metrics":
            return (await self.metrics.read()).model_dump(mode="json")
        if action == "network":
            await self._network.catch_up(_ANSWER_WITHIN)
            return {}
        if action != "freeze":
            return {"snapshot": await self._answer(self._snapshot_once(body["request"], body["keep"]))}
        self._freeze_requests += 1
        self._freeze_trace = tracing.current()
        self._wake.set()
        try:
            if failure := await self._answer(self._freeze_tried):
                raise HostError(f"sandbox {self.id} could not be frozen, and runs on: {failure}")
        finally:
            self._freeze_requests -= 1
        return {}

    async def _answer(self, work: "asyncio.Future[Any]") -> Any:
        await asyncio.wait([work], timeout=_ANSWER_WITHIN)
        if not work.done() or work.cancelled():
            cause = f", which waits as {self._publisher.failure}" if self._publisher.failure else ""
            raise Pending(f"sandbox {self.id} is being saved{cause}")
        return work.result()

    def _snapshot_once(self, request: str, keep: float) -> "asyncio.Task[str]":
        requests = self._snapshot_requests
        if request not in requests:
            for old in [name for name, task in requests.items() if task.done()][:-_REMEMBERED_REQUESTS]:
                del requests[old]
            if sum(not task.done() for task in requests.values()) >= _REMEMBERED_REQUESTS:
                raise Pending(f"sandbox {self.id} has many snapshots under way")
            requests[request] = asyncio.create_task(self._snapshot(keep))
        return requests[request]

    async def _snapshot(self, keep: float) -> str:
        async with self._saving:
            if self._vm.teardown:  # a freeze came first, and its snapshot will serve
                raise Pending(f"sandbox {self.id} is being frozen")
            try:
                snapshot = await self._vm.capture(keep_running=True)
            except (VmFault, GuestLost) as error:
                cause = self._attempt.masks.text(str(error))
                raise HostError(f"no snapshot could be taken of sandbox {self.id}: {cause}") from None
            with snapshot:
                publishing = self._publisher.publish(snapshot)
                async with racing(publishing, self._upload_delays_pause()) as (published, _):
                    if not published.done():
                        raise Pending(f"sandbox {self.id} is being paused")
                    name: str = published.result()
            if not await self._mark_saved(keep):
                raise Pending(f"sandbox {self.id} has left this worker")
        return name

    async def _upload_delays_pause(self) -> None:
        """Return once it does: the guest runs during a snapshot's upload, for which a freeze has to wait."""
        while not (self._pause.is_paused and self._publisher.failure):
            await asyncio.sleep(_POLL_EVERY)
