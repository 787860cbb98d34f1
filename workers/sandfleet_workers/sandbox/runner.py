"""The attempt of a sandbox: its time on this worker, from its start or resume to its next freeze."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import structlog

from sandfleet.errors import HostError, Pending, SandfleetError
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet_store.ledger.leases.attempts import Claim, Outcome
from sandfleet_store.ledger.leases.rescues import SandboxRun
from sandfleet_store.runtime.aio import background, stop, uncancellable
from sandfleet_store.runtime.retries import retry_while_unavailable

from ..attempt.host_state import HostState
from ..attempt.lifecycle import Attempt, AttemptSignals
from ..attempt.workshop import Workshop
from ..guest import GuestLost
from ..snapshots.errors import SnapshotDamaged
from ..snapshots.local import LocalSnapshot
from ..snapshots.store import StoredSnapshot
from ..vm.driver import VmFault
from . import SandboxSession
from .activity import Activity

log = structlog.get_logger()

_FROZEN, _MOVING = Outcome("frozen"), Outcome("moving")
_LOOK_EVERY = 0.25
# The call that woke it must get here, and its command must get on, before it may freeze again.
_FIRST_CALL = 1.0
_AFTER_A_FAILED_FREEZE = 10.0
_CALLS_WAIT = 5.0  # for the upload of a freeze
_LAST_CAPTURE_WITHIN = 20.0
_ANSWER_WITHIN = 20.0
_REMEMBERED_REQUESTS = 64


class _NotFrozen(Exception):
    """The VM runs on."""


class SandboxAttempt(Attempt[SandboxSpec]):
    session: SandboxSession
    _activity: Activity

    def __init__(self, shop: Workshop, claim: Claim[SandboxSpec], orders: AttemptSignals) -> None:
        super().__init__(shop, claim, orders)
        self.live = False
        self._scale = shop.fleet.settings.deadline_scale
        self._kept = shop.rescuer.disk_of(claim.token)
        self._saving = asyncio.Lock()  # one snapshot at a time, so that the last stored is the newest
        self._requests: dict[str, asyncio.Task[dict[str, Any]]] = {}
        self._freeze_askers = 0
        self._look_now = asyncio.Event()
        self._freeze_tried: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._calls_wait = _CALLS_WAIT * self._scale
        self._upload_failure: str | None = None

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._shop.rescuer.hand_over(self._kept)

    def _inherited(self) -> HostState:
        return self._state.model_copy()

    async def _use(self) -> Outcome:
        job, token = self._claim.job, self._claim.token
        self.session = self._session = self._session or self._open_session()
        self._activity = Activity(self.session, lambda: self._egress.traffic)
        keep_unused = await self._keep_disk()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._end_requests)
            self.live = True
            go_live = partial(self._ledger.sandboxes.go_live, job, token, self._facts["start"])
            if await retry_while_unavailable("starting a sandbox", go_live):
                await self._shop.rescuer.mark_live(self._kept)
            log.info("sandbox running", start=self._facts["start"])
            reporting = self._activity.report(self._note_use, keep_unused)
            await stack.enter_async_context(background(reporting, self._activity.flush_when_quiet()))
            try:
                return await self._serve()
            except asyncio.CancelledError:
                if not self._orders.cancel.is_set():
                    await uncancellable(self._capture_for_rescue())
                raise

    async def _keep_disk(self) -> float | None:
        """Before the first call. Returns how long the sandbox is kept unused, if it has no lifetime."""
        claim = self._claim
        found = await retry_while_unavailable(
            "starting a sandbox", lambda: self._ledger.jobs.read(claim.tenant, [claim.job])
        )
        if not (record := found.get(claim.job)) or record.token != claim.token:
            raise VmFault("the sandbox has left this worker")
        state = self._state.model_copy(update={"session": None, "gateway": None, "command": None})
        await self._shop.rescuer.prepare(
            self._kept, SandboxRun.of(record, claim.token), state.model_dump_json().encode()
        )
        await self._shop.snapshotter.recorder(self._machine).keep_disk(self._kept)
        return record.keep_unused

    async def _note_use(self) -> None:
        await retry_while_unavailable(
            "noting a use", lambda: self._ledger.sandboxes.mark_used(self._claim.job)
        )

    async def _serve(self) -> Outcome:
        not_before = time.monotonic() + _FIRST_CALL
        if self._claim.origin:  # or freezing it in a loop would leave no time for the command that woke it
            turn_ends = time.monotonic() + max(_FIRST_CALL * self._scale, self._seconds["start"])
            while time.monotonic() < turn_ends and not (self._activity.calls and self.session.idle_for()):
                await self._pause()
        while True:
            while not self._freeze_is_due(not_before):
                await self._pause()
            async with self._saving:
                if self._freeze_is_due(not_before):  # a call may have come while the lock was taken
                    try:
                        if outcome := await self._freeze():
                            return outcome
                    except _NotFrozen as error:
                        log.warning("cannot be frozen, and runs on", cause=str(error))
                        self._freeze_tried.set_result(str(error))
                        self._freeze_tried = asyncio.get_running_loop().create_future()
                        not_before = time.monotonic() + _AFTER_A_FAILED_FREEZE
                        await self._pause()  # for those who asked to hear of it

    async def _pause(self) -> None:
        """Until it is time to look again. Raises the VM's failure."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_EVERY):
                await self._look_now.wait()
        self._look_now.clear()
        if failure := self._machine.guest.channel.failure:
            raise failure

    def _freeze_is_due(self, not_before: float) -> bool:
        saving = not all(task.done() for task in self._requests.values())
        idle = 0 < self._spec.idle_timeout <= self._activity.idle_for() and not saving
        unasked = (idle or self._orders.vacate.is_set()) and time.monotonic() >= not_before
        return self._freeze_askers > 0 or unasked

    async def _freeze(self) -> Outcome | None:
        """The VM ends only once its snapshot is durable. None if it had to run on before then."""
        self.session.shut()
        # Only a drain interrupts commands that nobody asked to stop, so those go on elsewhere at once.
        moving, calls = self.session.busy and not self._freeze_askers, self._activity.calls
        self._upload_failure = None
        log.debug("freezing")
        try:
            snapshot = await self._capture()
        except VmFault as error:
            self.session.reopen()
            raise _NotFrozen(error) from None
        log.debug("saved locally")
        async with AsyncExitStack() as stack:
            stack.callback(snapshot.release)
            storing = asyncio.create_task(self._publish(snapshot))
            storing.add_done_callback(lambda _: self._look_now.set())
            stack.push_async_callback(stop, storing)
            deadline = time.monotonic() + self._calls_wait
            while not (storing.done() or self._upload_failure):
                if self._activity.calls > calls and time.monotonic() > deadline:
                    break
                await self._pause()
            if not storing.done() or storing.exception():
                await self._run_on_while(storing)
                return None
        self._freeze_tried.set_result(None)
        await self._close_session()
        await asyncio.shield(self._retire())
        await self._note_use()
        return _MOVING if moving else _FROZEN

    async def _run_on_while(self, storing: "asyncio.Task[str]") -> None:
        """The next freeze has only what changes meanwhile to upload, and calls wait longer for that."""
        log.warning(
            "runs on until its snapshot is stored", cause=self._upload_failure or "the upload is slow"
        )
        await self._shop.snapshotter.recorder(self._machine).thaw()
        self.session.reopen()
        self._calls_wait *= 2
        while not storing.done():
            await self._pause()
        try:
            storing.result()
        except SnapshotDamaged as error:
            raise _NotFrozen(error) from None
        job, token = self._claim.job, self._claim.token
        await retry_while_unavailable(
            "keeping a snapshot", lambda: self._ledger.sandboxes.mark_saved(job, token, 0)
        )

    async def _upload(self, snapshot: LocalSnapshot) -> StoredSnapshot:
        try:
            stored = await super()._upload(snapshot)
        except (SandfleetError, VmFault) as error:
            self._upload_failure = str(error)
            raise
        self._upload_failure = None
        return stored

    async def _capture_for_rescue(self) -> None:
        """The worker must give the VM up. Its memory has its processes and its unsynced writes."""
        self.session.shut()
        await self._end_requests()
        if self._machine.frozen or not self._machine.alive:
            return
        self._shop.snapshotter.recorder(self._machine).skip_slow_sync = True
        capturing = asyncio.create_task(self._capture())
        await asyncio.wait([capturing], timeout=_LAST_CAPTURE_WITHIN * self._scale)
        if not capturing.done():
            self._retire()
        try:
            (await capturing).release()
        except (VmFault, GuestLost) as error:
            log.warning("only its disk can be rescued", cause=str(error))

    def note_call(self, action: str) -> None:
        if action != "control/freeze" and (self.session.is_open or action != "control/snapshot"):
            self._activity.note_call()

    async def control(self, action: str, body: dict[str, Any]) -> dict[str, Any]:
        """A server's request. Once begun it goes on without the server, and a repeat joins it."""
        if action == "resume":
            return {}
        if action == "freeze":
            self._freeze_askers += 1
            self._look_now.set()
            try:
                if failure := await self._answer(self._freeze_tried):
                    raise HostError(f"sandbox {self._claim.job} could not be frozen, and runs on: {failure}")
            finally:
                self._freeze_askers -= 1
            return {}
        return dict(await self._answer(self._once(body["request"], partial(self._snapshot, body["keep"]))))

    async def _answer(self, work: "asyncio.Future[Any]") -> Any:
        await asyncio.wait([work], timeout=_ANSWER_WITHIN)
        if not work.done() or work.cancelled():
            cause = f", which waits as {self._upload_failure}" if self._upload_failure else ""
            raise Pending(f"sandbox {self._claim.job} is being saved{cause}")
        return work.result()

    def _once(
        self, request: str, work: Callable[[], Coroutine[Any, Any, dict[str, Any]]]
    ) -> "asyncio.Task[dict[str, Any]]":
        if request not in self._requests:
            for old in [name for name, task in self._requests.items() if task.done()][:-_REMEMBERED_REQUESTS]:
                del self._requests[old]
            if sum(not task.done() for task in self._requests.values()) >= _REMEMBERED_REQUESTS:
                raise Pending(f"sandbox {self._claim.job} has many snapshots under way")
            self._requests[request] = asyncio.create_task(work())
        return self._requests[request]

    async def _snapshot(self, keep: float) -> dict[str, Any]:
        job, token = self._claim.job, self._claim.token
        async with self._saving:
            if self._teardown:  # a freeze came first, and its snapshot will serve
                raise Pending(f"sandbox {job} is being frozen")
            try:
                snapshot = await self._capture(keep_running=True)
            except (VmFault, GuestLost) as error:
                raise HostError(
                    f"no snapshot could be taken of sandbox {job}: {self._masks.text(str(error))}"
                ) from None
            try:
                name = await self._publish(snapshot)
            finally:
                snapshot.release()
            if not await retry_while_unavailable(
                "keeping a snapshot", lambda: self._ledger.sandboxes.mark_saved(job, token, keep)
            ):
                raise Pending(f"sandbox {job} has left this worker")
        return {"snapshot": name}

    async def _end_requests(self) -> None:
        self.live = False
        self._freeze_tried.cancel()
        await asyncio.gather(*map(stop, self._requests.values()))

    async def _conclude(self, outcome: Outcome) -> None:
        job, token = self._claim.job, self._claim.token
        end = partial(self._ledger.attempts.commit, job, token, outcome)
        if outcome in (_FROZEN, _MOVING):
            end = partial(self._ledger.sandboxes.mark_frozen, job, token, again=outcome is _MOVING)
        counted = await retry_while_unavailable("the commit", end)
        log.info("attempt ended", state=outcome.state, reason=outcome.reason, counted=counted)
