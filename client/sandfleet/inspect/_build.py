"""A task's Dockerfile or image as a template, named after what goes into it, and so built only once."""

import asyncio
import hashlib
import os
import re
import sys
import tempfile
from collections import deque
from contextlib import suppress
from pathlib import Path

from ..errors import HostError
from ..models.local.embedded import SANDFLEET
from ..models.local.textfile import read_text
from ..models.templates import TemplateList
from ..transport.session import ApiSession
from ._config import SandfleetConfig

_LINES_SHOWN = 20


async def template_for(session: ApiSession, config: SandfleetConfig) -> str:
    """Return NAME@VERSION."""
    listed = TemplateList(templates=await session.whole("/v1/templates", "templates")).templates
    current = {each.name: f"{each.name}@{each.version}" for each in listed}
    if config.image in current:
        return current[config.image]
    text = read_text(config.dockerfile) if config.dockerfile else f"FROM {config.image}\n"
    context = config.context or (config.dockerfile and config.dockerfile.parent)
    name = f"inspect-{await asyncio.to_thread(fingerprint, text, context, current)}"
    if name in current:
        return current[name]
    if config.dockerfile:
        return await _build(name, config.dockerfile, str(config.dockerfile), context)
    with tempfile.TemporaryDirectory(prefix="sandfleet-image-") as folder:
        (dockerfile := Path(folder) / "Dockerfile").write_text(text)
        return await _build(name, dockerfile, str(config.image), None)


def fingerprint(dockerfile: str, context: Path | None, templates: dict[str, str]) -> str:
    """Covers the templates that it may start from, and the context if it may be read."""
    lines = re.findall(r"^\s*(?:FROM|ARG|COPY)\s.*", dockerfile, re.MULTILINE | re.IGNORECASE)
    words = set(re.findall(r"[\w.-]+", " ".join(lines)))
    digest = hashlib.sha256(
        repr((dockerfile, sorted(templates[w] for w in words & templates.keys()))).encode()
    )
    if context and re.search(r"^\s*(COPY|ADD)\s", dockerfile, re.MULTILINE | re.IGNORECASE):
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


async def _build(name: str, dockerfile: Path, source: str, context: Path | None) -> str:
    """Through the command line: the SDK imports neither the Dockerfile parser nor the image tools."""
    print(f"Building the template {name} from {source}", file=sys.stderr)
    argv = ["template", "build", name, "-f", str(dockerfile), *([str(context.absolute())] if context else [])]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *SANDFLEET, *argv, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
    )
    assert process.stdout
    assert process.stderr
    log = deque[bytes](maxlen=_LINES_SHOWN)
    try:
        while chunk := await process.stderr.read(4096):
            log.append(chunk)
            print(chunk.decode(errors="replace"), end="", file=sys.stderr)
        version = await process.stdout.read()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            process.terminate()  # which cancels the build
        await process.communicate()
        raise
    if await process.wait():
        end = "\n".join(b"".join(log).decode(errors="replace").splitlines()[-_LINES_SHOWN:])
        raise HostError(f"could not build a template from {source}:\n{end}")
    return version.decode().strip()
