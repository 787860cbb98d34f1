"""The steps of admission in their order. Jobs, sandboxes, forks, batches and builds all pass through here."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import takewhile

import structlog

from sandfleet.errors import Conflict, Forbidden, InvalidRequest, NotFound, SandfleetError
from sandfleet.models.batches import BatchStatus, Item, Receipt, Refusal
from sandfleet.models.spec.grading import grader_of
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import BuildRequest
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.accounts.tenants import Tenant
from sandfleet_store.ledger.jobs.jobs import Accepted
from sandfleet_store.ledger.jobs.record import JobRecord
from sandfleet_store.ledger.jobs.submission import PolicyDecision, Submission, SubmitSettings
from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.runtime import tracing
from sandfleet_store.runtime.registries import check_registries, registry_names

from ..scheduling.fleet_view import FleetView
from ..scheduling.wait_reasons import networkless, online, too_large
from ..stock_names import check_not_stock
from .builds import build_spec
from .input_versions import with_input_versions
from .parents import archived_endings, names_in, refuse_names, with_ids, without_names
from .pin import PinnedSpec, TemplatePins
from .policy import check_grader_policy, check_policy
from .resolve import ResolvedSpec, resolve

log = structlog.get_logger()

_REFUSALS = Conflict, Forbidden, InvalidRequest, NotFound
# Awaited before each item: most need no I/O, and hundreds of them would hold up other requests.
TakeTurn = Callable[[], Awaitable[None]]
_Checked = Submission | Accepted | SandfleetError


class Admitter:
    """For one request. What its jobs have in common is looked up once."""

    def __init__(
        self,
        backends: Backends,
        view: FleetView,
        tenant: Tenant,
        actor: str,
        *,
        network_was_set: bool = False,
    ) -> None:
        """`network_was_set` is for a sandbox's copy, whose secrets' hosts may be out of reach by intent."""
        self._network_was_set = network_was_set
        self._backends, self._view, self._tenant, self._actor = backends, view, tenant, actor
        self._jobs, self._pins = backends.ledger.jobs, TemplatePins(backends.ledger, tenant.name)
        self._fitting: set[ResourceVector] = set()
        settings = backends.settings
        self._settings = SubmitSettings(
            settings.retry_backoff,
            min(settings.idempotency_window, settings.keep_jobs),  # a key must not outlive its job
            settings.replicas,
            settings.keep_snapshots,
            settings.keep_jobs,
            keep_sandboxes=min(settings.keep_sandboxes, tenant.rules.policy.lifetime or math.inf),
        )

    async def submit(
        self,
        spec: MachineSpec,
        request_id: str | None,
        traceparent: str | None = None,
        maker: str | None = None,
    ) -> tuple[JobRecord, bool]:
        """Queue a job or a sandbox. Return its record, and whether it is new and not a repeat."""
        tenant, checked = self._tenant.name, await self._check(spec, request_id)
        if isinstance(checked, Submission):
            submission = replace(checked, request_id=request_id, traceparent=traceparent, maker=maker)
            entered = await self._jobs.enter(tenant, submission, self._settings)
            if isinstance(entered, JobRecord):
                tracing.annotate({"sandfleet.id": entered.id})
                return entered, True
            checked = Accepted(entered)
        kind = "job" if isinstance(spec, JobSpec) else "sandbox"
        return await self._backends.records.get(tenant, checked.id, kind), False

    async def check(self, spec: MachineSpec) -> Submission:
        """What `submit` would queue, for a spec that has no idempotency key."""
        checked = await self._check(spec)
        assert isinstance(checked, Submission)
        return checked

    async def build(
        self, template: str, request: BuildRequest, request_id: str | None, maker: str | None
    ) -> tuple[JobRecord, bool]:
        """With `maker`, it may replace only a template that this one made."""
        await self._backends.ledger.templates.check_maker(self._tenant.name, template, maker)
        await check_not_stock(self._backends.ledger.templates, self._tenant.name, template)
        await self._backends.ledger.tags.check_room(self._tenant.name, template, request.tags)
        known = registry_names(self._backends.settings.registries)
        spec = await build_spec(template, request, self._tenant.rules, self._view, known)
        return await self.submit(spec, request_id, maker=maker)

    async def submit_items(
        self, batch_id: str, items: Sequence[Item], traceparent: str | None, take_turn: TakeTurn
    ) -> Receipt:
        """Queue them in order, up to the first that is refused."""
        batch = await self._backends.ledger.batches.get(self._tenant.name, batch_id)
        outcomes: list[Accepted | SandfleetError] = []
        while len(outcomes) < len(items) and not (outcomes and isinstance(outcomes[-1], SandfleetError)):
            checked = await self._check_items(batch.id, items[len(outcomes) :], traceparent, take_turn)
            outcomes += await self._enter_items(batch, checked)
        accepted = [each for each in outcomes if isinstance(each, Accepted)]
        new = sum(each.created is not None for each in accepted)
        log.info("jobs accepted", batch=batch.id, jobs=new, tenant=self._tenant.name, traceparent=traceparent)
        refusal = _refusal(len(accepted), last) if isinstance(last := outcomes[-1], SandfleetError) else None
        return Receipt(ids=[each.id for each in accepted], refusal=refusal)

    async def _check_items(
        self, batch_id: str, items: Sequence[Item], traceparent: str | None, take_turn: TakeTurn
    ) -> list[_Checked]:
        """Up to the first that is refused, or that needs one of the others, which has no id yet."""
        checked, names = list[_Checked](), set[str | None]()
        try:
            for item in takewhile(lambda item: names.isdisjoint(names_in(item.job)), items):
                await take_turn()
                job = await with_ids(item.job, batch_id, self._backends.ledger.waiting)
                if isinstance(each := await self._check(job), Submission):
                    each = replace(
                        each,
                        occurrence=item.occurrence,
                        rerun=item.rerun,
                        line=item.job.content if job.grade or job.parents else None,
                        traceparent=traceparent,
                    )
                checked.append(each)
                names.add(job.name)
        except _REFUSALS as error:
            checked.append(error)
        return checked

    async def _enter_items(
        self, batch: BatchStatus, checked: list[_Checked]
    ) -> list[Accepted | SandfleetError]:
        """Up to the first that is refused."""
        submissions = [each for each in checked if isinstance(each, Submission)]
        if batch.name:  # only then can it be continued
            submissions = await with_input_versions(self._backends.store, submissions)
        replies = await self._jobs.submit_all(self._tenant.name, submissions, self._settings, batch.id)
        outcomes = []
        for each in checked:
            outcomes.append(replies.pop(0) if isinstance(each, Submission) else each)
            if isinstance(outcomes[-1], SandfleetError):
                break
        return outcomes

    async def first_refusal(self, items: Sequence[Item], take_turn: TakeTurn) -> Refusal | None:
        """Nothing is queued."""
        named: dict[str, JobSpec] = {}
        for index, item in enumerate(items):
            await take_turn()
            job = without_names(item.job, named)
            if job.name:
                named[job.name] = job
            try:
                await self._check(job)
            except _REFUSALS as error:
                return _refusal(index, error)
            if job is item.job and (conflict := await self._jobs.conflict(self._tenant.name, job)):
                return _refusal(index, conflict)
        return None

    async def _check(self, given: MachineSpec, request_id: str | None = None) -> Submission | Accepted:
        """All the steps before the queue. A repeat of what was accepted once is never refused."""
        backends, tenant, snapshots = self._backends, self._tenant, self._backends.ledger.snapshots
        try:
            refuse_names(given)
            check_registries(given.network.packages, backends.settings.registries)
            resolved = await resolve(given, tenant.name, backends.records, snapshots, self._view)
            pinned = await self._pins.pin(resolved.spec)
            decision = await check_policy(
                backends, tenant, self._actor, resolved, pinned, self._network_was_set
            )
            await self._check_workers(pinned.spec)
            endings = await archived_endings(given, tenant.name, backends.ledger.waiting, backends.records)
            grader = await self._check_grader(pinned, decision, resolved)
        except _REFUSALS:
            if repeated := await self._jobs.repeated_by(tenant.name, given, request_id):
                return Accepted(repeated)
            raise
        if grader and (held := grader.admission.held):  # one approval is for both, before either runs
            decision = replace(decision, held=decision.held or held, noted={**decision.noted, "held": held})
            grader = replace(grader, admission=replace(grader.admission, held=None))
        return Submission(
            pinned.spec,
            pinned.template,
            resolved.source,
            decision,
            pinned.versions,
            given,
            endings=endings,
            grader=grader,
            trace=tracing.current_text(),
        )

    async def _check_grader(
        self, job: PinnedSpec, decision: PolicyDecision, origin: ResolvedSpec
    ) -> Submission | None:
        if not (isinstance(job.spec, JobSpec) and job.spec.grade):
            return None
        try:
            spec = grader_of(job.spec, job.template)
            check_registries(spec.network.packages, self._backends.settings.registries)
            pinned = await self._pins.pin(spec)
            own = await check_grader_policy(self._backends, self._tenant, pinned, decision, origin)
            await self._check_workers(pinned.spec)
        except _REFUSALS as error:
            raise type(error)(f"grade: {error}") from None
        return Submission(
            pinned.spec,
            pinned.template,
            admission=own,
            versions=pinned.versions,
            trace=tracing.current_text(),
        )

    async def _check_workers(self, spec: MachineSpec) -> None:
        """A refusal rests on a new reading of the fleet, since a worker may just have joined."""
        need = ResourceVector(1, spec.cpus, spec.memory, spec.disk)
        if need not in self._fitting:
            if not any(host.capacity.holds(need) for host in (await self._view.read(max_age=1.0)).hosts):
                hosts = (await self._view.read()).hosts
                if online(hosts) and (cause := too_large(need, hosts)):
                    raise InvalidRequest(f"the job is too large for this fleet: {cause}")
            self._fitting.add(need)
        if (
            spec.network
            and not any(host.network for host in online((await self._view.read(max_age=1.0)).hosts))
            and networkless((await self._view.read()).hosts)
        ):
            raise InvalidRequest(
                "no worker can give guests a network, which needs a worker that runs as root with "
                "/dev/net/tun; `sandfleet doctor` on a worker's host names the cause"
            )


def _refusal(index: int, error: SandfleetError) -> Refusal:
    return Refusal(index=index, code=error.code, detail=str(error), retry_after=error.retry_after)
