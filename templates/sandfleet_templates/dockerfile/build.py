"""Runs a build plan. All of this blocks, and raises InvalidRequest or TooLarge for the user's mistakes."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.dockerfile.actions import CopyAction, FolderAction, InlineFile, RunAction
from sandfleet.models.dockerfile.mounts import BindMount, CacheMount, SecretMount, StageSource
from sandfleet.models.dockerfile.plan import SCRATCH, BuildPlan
from sandfleet.models.dockerfile.remote import RemoteSource, UrlSource
from sandfleet.models.dockerfile.syntax import Instruction
from sandfleet_templates.agent.messages import SYSTEMD
from sandfleet_templates.dockerfile import copying, runs
from sandfleet_templates.dockerfile.files import BuildFolder, Change, StageFiles, chain_key
from sandfleet_templates.dockerfile.runs import FolderMount, RunLayer, RunStep
from sandfleet_templates.dockerfile.selection import SourceSelection, select, whole
from sandfleet_templates.models import Progress, Startup
from sandfleet_templates.oci import ImageConfig, InstalledPackage, list_packages
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.compression import Decompressed
from sandfleet_templates.rootfs.nodes import encode, split
from sandfleet_templates.rootfs.tar import chunks
from sandfleet_templates.rootfs.trees import Listing, ReadableTree, head

FETCHED = "fetched"
_INITS = ("/lib/systemd/systemd", "/usr/lib/systemd/systemd")


@dataclass(frozen=True)
class BaseImage:
    """A template or an imported image."""

    path: Path
    digest: str
    config: ImageConfig
    startup: Startup


@dataclass(frozen=True)
class FetchStep:
    """A source of ADD. The caller sends back the path of a tar in which it is called FETCHED."""

    step: Instruction
    source: RemoteSource


@dataclass(frozen=True)
class BuiltImage:
    path: Path
    config: ImageConfig
    startup: Startup
    packages: tuple[InstalledPackage, ...]


def build(
    plan: BuildPlan,
    work: BuildFolder,
    bases: Mapping[str, BaseImage],
    context: Path | None,
    secret_names: Mapping[str, str],
    startup: Callable[[Startup], Startup],
    progress: Progress,
    contexts: Mapping[str, Path] = {},
) -> Generator[RunStep | FetchStep, Any, BuiltImage]:
    """`secret_names` are by the ids of mounts. `startup` gives the template's, from that of its base."""
    steps = _StepRunner(work, context, contexts, secret_names, progress)
    startups: dict[StageSource, Startup] = {SCRATCH: Startup()}
    for name, base in bases.items():
        steps.stages[name] = StageFiles(work, partial(Path, base.path), base.digest)
        startups[name] = base.startup
    count, total = 0, len(plan.steps)
    for number, stage in plan.stages.items():
        progress(str(stage.start))
        files = steps.stages[number] = steps.stages[stage.base].next_stage()
        inherited = startups[number] = startups[stage.base]
        if inherited.systemd:
            files.change(_boot_without_systemd)
        for step, action, _ in stage.steps:
            progress(f"[{(count := count + 1)}/{total}] {step}")
            with step.located_errors():
                if isinstance(action, RunAction):
                    yield from steps.run(files, step, action)
                elif isinstance(action, CopyAction):
                    yield from steps.copy(files, step, action)
                elif isinstance(action, FolderAction):
                    make = partial(copying.make_workdir, action, plan.epoch)
                    files.change(_located(step, make), action, plan.epoch)
    if (wanted := startup(inherited)).systemd:
        files.change(_boot_systemd)
    progress("Writing the image")
    reader = work.read(path := files.image())
    return BuiltImage(path, plan.config, wanted, list_packages(reader.names, partial(head, reader)))


def _boot_systemd(builder: ImageBuilder) -> None:
    if not (init := next((path for path in _INITS if builder.names.find(split(path))), None)):
        raise InvalidRequest(f"the image has no {_INITS[0]} to boot; install systemd")
    builder.add_file(SYSTEMD, BytesIO(init.encode()))


def _boot_without_systemd(builder: ImageBuilder) -> None:
    *folder, name = split(SYSTEMD)
    if (found := builder.names.find(folder)) and found.children:
        found.children.pop(name, None)


