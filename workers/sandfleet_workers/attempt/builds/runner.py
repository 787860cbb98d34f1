"""Runs a build: each RUN in a VM of its own, then a trial boot, then the new version."""

import asyncio
import json
import shutil
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AsyncExitStack, ExitStack, aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.spec import Upload
from sandfleet.models.templates import BuildSpec, Recipe
from sandfleet.models.units import MIB, format_size
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.objects import ObjectStore
from sandfleet_store.runtime.aio import in_bulk_thread, in_cancellable_thread, stop, threadsafe_callback
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import dockerfile
from sandfleet_templates.dockerfile import BaseImage, BuildFolder, BuiltImage, RunStep
from sandfleet_templates.dockerfile.build import SCRIPT
from sandfleet_templates.models import Image, Startup
from sandfleet_templates.oci import ImageConfig, import_image
from sandfleet_templates.rootfs import ImageLimits

from ...guest import GuestContext, GuestError, GuestLost, once
from ...host.lease_gate import LeaseGate
from ...pool.template_versions import TemplateImages, VersionDocument
from ...snapshots.manifest import Part
from ...snapshots.part_cache import Pins
from ..jobs.command import JobCommand
from ..jobs.inputs import read_upload
from ..jobs.reporter import JobReporter
from ..launcher import VmLauncher
from ..lifecycle import Attempt
from ..publisher import SnapshotPublisher
from ..vm import AttemptVm
from .layer_cache import LayerCache
from .space import BuildSpace

T = TypeVar("T")

_MAX_PACKAGES = 5000


class _StepFailed(Exception):
    def __init__(self, run: RunStep, outcome: Outcome) -> None:
        cause = outcome.reason or f"it exited with {outcome.exit_code}"
        self.outcome = replace(outcome, reason=f"line {run.step.line}, {str(run.step)[:80]}: {cause}")


