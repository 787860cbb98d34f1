"""A task's Dockerfile, image or stack as a template, named after what goes into it, and so built once."""

import asyncio
import hashlib
import json
import os
import re
import stat
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from .. import (
    AsyncClient,
    AsyncJob,
    ComposeCheck,
    Forbidden,
    HostError,
    InvalidRequest,
    NotFound,
    SandfleetError,
)
from ..models.dockerfile.plan import parse
from ..models.local.textfile import read_text
from ..models.templates import Recipe

_LINES_SHOWN = 20
_INSPECT_LOG = re.compile(r"\d{4}-\d\d-\d\dT.*\.eval")


class BuildFailed(HostError):
    """A step of the task's own has failed, and not the fleet."""


@dataclass(frozen=True)
class TaskBuilder:
    """Each call returns NAME@VERSION. Its `options` are those of the build."""

    fleet: AsyncClient
    prefix: str  # of the templates' names
    show: Callable[[str], object]  # gets the builds' logs, with their line ends
    again: bool = False  # build a template that is there already

    async def image(self, image: str) -> str:
        if aliases := await self.fleet.template_aliases(image):
            return aliases[0].require()
        current = await self._current_versions()
        if re.sub(r"@\d+$", "", image) in current:
            return current.get(image, image)
        name = f"{self.prefix}-" + fingerprint(f"FROM {image}\n", None, current)
        if name in current and not self.again:
            return current[name]
        # Unlike a build on the image, an import does not run its ONBUILD instructions.
        return await self._build(name, image, partial(self.fleet.import_template, name, f"docker://{image}"))

    async def dockerfile(self, file: Path, context: Path, **options: Any) -> str:
        text, current = read_text(file, keep_line_endings=True), await self._current_versions()
        own_rules = Path(f"{file}.dockerignore")  # which may lie outside the context
        rules = [read_text(own_rules)] if own_rules.is_file() else []

        async def digest(onbuild: dict[str, list[str]]) -> str:
            aliased = await self._aliased_versions(text, onbuild)
            triggers = [each for base in onbuild.values() for each in base]
            return await asyncio.to_thread(fingerprint, text, context, current, aliased + rules, triggers)

        options |= {"dockerfile": file, "context": context}
        return await self._built_once(digest, str(file), options, current)

    async def stack(self, found: ComposeCheck, source: str, *, variant: object = None, **options: Any) -> str:
        """Each `variant` is a template of its own. It has the options that must not reach another task."""
        fleet, current = self.fleet, await self._current_versions()
        aliases = [alias.require() for image in found.images for alias in await fleet.template_aliases(image)]
        bases = [current.get(name) for name in (*found.images, "docker")]

        def digest(onbuild: dict[str, list[str]]) -> str:
            triggers = [each for base in onbuild.values() for each in base]
            builds = [
                fingerprint(each.dockerfile, Path(each.context), current, (), triggers)
                for each in found.builds.values()
            ]
            copied = [list(_contents(Path(path))) for path in found.copied]
            whole = json.dumps([found.project, variant], sort_keys=True), aliases, bases, builds, copied
            return hashlib.sha256(repr(whole).encode()).hexdigest()[:16]

        return await self._built_once(
            lambda onbuild: asyncio.to_thread(digest, onbuild), source, options, current
        )

    async def _current_versions(self) -> dict[str, str]:
        return {each.name: f"{each.name}@{each.version}" for each in await self.fleet.templates()}

    async def _aliased_versions(self, dockerfile: str, onbuild: dict[str, list[str]]) -> list[str]:
        try:
            names = parse(Recipe.parse({"dockerfile": dockerfile, "onbuild": onbuild})).outside
        except InvalidRequest:  # the build reports it, with the file's name
            return []
        aliases = self.fleet.template_aliases
        return [f"{name}={alias.require()}" for name in names for alias in await aliases(name)]

    async def _built_once(
        self,
        digest: Callable[[dict[str, list[str]]], Awaitable[str]],
        source: str,
        options: dict[str, Any],
        current: dict[str, str],
    ) -> str:
        """Only a build finds out the ONBUILD instructions of its bases, and those may give another name."""
        known = {} if self.again else dict(current)

        async def version(onbuild: dict[str, list[str]]) -> str:
            if (name := f"{self.prefix}-{await digest(onbuild)}") not in known:
                start = partial(self.fleet.build_template, name, **options)
                known[name] = await self._build(name, source, start)
            return known[name]

        first = await version({})
        onbuild = (await self.fleet.template(first)).recipe.get("onbuild")
        return await version(onbuild) if onbuild else first

    async def _build(self, name: str, source: str, start: Callable[..., Awaitable[AsyncJob]]) -> str:
        log = deque[str](maxlen=_LINES_SHOWN)
        self.show(f"Building the template {name} from {source}\n")
        try:
            job = await start(on_progress=lambda line: self.show(f"{line}\n"))
        except Forbidden:
            if theirs := await self._built_by_another(name):
                return theirs
            raise
        try:
            async for chunk in job.logs(follow=True, notices=True, all_attempts=True):
                log.append(chunk.data.decode(errors="replace") + "\n" * (chunk.stream == "notice"))
                self.show(log[-1])
            status = await job.wait_status()
        except asyncio.CancelledError:
            with suppress(SandfleetError):
                await job.cancel()
            raise
        if status.state == "cancelled" and (theirs := await self._built_by_another(name)):
            return theirs
        if not status.built:
            end = [*"".join(log).splitlines()[-_LINES_SHOWN:], status.reason or status.state]
            kind = BuildFailed if status.state == "failed" else HostError
            raise kind("\n".join([f"could not build a template from {source}:", *end]))
        return status.built

    async def _built_by_another(self, name: str) -> str | None:
        """A token may not replace what another has made meanwhile, and by its name that is the same."""
        if self.again:
            return None
        with suppress(NotFound):
            return f"{name}@{(await self.fleet.template(name)).version}"
        return None


