"""A task's Dockerfile, image or stack as a template, named after what goes into it, and so built once."""

import asyncio
import hashlib
import json
import os
import re
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .. import AsyncClient, AsyncJob, ComposeCheck, HostError, InvalidRequest, SandfleetError
from ..models.dockerfile.plan import parse
from ..models.local.textfile import read_text
from ..models.templates import Recipe
from ._config import SandfleetConfig

_LINES_SHOWN = 20


async def template_for(fleet: AsyncClient, config: SandfleetConfig) -> str:
    """Return NAME@VERSION."""
    if config.image and (aliases := await fleet.template_aliases(config.image)):
        return aliases[0].require()
    current = await _current_versions(fleet)
    if config.dockerfile:
        return await _built(fleet, config.dockerfile, config.context or config.dockerfile.parent, current)
    image = str(config.image)
    if re.sub(r"@\d+$", "", image) in current:
        return current.get(image, image)
    name = "inspect-" + fingerprint(f"FROM {image}\n", None, current)
    # Unlike a build on the image, an import does not run its ONBUILD instructions.
    start = partial(fleet.import_template, name, f"docker://{image}")
    return current.get(name) or await _build(name, image, start)


async def stack_template(
    fleet: AsyncClient, found: ComposeCheck, source: str, options: dict[str, Any]
) -> str:
    """Return NAME@VERSION. `options` are those of its build."""
    current = await _current_versions(fleet)
    aliases = [alias.require() for image in found.images for alias in await fleet.template_aliases(image)]
    bases = [current.get(name) for name in (*found.images, "docker")]

    def digest(onbuild: dict[str, list[str]]) -> str:
        triggers = [each for base in onbuild.values() for each in base]
        builds = [
            fingerprint(each.dockerfile, Path(each.context), current, (), triggers)
            for each in found.builds.values()
        ]
        copied = [each for path in found.copied for each in _contents(Path(path))]
        whole = json.dumps(found.project, sort_keys=True), aliases, bases, builds, copied
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:16]

    return await _built_once(
        fleet, lambda onbuild: asyncio.to_thread(digest, onbuild), source, options, current
    )


async def _current_versions(fleet: AsyncClient) -> dict[str, str]:
    return {each.name: f"{each.name}@{each.version}" for each in await fleet.templates()}


async def _built(fleet: AsyncClient, dockerfile: Path, context: Path, current: dict[str, str]) -> str:
    text = read_text(dockerfile)

    async def digest(onbuild: dict[str, list[str]]) -> str:
        aliased = await _aliased_versions(fleet, text, onbuild)
        triggers = [each for base in onbuild.values() for each in base]
        return await asyncio.to_thread(fingerprint, text, context, current, aliased, triggers)

    options = {"dockerfile": dockerfile, "context": context}
    return await _built_once(fleet, digest, str(dockerfile), options, current)


async def _built_once(
    fleet: AsyncClient,
    digest: Callable[[dict[str, list[str]]], Awaitable[str]],
    source: str,
    options: dict[str, Any],
    current: dict[str, str],
) -> str:
    """Only a build finds out the ONBUILD instructions of its bases. What they read may give another name."""
    known = dict(current)

    async def version(onbuild: dict[str, list[str]]) -> str:
        if (name := f"inspect-{await digest(onbuild)}") not in known:
            known[name] = await _build(name, source, partial(fleet.build_template, name, **options))
        return known[name]

    first = await version({})
    onbuild = (await fleet.template(first)).recipe.get("onbuild")
    return await version(onbuild) if onbuild else first


async def _aliased_versions(fleet: AsyncClient, dockerfile: str, onbuild: dict[str, list[str]]) -> list[str]:
    try:
        names = parse(Recipe.parse({"dockerfile": dockerfile, "onbuild": onbuild})).outside
    except InvalidRequest:  # the build reports it, with the file's name
        return []
    return [f"{name}={alias.require()}" for name in names for alias in await fleet.template_aliases(name)]


def fingerprint(
    dockerfile: str,
    context: Path | None,
    templates: dict[str, str],
    aliased: Sequence[str] = (),
    triggers: Sequence[str] = (),
) -> str:
    """Covers the templates that it may start from, and the context if it may be read."""
    text, flags = "\n".join([dockerfile, *triggers]), re.MULTILINE | re.IGNORECASE
    lines = re.findall(r"^\s*(?:ONBUILD\s+)?(?:FROM|ARG|COPY)\s.*|--mount=\S*", text, flags)
    words = set(re.findall(r"[\w.-]+", " ".join(lines)))
    digest = hashlib.sha256(
        repr((dockerfile, sorted(templates[w] for w in words & templates.keys()), *aliased)).encode()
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
        folders[:] = sorted(set(folders) - {"__pycache__"})
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for path in (Path(folder, name) for name in sorted(files + links) if not name.endswith(".eval")):
            yield str(path.relative_to(top)), _content(path)


def _content(path: Path) -> object:
    with suppress(OSError):  # the build reports it, unless .dockerignore leaves the file out
        if path.is_symlink():
            return os.readlink(path)
        if path.is_file():
            with path.open("rb") as file:
                return os.access(path, os.X_OK), hashlib.file_digest(file, "sha256").digest()
    return None


async def _build(name: str, source: str, start: Callable[..., Awaitable[AsyncJob]]) -> str:
    show, log = partial(print, file=sys.stderr), deque[str](maxlen=_LINES_SHOWN)
    show(f"Building the template {name} from {source}")
    job = await start(on_progress=show)
    try:
        async for chunk in job.logs(follow=True, notices=True, all_attempts=True):
            log.append(chunk.data.decode(errors="replace") + "\n" * (chunk.stream == "notice"))
            show(log[-1], end="")
        status = await job.wait_status()
    except asyncio.CancelledError:
        with suppress(SandfleetError):
            await job.cancel()
        raise
    if not status.built:
        end = [*"".join(log).splitlines()[-_LINES_SHOWN:], status.reason or status.state]
        raise HostError("\n".join([f"could not build a template from {source}:", *end]))
    return status.built
