"""Turn a Dockerfile or a container image into a build request, and upload what it reads."""

import json
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InvalidRequest
from ..keywords import BuildOptions, Pathlike
from ..models.dockerfile.plan import parse
from ..models.local.textfile import read_text
from ..models.templates import BuildRequest, Recipe, TemplateVersion
from ..models.validation import suggest
from ..transport.session import ApiSession
from .build_context import pack_context
from .images import packed
from .packing import LocalInput
from .uploads import upload


class BuildSource(NamedTuple):
    """A Dockerfile's text. One that was made from a base and commands has no `file` and no `context`."""

    text: str
    file: Path | None = None
    context: Path | None = None


def read_source(
    dockerfile: Pathlike | None, context: Pathlike | None, base: str | None, run: str | Sequence[str]
) -> BuildSource:
    if (base or run) and (dockerfile or context or not base):
        raise InvalidRequest("give either a Dockerfile, or a `base` with any number of commands to `run`")
    if base:
        steps = [
            f"RUN {json.dumps(['/bin/sh', '-c', each])}\n"
            for each in ([run] if isinstance(run, str) else run)
        ]
        return BuildSource("".join([f"FROM {base}\n", *steps]))
    file = Path(dockerfile or Path(context or "", "Dockerfile"))
    return BuildSource(read_text(file), file, Path(context or file.parent))


def _request(dockerfile: str, options: Mapping[str, Any], **uploads: Any) -> BuildRequest:
    """Callers give all options side by side, and the request has some of them in its recipe."""
    known = BuildOptions.__optional_keys__
    if unknown := sorted(options.keys() - known):
        raise InvalidRequest(f"unknown field {unknown[0]!r:.70}; {suggest(unknown[0], known)}")
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("network") == "none":
        given["network"] = {}
    recipe = {name: given.pop(name) for name in Recipe.names() if name in given}
    return BuildRequest.parse({**given, "recipe": {**recipe, **uploads, "dockerfile": dockerfile}})


class BuildUploader:
    """Each request is checked first, before minutes are spent on uploads."""

    def __init__(self, session: ApiSession, on_progress: Callable[[str], object] | None) -> None:
        self._session, self._progress = session, on_progress or (lambda line: None)

    async def for_import(
        self, source: Pathlike, image: str | None, options: Mapping[str, Any]
    ) -> BuildRequest:
        source = os.fspath(source)
        name = Path(source).name if os.path.exists(source) else source
        label = "image:" + re.sub(r"[^\w.:/@-]", "_", name)[:500]
        _request(text := f"FROM {label}\n", options)
        return _request(text, options, images={label: await self._upload_image(source, image)})

    async def for_build(
        self,
        source: BuildSource,
        options: Mapping[str, Any],
        list_templates: Callable[[], Awaitable[list[TemplateVersion]]],
    ) -> BuildRequest:
        recipe = _request(source.text, options).recipe
        try:
            plan = parse(source.text, recipe.args, recipe.target)
        except InvalidRequest as error:
            raise InvalidRequest(f"{source.file}: {error}" if source.file else str(error)) from None
        if not source.context:  # a `base` is always a template
            return _request(source.text, options)
        context = await self._upload_context(source.context, source.file) if plan.reads_context else None
        # A name in FROM is a template if there is one, and else an image in a registry.
        templates = {each.name for each in await list_templates()}
        pulled = [name for name in plan.outside if re.sub(r"@\d+$", "", name) not in templates]
        images = {name: await self._upload_image(f"docker://{name}", None) for name in pulled}
        return _request(source.text, options, context=context, images=images)

    async def _upload_context(self, folder: Path, dockerfile: Path | None) -> dict[str, str]:
        with tempfile.TemporaryDirectory(prefix="sandfleet-context-") as scratch:
            tar = Path(scratch, "context.tar")
            await self._session.transport.blocking(partial(pack_context, folder, dockerfile, tar))
            return {"source": await upload(self._session, LocalInput(f"the context {folder}", tar, {}))}

    async def _upload_image(self, source: str, image: str | None) -> dict[str, str | None]:
        with ExitStack() as stack:
            packing = packed(source, image=image, progress=self._progress)
            file = await self._session.transport.blocking(lambda: stack.enter_context(packing))
            self._progress(f"Uploading {source.removeprefix('docker://')}")
            return {"source": await upload(self._session, LocalInput(source, file, {})), "image": image}
