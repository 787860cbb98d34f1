"""The attempt of a build: each RUN in a VM of its own, then a trial boot, then the new version."""

import asyncio
import json
import shutil
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.spec import Upload
from sandfleet.models.templates import BuildSpec
from sandfleet.models.units import MIB, format_size
from sandfleet_store.ledger.leases.attempts import AttemptReport, Claim, Outcome
from sandfleet_store.ledger.storage.templates import StepLayer
from sandfleet_store.runtime.aio import in_bulk_thread, in_cancellable_thread, stop, threadsafe_callback
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_templates import dockerfile
from sandfleet_templates.dockerfile import BaseImage, BuildFolder, BuiltImage, RunStep
from sandfleet_templates.dockerfile.build import SCRIPT
from sandfleet_templates.models import Image, Startup
from sandfleet_templates.oci import ImageConfig, import_image
from sandfleet_templates.rootfs import ImageLimits

from ...guest import GuestContext, GuestError, GuestLost, once
from ...network.gateway.guest_trust import FILES
from ...pool.template_versions import VersionDocument
from ...pool.warm_pool import VmKind
from ...snapshots.errors import SnapshotDamaged
from ...snapshots.manifest import Part
from ...snapshots.part_cache import Pins
from ...snapshots.store import StoredSnapshot
from ...vm.driver import Shape
from ..jobs.command import JobCommand
from ..jobs.inputs import read_upload
from ..jobs.runner import JobAttempt
from ..lifecycle import AttemptSignals
from ..workshop import Workshop
from .space import within_space

T = TypeVar("T")

_MOST_PACKAGES = 5000


class _StepFailed(Exception):
    def __init__(self, run: RunStep, outcome: Outcome) -> None:
        cause = outcome.reason or f"it exited with {outcome.exit_code}"
        self.outcome = replace(outcome, reason=f"line {run.step.line}, {str(run.step)[:80]}: {cause}")