class BuildRunner:
    def __init__(
        self,
        attempt: Attempt[BuildSpec],
        reporter: JobReporter,
        launcher: VmLauncher,
        images: TemplateImages,
        layers: LayerCache,
        space: BuildSpace,
        publisher: SnapshotPublisher,
        uploads: ObjectStore,
        gate: LeaseGate,
        settings: Settings,
    ) -> None:
        self._attempt, self._claim, self._spec = attempt, attempt.claim, attempt.claim.spec
        self._reporter, self._notice, self._launcher = reporter, reporter.output.notice, launcher
        self._images, self._layers, self._space, self._publisher = images, layers, space, publisher
        self._uploads, self._gate, self._scale = uploads, gate, settings.deadline_scale
        self._limits = ImageLimits(settings.max_image * MIB)
        self._pins, self._cancel = Pins(space.parts, attempt.claim.tenant), threading.Event()
        self._sources = dict(self._spec.bases)
        attempt.command_started = True  # a build has no one command, and fails wherever it stops

    async def run(self) -> Outcome:
        path, timeout = self._attempt.spool / f"{self._claim.token}-build", self._spec.timeout
        async with AsyncExitStack() as stack:
            path.mkdir()
            stack.push_async_callback(in_bulk_thread, shutil.rmtree, path)
            stack.callback(self._pins.release)
            folder = BuildFolder(path, self._limits, self._cancel, stack.enter_context(ExitStack()))
            building = asyncio.create_task(self._space.enforce(self._build(folder, stack), path))
            try:
                with self._attempt.stats.phase("build"):
                    if not await self._gate.within(timeout, building, self._starved):
                        return Outcome("timed_out", f"the build ran past its timeout of {timeout:g} s")
                await self._make_version(building.result())
            except (InvalidRequest, TooLarge) as error:
                return Outcome("failed", str(error))
            except _StepFailed as error:
                return error.outcome
            finally:
                await stop(building)
        return Outcome("succeeded", exit_code=0)

    def _starved(self) -> float:
        return vm.machine.guest.channel.starved() if (vm := self._attempt.vm) else 0.0

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await in_cancellable_thread(work, self._cancel)

    async def _build(self, folder: BuildFolder, stack: AsyncExitStack) -> BuiltImage:
        recipe = self._spec.recipe
        plan = await self._in_thread(partial(dockerfile.parse, recipe.dockerfile, recipe.args, recipe.target))
        bases = {name: await self._base(name, folder, stack) for name in plan.outside}
        context = await self._download(recipe.context, folder) if recipe.context else None
        startup = partial(_startup_of, recipe)
        steps = dockerfile.build(plan, folder, bases, context, startup, threadsafe_callback(self._notice))
        layer = None
        while isinstance(step := await self._in_thread(partial(_advance, steps, layer)), RunStep):
            part = await self._layer(step, folder)
            layer = self._pins.path(part.sha256), part.sha256
        return step

    async def _base(self, name: str, folder: BuildFolder, stack: AsyncExitStack) -> BaseImage:
        if ref := self._spec.bases.get(name):
            own = self._claim.templates.get(ref)
            image = await stack.enter_async_context(self._images.use(ref, own, self._notice))
            config = (
                VersionDocument.parse(ref, own.document).config if own else ImageConfig(env=dict(image.env))
            )
            return BaseImage(image.path, image.digest, config, image.startup)
        upload, path = self._spec.recipe.images[name], folder.new_file()
        archive = await self._download(upload, folder)
        load = partial(
            import_image, limits=self._limits, cancel=self._cancel, progress=threadsafe_callback(self._notice)
        )
        imported = await self._in_thread(partial(load, archive, path, image=upload.image))
        await in_bulk_thread(archive.unlink)
        self._sources[name] = imported.source_digest
        return BaseImage(path, imported.digest, imported.config, Startup())

    async def _download(self, upload: Upload, folder: BuildFolder) -> Path:
        return await _spool(read_upload(self._uploads, self._claim, upload.source), folder)

    async def _layer(self, step: RunStep, folder: BuildFolder) -> Part:
        if self._spec.cache and (part := await self._layers.fetch(step.key, self._pins)):
            self._notice("cached")
            return part
        path = await self._in_thread(step.image)
        image = Image(self._spec.template, 0, step.key, path, identity=self._claim.job)
        async with self._launcher.boot(self._attempt, image) as vm:
            try:
                changes = await self._run_step(step, vm, folder)
            except (GuestError, GuestLost, TooLarge) as error:
                raise _StepFailed(step, Outcome("failed", str(error))) from None
        part = await self._pins.add(changes, shared=True)
        if not await self._layers.add(step.key, self._pins, part):
            self._notice("not cached: the tenant has used up its `build_cache`")
        return part

    async def _run_step(self, step: RunStep, vm: AttemptVm, folder: BuildFolder) -> Path:
        guest, spec = vm.machine.guest, self._spec
        await guest.prepare_build_step()
        if step.script:
            await guest.write_file(GuestContext("/", "0"), SCRIPT, once(step.script), mode=0o755)
        await self._gate.wait_open()
        env = vm.granted_env | step.env
        process = await guest.spawn(GuestContext(step.cwd, step.user), step.argv, env=env, pids=spec.pids)
        outcome = await JobCommand(process, spec, self._reporter.output, self._gate, self._scale).watch(None)
        assert outcome
        if outcome.state != "succeeded":
            raise _StepFailed(step, outcome)
        await process.kill()
        return await _spool(guest.changes(await vm.egress.withdraw(guest)), folder)

    async def _make_version(self, built: BuiltImage) -> None:
        name, part = self._spec.template, await self._pins.add(built.path)
        version = VersionDocument(
            digest=part.sha256, size=part.size, config=built.config, startup=built.startup
        )
        self._notice("Trying it in a VM")
        with self._attempt.stats.phase("start"):
            image = version.image(f"{name}@0", self._claim.job, self._pins.path(part.sha256))
            async with self._launcher.boot(self._attempt, image) as vm:
                await vm.machine.guest.stat(GuestContext("/", image.user), "/")  # fails for an unknown USER
        self._notice(f"Storing {format_size(-(-part.size // MIB))}")
        await self._publisher.publish_image(self._pins, part)
        details = {
            "recipe": self._spec.recipe.model_dump(exclude_defaults=True),
            "sources": self._sources,
            "packages": [package.model_dump() for package in built.packages[:_MAX_PACKAGES]],
        }
        self._reporter.version = {
            "name": name,
            "document": version.model_dump_json(),
            "details": json.dumps(details),
        }


def _startup_of(recipe: Recipe, inherited: Startup) -> Startup:
    given = recipe.model_dump(include=set(vars(inherited)), exclude_none=True)
    for name in given.keys() & {"start", "ready", "on_restore"}:
        command = given[name]
        given[name] = ("/bin/sh", "-c", command) if command and isinstance(command, str) else tuple(command)
    return replace(inherited, **given)


def _advance(
    steps: Generator[RunStep, Any, BuiltImage], layer: tuple[Path, str] | None
) -> RunStep | BuiltImage:
    try:
        return steps.send(layer)
    except StopIteration as end:
        built: BuiltImage = end.value
        return built


async def _spool(chunks: AsyncGenerator[bytes, None], folder: BuildFolder) -> Path:
    with (path := folder.new_file()).open("wb") as file:
        async with aclosing(chunks):
            async for chunk in chunks:
                await in_bulk_thread(file.write, chunk)
                if file.tell() > (most := folder.limits.size):
                    raise TooLarge(f"it is larger than the limit of {format_size(most // MIB)} for an image")
    return path
