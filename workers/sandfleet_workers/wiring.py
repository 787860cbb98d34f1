"""Assembles the parts of an attempt, and gives each the services of the worker that it uses."""

from functools import partial
from typing import Any

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.templates import BuildSpec
from sandfleet.models.units import MIB
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.leases.attempts import Claim

from .attempt.audit import AuditBuffer
from .attempt.authorization import Authorizer
from .attempt.builds.layer_cache import LayerCache
from .attempt.builds.runner import BuildRunner
from .attempt.builds.space import BuildSpace
from .attempt.jobs.artifacts import Artifacts
from .attempt.jobs.freezer import JobFreezer
from .attempt.jobs.inputs import InputCopier
from .attempt.jobs.output import JobOutput
from .attempt.jobs.reporter import JobReporter
from .attempt.jobs.runner import JobRunner
from .attempt.jobs.unlisted_checkouts import refuse_unlisted_checkout
from .attempt.launcher import VmLauncher
from .attempt.lifecycle import Attempt, AttemptSignals, run_attempt
from .attempt.publisher import SnapshotPublisher
from .attempt.stats import AttemptStats
from .host.home import WorkerHome
from .host.lease_gate import LeaseGate
from .pool.template_versions import TemplateImages
from .pool.warm_pool import WarmPool
from .sandbox.endpoint import HostedSandbox
from .sandbox.rescue import Rescuer
from .sandbox.runner import SandboxRunner
from .snapshots.part_cache import PartCache
from .snapshots.store import SnapshotStore
from .vm.driver import Driver


async def run_claim(
    claim: Claim[Any],
    signals: AttemptSignals,
    *,
    backends: Backends,
    home: WorkerHome,
    driver: Driver,
    authorizer: Authorizer,
    launcher: VmLauncher,
    pool: WarmPool,
    images: TemplateImages,
    snapshots: SnapshotStore,
    parts: PartCache,
    gate: LeaseGate,
    rescuer: Rescuer,
    sandboxes: dict[tuple[str, str], HostedSandbox],
) -> None:
    ledger, store, settings = backends.ledger, backends.store, backends.settings
    scale, suspends_all = settings.deadline_scale, settings.drain_suspends_all
    stats = AttemptStats(driver.vmm, driver.accel, {"queued": claim.waited})
    attempt = Attempt(claim, signals, AuditBuffer(claim, ledger.audit, home.audit), stats, home.spool)
    publisher = SnapshotPublisher(claim, stats, snapshots, ledger.snapshots)
    run = partial(run_attempt, attempt, authorizer.authorize, return_on_drain=suspends_all)

    if isinstance(claim.spec, SandboxSpec):
        sandbox = SandboxRunner(attempt, launcher, publisher, rescuer, ledger, sandboxes, scale)
        return await run(sandbox.run, sandbox)

    output = JobOutput(claim, store, ledger.attempts, home.spool, settings.max_log * MIB)
    artifacts = Artifacts(claim, store, ledger.accounts, home.spool, settings)
    reporter = JobReporter(attempt, output, artifacts, ledger.attempts)
    if isinstance(claim.spec, BuildSpec):
        layers = LayerCache(claim.tenant, ledger.templates, snapshots, settings)
        space = BuildSpace(attempt, parts, pool)
        build = BuildRunner(
            attempt, reporter, launcher, images, layers, space, publisher, store, gate, settings
        )
        return await run(build.run, reporter)

    refuse_checkout = partial(refuse_unlisted_checkout, ledger, backends.records)
    inputs_for = partial(InputCopier, claim, store, refuse_checkout, home.spool, scale)
    freezer = JobFreezer(claim, output, publisher, ledger, gate, suspends_all)
    return await run(
        JobRunner(attempt, launcher, inputs_for, output, artifacts, freezer, gate, scale).run, reporter
    )
