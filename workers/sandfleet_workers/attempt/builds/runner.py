"""Runs a build: each RUN in a VM of its own, then a trial boot, then the new version."""

import asyncio
import json
import shutil
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.compose.images import StackImage, checked_images
from sandfleet.models.compose.project import ComposeProject
from sandfleet.models.dockerfile.plan import PROXY_ARGUMENTS
from sandfleet.models.spec.inputs import Upload
from sandfleet.models.spec.units import MIB, format_size
from sandfleet.models.templates import BuildSpec, Recipe
from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.log_format import STDERR
from sandfleet_store.objects import ObjectStore
from sandfleet_store.runtime.aio import in_bulk_thread, in_cancellable_thread, stop, threadsafe_callback
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates import compose, dockerfile
from sandfleet_templates.dockerfile import (
    BaseImage,
    BuildFolder,
    BuildPlan,
    BuiltImage,
    FetchStep,
    RunLayer,
    RunStep,
)
from sandfleet_templates.models import Image, Stack, Startup
from sandfleet_templates.oci import ImageConfig, import_image
from sandfleet_templates.rootfs import ImageLimits

from ...guest import GuestContext
from ...host.lease_gate import LeaseGate
from ...parts.lazy_file import LazyFile
from ...parts.part import Part
from ...parts.pins import Pins
from ...pool.template_versions import TemplateImages, VersionDocument
from ...vm.formats import sparse
from ...vm.startup import StartupFailed, Unstartable, prime_in_time
from ..jobs.inputs import read_upload
from ..jobs.reporter import JobReporter
from ..launcher import VmLauncher
from ..lifecycle import Attempt
from ..publisher import SnapshotPublisher
from .downloads import SourceFetcher
from .layer_cache import LayerCache
from .run_steps import RunSteps
from .space import BuildSpace
from .step_vms import StepFailed, StepVms, spool

T = TypeVar("T")

