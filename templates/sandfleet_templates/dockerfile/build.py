"""Runs a build plan. All of this blocks, and raises InvalidRequest or TooLarge for the user's mistakes."""

import posixpath
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from io import BytesIO
from pathlib import Path

from sandfleet.errors import InvalidRequest
from sandfleet.models.dockerfile import words
from sandfleet.models.dockerfile.plan import SCRATCH, BuildPlan, StageSource, declared
from sandfleet.models.dockerfile.syntax import Instruction
from sandfleet_templates.agent.messages import SYSTEMD
from sandfleet_templates.dockerfile import copying
from sandfleet_templates.dockerfile.files import BuildFolder, Change, StageFiles, chain_key
from sandfleet_templates.models import PATH, Progress, Startup
from sandfleet_templates.oci import ImageConfig, InstalledPackage, list_packages
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_templates.rootfs.nodes import encode, split
from sandfleet_templates.rootfs.trees import Listing, ReadableTree, head

SCRIPT = "/dev/sandfleet-script"
_SHELL = ("/bin/sh", "-c")
_INITS = ("/lib/systemd/systemd", "/usr/lib/systemd/systemd")
_LARGEST_CONFIG = 256 * 1024


@dataclass(frozen=True)
class BaseImage:
    """A template or an imported image."""

    path: Path
    digest: str
    config: ImageConfig
    startup: Startup


@dataclass(frozen=True)
class RunStep:
    """A step for a VM. The caller sends back a tar of what it changed, and that tar's hash."""

    step: Instruction
    key: str  # equal for steps that may share their changes
    image: Callable[[], Path]
    argv: list[str]
    env: dict[str, str]
    cwd: str
    user: str
    script: bytes | None  # to be put at SCRIPT first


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
    startup: Callable[[Startup], Startup],
    progress: Progress,
) -> Generator[RunStep, tuple[Path, str], BuiltImage]:
    """`startup` gives the template's, from that of its base."""
    stages: dict[StageSource, _Stage] = {
        SCRATCH: _Stage(StageFiles(work, None, SCRATCH), ImageConfig(), Startup())
    }
    for name, base in bases.items():
        files = StageFiles(work, partial(Path, base.path), base.digest)
        stages[name] = _Stage(files, base.config, base.startup)

    @cache
    def tree(origin: StageSource | None) -> ReadableTree | None:
        if origin is not None:
            return work.read(stages[origin].files.image())
        if context is None:
            return None
        return Listing(work.stack.enter_context(context.open("rb")), work.budget(), "The context")

    count, total = 0, len(plan.steps)
    for number, planned in plan.stages.items():
        progress(str(planned.start))
        with planned.start.located_errors():
            stage = stages[number] = stages[planned.base].next_stage(work)
        for step in planned.steps:
            progress(f"[{(count := count + 1)}/{total}] {step}")
            with step.located_errors():
                if step.name == "RUN":
                    yield from stage.run(step)
                elif step.name in ("COPY", "ADD"):
                    stage.copy(step, tree(planned.sources.get(step.line)))
                else:
                    stage.configure(step, plan)
    if (wanted := startup(stage.startup)).systemd:
        stage.files.change(_boot_systemd)
    progress("Writing the image")
    reader = work.read(path := stage.files.image())
    return BuiltImage(path, stage.config, wanted, list_packages(reader.names, partial(head, reader)))


def _boot_systemd(builder: ImageBuilder) -> None:
    if not (init := next((path for path in _INITS if builder.names.find(split(path))), None)):
        raise InvalidRequest(f"the image has no {_INITS[0]} to boot; install systemd")
    builder.add_file(SYSTEMD, BytesIO(init.encode()))


def _boot_without_systemd(builder: ImageBuilder) -> None:
    *folder, name = split(SYSTEMD)
    if (found := builder.names.find(folder)) and found.children:
        found.children.pop(name, None)