def _located(step: Instruction, change: Change) -> Change:
    def located(builder: ImageBuilder) -> None:
        with step.located_errors():
            change(builder)

    return located


class _StepRunner:
    def __init__(
        self,
        work: BuildFolder,
        context: Path | None,
        contexts: Mapping[str, Path],
        secret_names: Mapping[str, str],
        progress: Progress,
    ) -> None:
        self.stages: dict[StageSource, StageFiles] = {SCRATCH: StageFiles(work, None, SCRATCH)}
        self._work, self._context, self._secret_names = work, context, secret_names
        self._contexts, self._progress = contexts, progress
        self._trees: dict[StageSource | None, ReadableTree] = {}

    def _tree(self, origin: StageSource | None) -> ReadableTree:
        if origin in self._trees:
            return self._trees[origin]
        if isinstance(origin, str) and (tar := self._contexts.get(origin)):
            what = f"The context {origin:.70}"
            return self._trees.setdefault(origin, self._listing(self._decompressed(tar, what), what))
        if origin is not None:
            return self._trees.setdefault(origin, self._work.read(self.stages[origin].image()))
        if self._context is None:
            raise InvalidRequest("the build has no context to copy from")
        return self._trees.setdefault(None, self._listing(self._context, "The context"))

    def _decompressed(self, tar: Path, what: str) -> Path:
        with tar.open("rb") as file:
            if not (content := Decompressed(file, what)).compressed:
                return tar
            budget, most = self._work.budget(), self._work.limits.size
            with (plain := self._work.new_file()).open("wb") as out:
                for chunk in chunks(content):
                    budget.check()
                    if out.tell() + len(chunk) > most:
                        raise TooLarge(f"{what} holds more than the limit of {most >> 20} MiB for an image")
                    out.write(chunk)
        return plain

    def _listing(self, tar: Path, what: str) -> Listing:
        return Listing(
            self._work.stack.enter_context(tar.open("rb")), self._work.budget(), what, self._work.now
        )

    def run(
        self, files: StageFiles, step: Instruction, action: RunAction
    ) -> Generator[RunStep, RunLayer, None]:
        folders = [self._folder(each) for each in action.mounts if isinstance(each, BindMount | CacheMount)]
        key = chain_key(
            files.key,
            replace(action, env=dict(sorted(action.env.items()))),
            [each.identity for each in folders],
            # Only a build that may use a secret gets what was made with it.
            [self._secret_names.get(each.id) for each in action.mounts if isinstance(each, SecretMount)],
        )
        layer = yield RunStep(step, action, key, folders, files, self._work)
        files.change(_located(step, partial(runs.lay_over, layer)), layer.sha256, copies=False)

    def _folder(self, mount: BindMount | CacheMount) -> FolderMount:
        if isinstance(mount, CacheMount) and mount.origin is None:
            return FolderMount(mount, None, "")
        if not (node := (tree := self._tree(mount.origin)).names.find(split(mount.source))):
            raise InvalidRequest(f"there is no {mount.source!r:.200} to mount")
        content = whole(tree, node)
        return FolderMount(mount, content, content.identity())

    def copy(
        self, files: StageFiles, step: Instruction, action: CopyAction
    ) -> Generator[FetchStep, Path, None]:
        selections: list[SourceSelection] = []
        budget = self._work.budget()
        for source in action.sources:
            if isinstance(source, InlineFile):
                selections.append(copying.inline_selection(source, budget, self._work.now))
            elif isinstance(source, str):
                found = select(
                    self._tree(action.origin), source, action.excludes, budget, parents=action.parents
                )
                selections += (replace(each, may_unpack=action.unpacks_local) for each in found)
            else:
                tree = self._listing((yield FetchStep(step, source)), "What was fetched")
                [fetched] = select(tree, FETCHED, action.excludes, budget)
                if isinstance(source, UrlSource):
                    fetched = replace(fetched, name=encode(source.name), may_unpack=action.unpacks_remote)
                selections.append(fetched)
        change = _located(step, partial(copying.copy, action, selections, partial(self._warn, step)))
        files.change(
            change, replace(action, origin=None, sources=()), [each.identity() for each in selections]
        )

    def _warn(self, step: Instruction, text: str) -> None:
        self._progress(f"line {step.line}, {step.label}: {text}")
