"""Turn a Dockerfile or a container image into a build request, and upload what it reads."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from ..keywords import Pathlike
from ..models.dockerfile.plan import parse
from ..models.local.textfile import read_text
from ..models.templates import BuildRequest, Recipe
from ..models.validation import suggest
from ..transport.session import ApiSession
from .build_context import pack_context
from .image_names import TemplateNames, as_template, to_pull
from .images import packed
from .packing import LocalInput
from .uploads import upload


class BuildSubmission:
    """One build on its way to the queue. Its request is checked before minutes are spent on uploads."""

    def __init__(
        self, session: ApiSession, route: str, options: Mapping[str, Any], known: frozenset[str]
    ) -> None:
        if unknown := sorted(options.keys() - known):
            raise InvalidRequest(f"unknown field {unknown[0]!r:.70}; {suggest(unknown[0], known)}")
        self._session, self._route = session, route
        self._options = {name: value for name, value in options.items() if value is not None}
        self._progress = self._options.pop("on_progress", lambda line: None)
        self._on_uploaded = self._options.pop("on_uploaded", lambda: None)

    async def from_image(self, source: Pathlike, image: str | None) -> str:
        """Return the id of the build's job."""
        source = os.fspath(source)
        name = Path(source).name if os.path.exists(source) else source
        label = "image:" + re.sub(r"[^\w.:/@-]", "_", name)[:500]
        self._request(text := f"FROM {label}\n")
        return await self._queue(text, images={label: await self._upload_image(source, image)})

    async def from_dockerfile(self, fleet: TemplateNames) -> str:
        """Return the id of the build's job."""
        dockerfile, context, base, run = (
            self._options.pop(name, "") for name in ("dockerfile", "context", "base", "run")
        )
        if (base or run) and (dockerfile or context or not base):
            raise InvalidRequest("give either a Dockerfile, or a `base` with any number of commands to `run`")
        file = None if base else Path(dockerfile or Path(context, "Dockerfile"))
        commands = [run] if run and isinstance(run, str) else run
        steps = "".join(f"RUN {json.dumps(['/bin/sh', '-c', command])}\n" for command in commands)
        text = read_text(file) if file else f"FROM {base}\n{steps}"
        recipe = self._request(text).recipe
        try:
            plan = parse(text, recipe.args, recipe.target)
        except InvalidRequest as error:
            raise InvalidRequest(f"{file}: {error}" if file else str(error)) from None
        if not file:
            return await self._queue(f"FROM {await as_template(fleet, base)}\n{steps}")
        tar = await self._upload_context(Path(context or file.parent), file) if plan.reads_context else None
        pulled = await to_pull(fleet, plan.outside)
        images = {name: await self._upload_image(f"docker://{name}", None) for name in pulled}
        return await self._queue(text, context=tar, images=images)

    def _request(self, dockerfile: str, **uploads: Any) -> BuildRequest:
        """Callers give all options side by side, and the request has some of them in its recipe."""
        given = dict(self._options)
        if given.get("network") == "none":
            given["network"] = {}
        recipe = {name: given.pop(name) for name in Recipe.names() if name in given}
        return BuildRequest.parse({**given, "recipe": {**recipe, **uploads, "dockerfile": dockerfile}})

    async def _queue(self, dockerfile: str, **uploads: Any) -> str:
        request = self._request(dockerfile, **uploads)
        self._on_uploaded()
        return await self._session.submit(self._route, request)

    async def _upload_context(self, folder: Path, dockerfile: Path) -> dict[str, str]:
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
