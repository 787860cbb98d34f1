"""A task's Dockerfile or image as a template, named after what goes into it, and so built only once."""

import asyncio
import hashlib
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from .. import AsyncClient, HostError, InvalidRequest, SandfleetError
from ..models.dockerfile.plan import parse
from ..models.local.textfile import read_text
from ..models.templates import Recipe
from ._config import SandfleetConfig

_LINES_SHOWN = 20


async def template_for(fleet: AsyncClient, config: SandfleetConfig) -> str:
    """Return NAME@VERSION."""
    if config.image and (aliases := await fleet.template_aliases(config.image)):
        return aliases[0].require()
    current = {each.name: f"{each.name}@{each.version}" for each in await fleet.templates()}
    if config.image in current:
        return current[config.image]
    text = read_text(config.dockerfile) if config.dockerfile else f"FROM {config.image}\n"
    context = config.context or (config.dockerfile and config.dockerfile.parent)
    aliased = await _aliased_versions(fleet, text)
    name = f"inspect-{await asyncio.to_thread(fingerprint, text, context, current, aliased)}"
    if name in current:
        return current[name]
    if config.dockerfile:
        return await _build(fleet, name, config.dockerfile, str(config.dockerfile), context)
    with tempfile.TemporaryDirectory(prefix="sandfleet-image-") as folder:
        (dockerfile := Path(folder) / "Dockerfile").write_text(text)
        return await _build(fleet, name, dockerfile, str(config.image), None)


async def _aliased_versions(fleet: AsyncClient, dockerfile: str) -> list[str]:
    try:
        names = parse(Recipe.parse({"dockerfile": dockerfile})).outside
    except InvalidRequest:  # the build reports it, with the file's name
        return []
    return [f"{name}={alias.require()}" for name in names for alias in await fleet.template_aliases(name)]


def fingerprint(
    dockerfile: str, context: Path | None, templates: dict[str, str], aliased: Sequence[str] = ()
) -> str:
    """Covers the templates that it may start from, and the context if it may be read."""
    lines = re.findall(r"^\s*(?:FROM|ARG|COPY)\s.*|--mount=\S*", dockerfile, re.MULTILINE | re.IGNORECASE)
    words = set(re.findall(r"[\w.-]+", " ".join(lines)))
    digest = hashlib.sha256(
        repr((dockerfile, sorted(templates[w] for w in words & templates.keys()), *aliased)).encode()
    )
    if context and re.search(
        r"^\s*(ONBUILD\s+)?(COPY|ADD)\s|--mount=", dockerfile, re.MULTILINE | re.IGNORECASE
    ):
        for folder, folders, files in os.walk(context):
            # What each evaluation leaves beside its task must not make the next one build again.
            folders[:] = sorted(set(folders) - {"__pycache__"})
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for path in (Path(folder, name) for name in sorted(files + links) if not name.endswith(".eval")):
                digest.update(repr((str(path.relative_to(context)), _content(path))).encode())
    return digest.hexdigest()[:16]


def _content(path: Path) -> object:
    with suppress(OSError):  # the build reports it, unless .dockerignore leaves the file out
        if path.is_symlink():
            return os.readlink(path)
        if path.is_file():
            with path.open("rb") as file:
                return os.access(path, os.X_OK), hashlib.file_digest(file, "sha256").digest()
    return None


async def _build(fleet: AsyncClient, name: str, dockerfile: Path, source: str, context: Path | None) -> str:
    show, log = partial(print, file=sys.stderr), deque[str](maxlen=_LINES_SHOWN)
    show(f"Building the template {name} from {source}")
    job = await fleet.build_template(name, dockerfile=dockerfile, context=context, on_progress=show)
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