class BuildAttempt(JobAttempt):
    _spec: BuildSpec

    def __init__(self, shop: Workshop, claim: Claim[BuildSpec], orders: AttemptSignals) -> None:
        super().__init__(shop, claim, orders)
        self._pins, self._cancel = Pins(shop.snapshotter.parts, claim.tenant), threading.Event()
        self._sources = dict(self._spec.bases)
        self._has_vm = False
        self._begun = True  # a build has no one command, and fails wherever it stops
        self._version: dict[str, str] | None = None

    def _can_be_returned(self) -> bool:
        return self._spec.max_faults > 0  # it cannot be suspended, and its finished steps are cached

    async def _work_in_a_vm(self) -> Outcome:
        folder, most = self._shop.spool / f"{self._claim.token}-build", self._shop.fleet.settings.max_image
        async with AsyncExitStack() as stack:
            folder.mkdir()
            stack.push_async_callback(in_bulk_thread, shutil.rmtree, folder)
            stack.callback(self._pins.release)
            site = BuildFolder(
                folder, ImageLimits(most * MIB), self._cancel, stack.enter_context(ExitStack())
            )
            work = within_space(self._build(site, stack), folder, self._reserved, self._unpromised)
            building = asyncio.create_task(work)
            try:
                with self._phase("build"):
                    if not await self._shop.gate.within(
                        timeout := self._spec.timeout, building, self._starved
                    ):
                        return Outcome("timed_out", f"the build ran past its timeout of {timeout:g} s")
                await self._make_version(building.result())
            except (InvalidRequest, TooLarge) as error:
                return Outcome("failed", str(error))
            except _StepFailed as error:
                return error.outcome
            finally:
                await stop(building)
        return Outcome("succeeded", exit_code=0)

    def _reserved(self) -> int:
        """The bytes of its `disk` that no RUN is using."""
        return self._spec.disk * MIB - (self._machine.usage().disk_used_bytes if self._has_vm else 0)

    def _unpromised(self) -> int:
        """The bytes that would be left if caches yielded and all other jobs filled their disks."""
        parts, others = self._pins.parts, self._shop.pool.jobs.disk - self._has_vm * self._spec.disk
        return parts.space.spare() + parts.idle_space - others * MIB

    async def _blocking(self, work: Callable[[], T]) -> T:
        return await in_cancellable_thread(work, self._cancel)

    async def _build(self, site: BuildFolder, stack: AsyncExitStack) -> BuiltImage:
        recipe = self._spec.recipe
        plan = await self._blocking(partial(dockerfile.parse, recipe.dockerfile, recipe.args, recipe.target))
        bases = {name: await self._base(name, site, stack) for name in plan.outside}
        context = await self._download(recipe.context, site) if recipe.context else None
        steps = dockerfile.build(plan, site, bases, context, self._startup, threadsafe_callback(self._notice))
        layer = None
        while isinstance(step := await self._blocking(partial(_advance, steps, layer)), RunStep):
            part = await self._cached(step) or await self._run(step, site)
            layer = self._pins.path(part.sha256), part.sha256
        return step

    async def _base(self, name: str, site: BuildFolder, stack: AsyncExitStack) -> BaseImage:
        if ref := self._spec.bases.get(name):
            image, own = await self._image(ref, stack), self._claim.templates.get(ref)
            config = (
                VersionDocument.parse(ref, own.document).config if own else ImageConfig(env=dict(image.env))
            )
            return BaseImage(image.path, image.digest, config, image.startup)
        upload, path = self._spec.recipe.images[name], site.new_file()
        archive = await self._download(upload, site)
        options: dict[str, Any] = {
            "limits": site.limits,
            "cancel": site.cancel,
            "progress": threadsafe_callback(self._notice),
        }
        imported = await self._blocking(partial(import_image, archive, path, image=upload.image, **options))
        await in_bulk_thread(archive.unlink)
        self._sources[name] = imported.source_digest
        return BaseImage(path, imported.digest, imported.config, Startup())

    async def _download(self, upload: Upload, site: BuildFolder) -> Path:
        return await _spool(read_upload(self._shop.fleet.store, self._claim, upload.source), site)

    def _startup(self, inherited: Startup) -> Startup:
        given = self._spec.recipe.model_dump(include=set(vars(inherited)), exclude_none=True)
        for name in given.keys() & {"start", "ready", "on_restore"}:
            command = given[name]
            given[name] = (
                ("/bin/sh", "-c", command) if command and isinstance(command, str) else tuple(command)
            )
        return replace(inherited, **given)

    async def _cached(self, run: RunStep) -> Part | None:
        known = partial(self._ledger.templates.step, self._claim.tenant, run.key)
        if not (self._spec.cache and (found := await retry_while_unavailable("the build's cache", known))):
            return None
        part = Part(**found._asdict())
        try:
            await retry_while_unavailable(
                "the build's cache", lambda: self._shop.shelf.fetch_part(self._pins, "layer", part)
            )
        except SnapshotDamaged:  # or collected
            return None
        self._notice("cached")
        return part

    async def _run(self, run: RunStep, site: BuildFolder) -> Part:
        path = await self._blocking(run.image)
        async with self._booted(Image(self._spec.template, 0, run.key, path, identity=self._claim.job)):
            try:
                layer = await self._in_guest(run, site)
            except (GuestError, GuestLost, TooLarge) as error:
                raise _StepFailed(run, Outcome("failed", str(error))) from None
        part = await self._pins.add(layer, shared=True)
        settings, tenant = self._shop.fleet.settings, self._claim.tenant
        keep, room = settings.keep_uploads, settings.build_cache * MIB
        if (
            await retry_while_unavailable(
                "the build's cache", lambda: self._ledger.templates.charge(tenant, part.size, keep)
            )
            > room
        ):
            self._notice("not cached: the tenant has used up its `build_cache`")
            return part
        await retry_while_unavailable(
            "storing a layer", lambda: self._shop.shelf.upload_part(self._pins, "layer", part)
        )
        remember = partial(
            self._ledger.templates.keep_step, self._claim.tenant, run.key, StepLayer(**dict(part)), keep
        )
        await retry_while_unavailable("the build's cache", remember)
        return part

    async def _in_guest(self, run: RunStep, site: BuildFolder) -> Path:
        guest, gate, spec = self._machine.guest, self._shop.gate, self._spec
        await guest.unmount_machine_id()
        if run.script:
            await guest.write_file(GuestContext("/", "0"), SCRIPT, once(run.script), mode=0o755)
        await gate.passage()
        env = self._granted_env | run.env
        process = await guest.spawn(GuestContext(run.cwd, run.user), run.argv, env=env, pids=spec.pids)
        options: dict[str, Any] = {"output": self._output, "gate": gate, "scale": self._scale}
        outcome = await JobCommand(process, spec.timeout, timeout=spec.timeout, **options).watch(None)
        assert outcome
        if outcome.state != "succeeded":
            raise _StepFailed(run, outcome)
        await process.kill()
        return await _spool(guest.changes(FILES), site)

    @asynccontextmanager
    async def _booted(self, image: Image) -> AsyncIterator[None]:
        shop, spec, reported = self._shop, self._spec, self._facts.get("network")
        self._kind, self._teardown = VmKind(image, Shape(spec.cpus, spec.memory, spec.disk)), None
        async with AsyncExitStack() as stack:
            self._take_up_secrets(stack)
            self._machine = await shop.pool.make_room_for(
                self._kind, partial(shop.machines.boot, *self._kind)
            )
            self._facts["start"] = "boot"
            stack.callback(self._retire)
            self._has_vm = True
            stack.callback(setattr, self, "_has_vm", False)
            await self._egress.open(self._machine.network, None)
            await self._take_charge(stack)
            yield
        await self._retire()
        self._facts["network"] = self._facts["network"] or reported

    async def _make_version(self, built: BuiltImage) -> None:
        name, pins = self._spec.template, self._pins
        part = await pins.add(built.path)
        document = VersionDocument(
            digest=part.sha256, size=part.size, config=built.config, startup=built.startup
        )
        self._notice("Trying it in a VM")
        with self._phase("start"):
            image = document.image(f"{name}@0", self._claim.job, pins.path(part.sha256))
            async with self._booted(image):
                await self._machine.guest.stat(
                    GuestContext("/", image.user), "/"
                )  # fails for an unknown USER

        async def upload() -> StoredSnapshot:
            await self._shop.shelf.upload_part(pins, "image", part)
            return StoredSnapshot(part.sha256, [part.sha256])

        self._notice(f"Storing {format_size(-(-part.size // MIB))}")
        await self._store_parts(upload)
        details = {
            "recipe": self._spec.recipe.model_dump(exclude_defaults=True),
            "sources": self._sources,
            "packages": [package.model_dump() for package in built.packages[:_MOST_PACKAGES]],
        }
        self._version = {"name": name, "document": document.model_dump_json(), "details": json.dumps(details)}

    async def _store(self) -> AttemptReport:
        return replace(await super()._store(), version=self._version)


def _advance(
    steps: Generator[RunStep, Any, BuiltImage], layer: tuple[Path, str] | None
) -> RunStep | BuiltImage:
    try:
        return steps.send(layer)
    except StopIteration as end:
        built: BuiltImage = end.value
        return built


async def _spool(chunks: AsyncGenerator[bytes, None], site: BuildFolder) -> Path:
    with (path := site.new_file()).open("wb") as file:
        async with aclosing(chunks):
            async for chunk in chunks:
                await in_bulk_thread(file.write, chunk)
                if file.tell() > (most := site.limits.size):
                    raise TooLarge(f"it is larger than the limit of {format_size(most // MIB)} for an image")
    return path