class _Stage:
    def __init__(self, files: StageFiles, config: ImageConfig, startup: Startup) -> None:
        self.files, self.config, self.startup = files, config, startup
        self._arguments: dict[str, str] = {}
        self._has_own_cmd = False

    def next_stage(self, work: BuildFolder) -> "_Stage":
        if self.config.onbuild:
            raise InvalidRequest("the image has ONBUILD instructions, which are not supported")
        stage = _Stage(StageFiles(work, self.files.image, self.files.key), self.config, self.startup)
        stage._arguments = dict(self._arguments)
        stage._set(env={"PATH": PATH, **self.config.env})
        if self.startup.systemd:
            stage.files.change(_boot_without_systemd)
        return stage

    @property
    def _variables(self) -> dict[str, str]:
        return self._arguments | self.config.env

    def _set(self, **changes: object) -> None:
        self.config = self.config.model_copy(update=changes)
        if len(repr([self.config, self._arguments])) > _LARGEST_CONFIG:
            raise InvalidRequest(
                f"variables, labels and commands come to more than {_LARGEST_CONFIG >> 10} KiB"
            )

    def _change(self, step: Instruction, change: Change, *identity: object) -> None:
        def located(builder: ImageBuilder) -> None:
            with step.located_errors():
                change(builder)

        self.files.change(located, step.name, *identity)

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join("/", self.config.workdir, path)).lstrip("/")

    def _command(self, step: Instruction, text: str) -> list[str]:
        return [*(self.config.shell or _SHELL), text] if (array := step.array) is None else array

    def run(self, step: Instruction) -> Generator[RunStep, tuple[Path, str], None]:
        text = "".join([step.text, "\n" * bool(step.documents), *(d.raw for d in step.documents)])
        script = None
        if step.documents and step.text == step.documents[0].marker:
            text = step.documents[0].text
            script = text.encode() if text.startswith("#!") else None
        if not (argv := [SCRIPT] if script else self._command(step, text)):
            raise InvalidRequest("its list is empty")
        env, cwd, user = self._variables, self._absolute("."), self.config.user or "root"
        key = chain_key(self.files.key, argv, script, sorted(env.items()), cwd, user)
        layer, sha256 = yield RunStep(step, key, self.files.image, argv, env, cwd, user, script)

        def lay_over(builder: ImageBuilder) -> None:
            with layer.open("rb") as file:
                builder.add_tar(file, whiteouts=True, what="What it changed")

        self._change(step, lay_over, sha256)

    def copy(self, step: Instruction, tree: ReadableTree | None) -> None:
        expand = partial(words.expand, variables=self._variables, escape=step.escape)
        text = step.text
        for document in step.documents:
            text = text.replace(document.marker, "", 1)
        named = (
            list(map(expand, step.array)) if step.array else words.split(text, self._variables, step.escape)
        )
        if len(named) + len(step.documents) < 2 or not named:
            raise InvalidRequest("it takes one or more sources, and a target")
        *patterns, target = named
        if patterns and not tree:
            raise InvalidRequest("the build has no context to copy from")
        mode = expand(step.flags.get("chmod", ""))
        if not re.fullmatch(r"(0?[0-7]{3,4})?", mode):
            raise InvalidRequest("--chmod takes an octal mode, such as 755")
        texts = [
            (
                each.name,
                words.expand_document(each.text, self._variables, step.escape) if each.expands else each.text,
            )
            for each in step.documents
        ]
        copy = copying.CopyStep(
            tree,
            [found for pattern in patterns if tree for found in copying.matches(tree, pattern)],
            [(encode(name), encode(content)) for name, content in texts],
            self._absolute(target),
            into_folder=posixpath.basename(target) in ("", ".", ".."),
            owner=expand(step.flags.get("chown", "")) or None,
            mode=int(mode, 8) if mode else None,
            unpacks=step.name == "ADD",
        )
        self._change(step, copy.apply, copy.identity())

    def configure(self, step: Instruction, plan: BuildPlan) -> None:
        config, variables = self.config, self._variables
        match step.name:
            case "ARG":
                self._declare(step, plan)
            case "ENV":
                self._set(env=config.env | _pairs(step, variables))
            case "LABEL":
                self._set(labels=config.labels | _pairs(step, variables))
            case "USER":
                self._set(user=words.expand(step.text, variables, step.escape))
            case "WORKDIR":
                self._set(workdir=self._absolute(words.expand(step.text, variables, step.escape)))
                self._change(step, partial(_make_workdir, self.config), self.config.workdir, config.user)
            case "SHELL":
                self._set(shell=tuple(step.array or ()))
            case "EXPOSE":
                ports = " ".join(words.split(step.text, variables, step.escape)).lower().split()
                self._set(
                    ports=tuple(sorted({*config.ports, *(p if "/" in p else f"{p}/tcp" for p in ports)}))
                )
            case "CMD":
                self._has_own_cmd = True
                self._set(cmd=tuple(self._command(step, step.text)))
            case "ENTRYPOINT":  # which discards the base's CMD
                cmd = config.cmd if self._has_own_cmd else ()
                self._set(entrypoint=tuple(self._command(step, step.text)), cmd=cmd)

    def _declare(self, step: Instruction, plan: BuildPlan) -> None:
        for name, default in declared(step, self._variables).items():
            value = plan.given.get(name, plan.outer.get(name) if default is None else default)
            self._arguments |= {} if value is None else {name: value}
        self._set()


def _make_workdir(config: ImageConfig, builder: ImageBuilder) -> None:
    if not builder.names.find(parts := split(config.workdir)):
        copying.make_folder(builder, parts, copying.find_owner(builder, config.user or "0"))


def _pairs(step: Instruction, variables: Mapping[str, str]) -> dict[str, str]:
    if old_form := re.fullmatch(r"""([^\s="']+)\s+(.+)""", step.text):
        name, rest = old_form.groups()
        return {words.expand(name, variables, step.escape): words.expand(rest, variables, step.escape)}
    pairs = [word.partition("=") for word in words.split(step.text, variables, step.escape)]
    if wrong := [name + equals for name, equals, _ in pairs if not (name and equals)]:
        raise InvalidRequest(f"{wrong[0]!r:.70} is not like NAME=VALUE")
    return {name: value for name, _, value in pairs}