def fingerprint(
    dockerfile: str,
    context: Path | None,
    templates: dict[str, str],
    more: Sequence[str] = (),
    triggers: Sequence[str] = (),
) -> str:
    """Covers the templates that it may start from, the context if it may be read, and `more`."""
    text, flags = re.sub(r"\r\n?", "\n", "\n".join([dockerfile, *triggers])), re.MULTILINE | re.IGNORECASE
    text += "\n" + re.sub(r"[\\`][ \t]*\n", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", text))  # lines continued
    lines = re.findall(r"^\s*(?:ONBUILD\s+)?(?:FROM|ARG|COPY)\s.*|--mount=\S*", text, flags)
    words = set(re.findall(r"[\w.-]+", " ".join(lines)))
    digest = hashlib.sha256(
        repr((dockerfile, sorted(templates[w] for w in words & templates.keys()), *more)).encode()
    )
    if context and re.search(r"^\s*(ONBUILD\s+)?(COPY|ADD)\s|--mount=", text, flags):
        for each in _contents(context):
            digest.update(repr(each).encode())
    return digest.hexdigest()[:16]


def _contents(top: Path) -> Iterator[tuple[str, object]]:
    if not top.is_dir():
        yield top.name, _content(top)
    for folder, folders, files in os.walk(top):
        # What each evaluation leaves beside its task must not make the next one build again.
        # Inspect makes the folder of its logs before it asks for a sandbox, so that is there each time.
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted([*folders, *filterfalse(_INSPECT_LOG.fullmatch, files)]):
            path = Path(folder, name)
            yield path.relative_to(top).as_posix(), _content(path)


def _content(path: Path) -> object:
    with suppress(OSError):  # the build reports it, unless .dockerignore leaves the file out
        if stat.S_ISLNK(mode := path.lstat().st_mode):
            return os.readlink(path)
        if not stat.S_ISREG(mode):
            return mode
        with path.open("rb") as file:
            return mode, hashlib.file_digest(file, "sha256").digest()
    return None
