"""What an instruction does to a stage's files, once its variables are expanded."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import InvalidRequest
from .modes import ModeChange
from .mounts import BindMount, RunMount, StageSource, absolute
from .patterns import PathRule, compile_glob, has_wildcards
from .remote import RemoteSource, is_remote, parse_remote
from .syntax import Instruction
from .words import PATTERN_COST, Expander, MalformedText, raw_words

_SCRIPTS = "/dev/pipes"


@dataclass(frozen=True)
class InlineFile:
    name: str
    text: str


@dataclass(frozen=True)
class RunAction:
    argv: list[str]
    env: Mapping[str, str]
    cwd: str
    user: str
    script: str | None  # to be put at argv[0] first
    mounts: tuple[RunMount, ...]
    offline: bool

    @property
    def context_paths(self) -> list[str]:
        return [each.source for each in self.mounts if isinstance(each, BindMount) and each.origin is None]


@dataclass(frozen=True)
class CopyAction:
    origin: StageSource | None  # None for the context
    sources: tuple[str | RemoteSource | InlineFile, ...]
    target: str  # absolute
    into_folder: bool
    owner: str
    mode: ModeChange | None
    excludes: tuple[str, ...]
    parents: bool
    link: bool
    unpacks_local: bool
    unpacks_remote: bool

    @property
    def context_paths(self) -> list[str]:
        return [each for each in self.sources if isinstance(each, str) and self.origin is None]


@dataclass(frozen=True)
class FolderAction:
    path: str
    owner: str
    context_paths = ()


Action = RunAction | CopyAction | FolderAction


def command_of(step: Instruction, shell: tuple[str, ...]) -> tuple[list[str], str | None]:
    """A RUN's arguments, and the content of the script that they name."""
    if (array := step.array) is not None:
        if not array:
            raise MalformedText("its list is empty")
        return array, None
    if not step.documents or step.text != (first := step.documents[0]).marker:
        return [*shell, step.with_documents], None
    if first.text.startswith("#!"):
        return [f"{_SCRIPTS}/{posixpath.basename(first.name) or 'script'}"], first.text
    return [*shell, first.text], None


def copy_action(step: Instruction, expand: Expander, workdir: str, origin: StageSource | None) -> CopyAction:
    text = step.text
    for document in step.documents:
        text = text.replace(document.marker, "", 1)
    written = step.array or raw_words(text, step.escape)
    if len(written) + len(step.documents) < 2 or any(step.text.endswith(d.marker) for d in step.documents):
        raise MalformedText("it takes one or more sources, and a target")
    *paths, target = map(expand.word, written)
    checksum = expand.word(step.value("checksum"))
    if checksum and not (len(paths) == 1 and is_remote(paths[0])):
        raise InvalidRequest("--checksum goes with one source, which is a URL or a Git repository")
    sources: list[str | RemoteSource | InlineFile] = []
    for path in paths:
        if is_remote(path) and step.name == "ADD":
            sources.append(parse_remote(path, checksum, step.switch("keep-git-dir")))
        elif is_remote(path) and "://" in path:
            raise InvalidRequest("only ADD takes a URL")
        else:
            sources.append(path)
            if has_wildcards(path):
                expand.budget.spend(PATTERN_COST + 64 * len(path))
                compile_glob(path)
    for each in step.documents:
        sources.append(InlineFile(each.name, expand.document(each.text) if each.expands else each.text))
    excludes = tuple(filter(str.strip, step.values("exclude")))
    for pattern in excludes:
        expand.budget.spend(PATTERN_COST + 64 * len(pattern))
        PathRule.parse(pattern)
    mode, unpack = expand.word(step.value("chmod")), step.switch("unpack")
    return CopyAction(
        origin,
        tuple(sources),
        absolute(workdir, target),
        into_folder=posixpath.basename(target) in ("", ".", ".."),
        owner=expand.word(step.value("chown")),
        mode=ModeChange.parse(mode) if mode else None,
        excludes=excludes,
        parents=bool(step.switch("parents")),
        link=bool(step.switch("link")) and not mode,  # as in BuildKit
        unpacks_local=step.name == "ADD" and unpack is not False,
        unpacks_remote=bool(unpack),
    )
