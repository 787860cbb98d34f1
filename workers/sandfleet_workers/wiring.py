"""Assembles the parts of an attempt, and gives each the services of the worker that it uses."""

from functools import partial
from typing import Any

from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.units import MIB
from sandfleet.models.templates import BuildSpec
from sandfleet_store.backends import Backends
from sandfleet_store.ledger.leases.attempts import Claim

from .attempt.audit import AuditBuffer
from .attempt.authorization import Authorizer
from .attempt.builds.layer_cache import LayerCache
from .attempt.builds.runner import BuildRunner
from .attempt.builds.space import BuildSpace
from .attempt.egress import Egress
from .attempt.jobs.artifacts import Artifacts
from .attempt.jobs.freezer import JobFreezer
from .attempt.jobs.inputs import InputCopier
from .attempt.jobs.output import JobOutput
from .attempt.jobs.reporter import JobReporter
from .attempt.jobs.runner import JobRunner
from .attempt.jobs.unlisted_checkouts import refuse_unlisted_checkout
from .attempt.launcher import VmLauncher
from .attempt.lifecycle import Attempt, AttemptSignals, run_attempt
from .attempt.meter import AttemptMeter
from .attempt.publisher import SnapshotPublisher
from .attempt.stats import AttemptStats
from .attempt.volumes import AttemptVolumes
from .fleet_builds.publisher import BuildPublisher
from .host.home import WorkerHome
from .host.lease_gate import LeaseGate
from .network.address_discovery import fleet_hosts
from .network.gateway import GatewayFactory
from .pool.base_uploader import BaseUploader
from .pool.stock_images import StockImages
from .pool.template_versions import TemplateImages
from .pool.warm_pool import WarmPool
from .sandbox.freezer import SandboxFreezer
from .sandbox.rescue import Rescuer
from .sandbox.runner import SandboxRunner, refuse_missing_input
from .snapshots.snapshotter import Snapshotter
from .snapshots.store import SnapshotStore


class AttemptFactory:
    """Makes the services that a worker's attempts share."""

    def __init__(
        self,
        backends: Backends,
        home: WorkerHome,
        snapshotter: Snapshotter,
        builds: BuildPublisher,
        pool: WarmPool,
        gate: LeaseGate,
    ) -> None:
        settings, ledger, keys = backends.settings, backends.ledger, backends.keys
        self._backends, self._home, self._pool, self._gate = backends, home, pool, gate
        self._host = snapshotter.host
        self.parts, self.bases = builds.parts, BaseUploader(builds)
        self._snapshots = snapshots = SnapshotStore(self.parts)
        self.images = TemplateImages(StockImages(builds), self.parts)
        self.gateways = GatewayFactory(settings, home.packages, partial(fleet_hosts, ledger))
        self.rescuer = Rescuer(backends, snapshots, home.disks)
        self.sandboxes: dict[tuple[str, str], SandboxFreezer] = {}  # that take calls, by id and token
        self._authorizer = Authorizer(ledger, keys, backends.values, snapshots, settings)
        egress = partial(Egress, self.gateways, backends.vault, keys, settings.deadline_scale)
        confirm_resume = self._authorizer.confirm_resume
        self._launcher = VmLauncher(
            pool, self.images, snapshots, snapshotter, self.bases, gate, egress, confirm_resume
        )

    async def run(self, claim: Claim[Any], signals: AttemptSignals) -> None:
        ledger, store, settings = self._backends.ledger, self._backends.store, self._backends.settings
        launcher, gate, spool = self._launcher, self._gate, self._home.spool
        scale, suspends_all = settings.deadline_scale, settings.drain_suspends_all
        stats = AttemptStats(self._host.vmm, self._host.accel, {"queued": claim.waited})
        volumes = AttemptVolumes(claim, ledger, self.parts, spool, gate, scale)
        report = partial(ledger.meters.report, claim.job, claim.token)
        meter = AttemptMeter(report, gate.clock, settings.usage_every)
        attempt = Attempt(
            claim, signals, AuditBuffer(claim, ledger.audit, self._home.audit), stats, spool, volumes, meter
        )
        publisher = SnapshotPublisher(claim, stats, self._snapshots, ledger.snapshots)
        run = partial(run_attempt, attempt, self._authorizer.authorize, return_on_drain=suspends_all)

        records = self._backends.records
        copier = partial(
            InputCopier, claim, store, partial(refuse_unlisted_checkout, ledger, records), records
        )

        if isinstance(claim.spec, SandboxSpec):
            inputs_for = partial(copier, refuse_missing_input, spool, scale)
            sandbox = SandboxRunner(
                attempt, launcher, inputs_for, publisher, self.rescuer, ledger, self.sandboxes, scale
            )
            return await run(sandbox.run, sandbox)

        output = JobOutput(claim, store, ledger.attempts, spool, settings.max_log * MIB)
        volumes.notice = output.notice
        artifacts = Artifacts(claim, store, ledger.accounts, spool, settings)
        reporter = JobReporter(attempt, output, artifacts, ledger.attempts)
        if isinstance(claim.spec, BuildSpec):
            layers = LayerCache(claim.tenant, ledger.templates, self.parts, settings)
            space = BuildSpace(attempt, self.parts.cache, self._pool)
            build = BuildRunner(
                attempt, reporter, launcher, self.images, layers, space, publisher, store, gate, settings
            )
            return await run(build.run, reporter)

        inputs_for = partial(copier, output.notice, spool, scale)
        may_suspend = claim.spec.may_be_preempted or suspends_all
        freezer = JobFreezer(claim, output, publisher, ledger, gate, may_suspend)
        job = JobRunner(attempt, launcher, inputs_for, output, artifacts, freezer, gate, scale)
        return await run(job.run, reporter)