_MAX_PACKAGES = 5000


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
        self._sources, self._bases = dict(self._spec.bases), dict[str, BaseImage]()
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
            except StepFailed as error:
                return error.outcome
            except Unstartable as error:
                if isinstance(cause := error.__cause__, StartupFailed):
                    (output := self._reporter.output).begin(self._attempt.masks, None)
                    output.write(STDERR, cause.log)
                    output.end()
                raise
            finally:
                await stop(building)
        return Outcome("succeeded", exit_code=0)

    def _starved(self) -> float:
        return vm.machine.guest.channel.starved() if (vm := self._attempt.vm) else 0.0

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await in_cancellable_thread(work, self._cancel)

    async def _build(self, folder: BuildFolder, stack: AsyncExitStack) -> BuiltImage:
        spec, host = self._spec, await self._follow(self._spec.recipe, {}, folder, stack)
        if not (given := spec.recipe.compose):
            return host
        images = await self._service_images(folder, stack)
        self._notice("Adding the images to the template")
        files = await self._download(given.files, folder) if given.files else None
        whole = await self._in_thread(partial(compose.assemble, folder, host, given.project, images, files))
        services = tuple(ComposeProject.parse(given.project).services)
        startup = replace(whole.startup, stack=Stack(services, spec.cpus, spec.memory, spec.disk))
        return replace(whole, startup=startup)

    async def _service_images(
        self, folder: BuildFolder, stack: AsyncExitStack
    ) -> list[tuple[StackImage, BuiltImage]]:
        images = await self._in_thread(partial(checked_images, self._spec.recipe))
        built: dict[int, BuiltImage] = {}
        for number, image in images.items():
            self._notice(f"The image of {', '.join(image.services)}")
            siblings = {name: await _as_base(built[other]) for name, other in image.siblings.items()}
            where = f"service {image.services[0]}"
            try:
                built[number] = await self._follow(image.recipe, siblings, folder, stack)
            except InvalidRequest as error:
                raise InvalidRequest(f"{where}: {error}") from None
            except StepFailed as error:
                error.outcome = replace(error.outcome, reason=f"{where}: {error.outcome.reason}")
                raise
        return [(images[number], each) for number, each in built.items()]

    async def _follow(
        self, recipe: Recipe, siblings: Mapping[str, BaseImage], folder: BuildFolder, stack: AsyncExitStack
    ) -> BuiltImage:
        notice = threadsafe_callback(self._notice)
        plan, bases = await self._plan(recipe, dict(siblings), folder, stack)
        context = await self._download(recipe.context, folder) if recipe.context else None
        contexts = {name: await self._download(each, folder) for name, each in recipe.contexts.items()}
        vms = StepVms(self._attempt, folder, self._reporter.output, self._launcher, self._gate, self._scale)
        runs = RunSteps(vms, self._layers, self._pins, plan.proxies)
        downloads = SourceFetcher(vms, self._images.stock, self._layers, self._pins)
        startup = partial(_startup_of, recipe)
        steps = dockerfile.build(
            plan, folder, bases, context, self._spec.secret_ids, startup, notice, contexts
        )
        answer: RunLayer | Path | None = None
        while not isinstance(step := await self._in_thread(partial(_advance, steps, answer)), BuiltImage):
            answer = await (runs.layer(step) if isinstance(step, RunStep) else downloads.fetch(step))
        return step

    async def _plan(
        self, recipe: Recipe, bases: dict[str, BaseImage], folder: BuildFolder, stack: AsyncExitStack
    ) -> tuple[BuildPlan, dict[str, BaseImage]]:
        """A base's variables and ONBUILD instructions change the plan, which may then need further bases."""
        while True:
            configs = {name: base.config for name, base in bases.items()}
            plan = await self._in_thread(partial(dockerfile.parse, recipe, configs))
            if not (missing := [name for name in plan.outside if name not in bases]):
                return plan, bases
            for name in missing:
                if name not in self._bases:
                    self._bases[name] = await self._base(name, folder, stack)
                bases[name] = self._bases[name]

    async def _base(self, name: str, folder: BuildFolder, stack: AsyncExitStack) -> BaseImage:
        if ref := self._spec.bases.get(name):
            own = self._claim.templates.get(ref)
            image = await stack.enter_async_context(
                self._images.use(self._claim.tenant, ref, own, self._notice, self._claim.stock)
            )
            config = (
                VersionDocument.parse(ref, own.document).config if own else ImageConfig(env=dict(image.env))
            )
            return BaseImage(await _as_file(image, folder), image.digest, config, image.startup)
        if not (upload := self._spec.recipe.images.get(name)):
            raise InvalidRequest(f"a base's ONBUILD needs {name!r:.100}; list it in the recipe's `onbuild`")
        path, archive = folder.new_file(), await self._download(upload, folder)
        load = partial(
            import_image, limits=self._limits, cancel=self._cancel, progress=threadsafe_callback(self._notice)
        )
        imported = await self._in_thread(partial(load, archive, path, image=upload.image))
        await in_bulk_thread(archive.unlink)
        self._sources[name] = imported.source_digest
        return BaseImage(path, imported.digest, imported.config, Startup())

    async def _download(self, upload: Upload, folder: BuildFolder) -> Path:
        return await spool(read_upload(self._uploads, self._claim, upload.source), folder)

    async def _make_version(self, built: BuiltImage) -> None:
        name, size = self._spec.template, built.path.stat().st_size
        part = Part(sha256=await in_bulk_thread(sparse.digest, built.path), size=size)
        version = VersionDocument(
            digest=part.sha256, size=part.size, config=built.config, startup=built.startup
        )
        self._notice("Trying it in a VM")
        with self._attempt.stats.phase("start"):
            image = version.image(f"{name}@0", self._claim.job, built.path)
            async with self._launcher.boot(self._attempt, image) as vm:
                await vm.machine.guest.stat(GuestContext("/", image.user), "/")  # fails for an unknown USER
                if self._spec.recipe.prime:  # one that is inherited may find its programs gone
                    await prime_in_time(vm.machine.guest, image)
        self._notice(f"Storing {format_size(-(-part.size // MIB))}")
        for ref in self._spec.bases.values():
            if ref not in self._claim.templates:  # or a stock image's chunks would be stored as the tenant's
                await self._images.stock.wait_until_published(ref)
        await self._publisher.publish_image(part, built.path)
        details = {
            "recipe": _stored(self._spec.recipe),
            "sources": self._sources,
            "packages": [package.model_dump() for package in built.packages[:_MAX_PACKAGES]],
        }
        self._reporter.version = {
            "name": name,
            "document": version.model_dump_json(),
            "details": json.dumps(details),
            "tags": self._spec.tags,
            "current": self._spec.current,
        }


async def _as_base(built: BuiltImage) -> BaseImage:
    return BaseImage(built.path, await in_bulk_thread(sparse.digest, built.path), built.config, Startup())


async def _as_file(image: Image, folder: BuildFolder) -> Path:
    if not isinstance(lazy := image.source, LazyFile):
        return image.path
    path = folder.new_file()
    await retry_while_unavailable("fetching a template", partial(lazy.copy_to, path, keep_chunks=True))
    return path


def _startup_of(recipe: Recipe, inherited: Startup) -> Startup:
    given = recipe.model_dump(include=set(vars(inherited)), exclude_none=True)
    for name in given.keys() & {"start", "ready", "on_restore", "prime"}:
        command = given[name]
        given[name] = ("/bin/sh", "-c", command) if command and isinstance(command, str) else tuple(command)
    return replace(inherited, **given)


def _stored(recipe: Recipe) -> dict[str, Any]:
    """As in Docker's history, a proxy's address, which may hold a password, is not kept.

    Nor is a Compose project, which has the values of the caller's variables.
    """
    args = {name: value for name, value in recipe.args.items() if name.upper() not in PROXY_ARGUMENTS}
    return recipe.model_copy(update={"args": args}).model_dump(
        exclude_defaults=True, exclude={"compose": {"project"}}
    )


def _advance(
    steps: Generator[RunStep | FetchStep, Any, BuiltImage], answer: RunLayer | Path | None
) -> RunStep | FetchStep | BuiltImage:
    try:
        return steps.send(answer)
    except StopIteration as end:
        built: BuiltImage = end.value
        return built
