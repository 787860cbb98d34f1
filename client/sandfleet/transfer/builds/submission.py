"""Turn a Dockerfile, a Compose file or a container image into a build request, and upload what it reads."""

import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import InvalidRequest
from ...keywords import Pathlike
from ...models.compose.refusals import missing_secrets
from ...models.dockerfile.plan import BuildPlan, examine, refuse
from ...models.results import Result
from ...models.templates import BuildProblem, ComposeCheck
from ...transport.session import ApiSession
from ..packing import LocalInput
from ..uploads import upload
from .compose.config import print_config
from .compose.source import ComposeSource
from .compose.stack import LocalStack
from .context import BuildContext
from .image_names import TemplateNames, as_template, template_onbuild, to_pull
from .images import onbuild_of, packed
from .options import DockerfileSource, build_request, given_options

_Run = Callable[..., Awaitable[Result]]


class BuildSubmission:
    """One build on its way to the queue. Its request is checked before minutes are spent on uploads."""

    def __init__(
        self, session: ApiSession, route: str, options: Mapping[str, Any], known: frozenset[str]
    ) -> None:
        self._session, self._route, self._options = session, route, given_options(options, known)
        self._progress = self._options.get("on_progress", lambda line: None)
        self._images: dict[str, dict[str, str | None]] = {}
        self._onbuild: dict[str, list[str]] = {}

    async def from_image(self, source: Pathlike, image: str | None) -> str:
        """Return the id of the build's job."""
        source = os.fspath(source)
        name = Path(source).name if os.path.exists(source) else source
        label = "image:" + re.sub(r"[^\w.:/@-]", "_", name)[:500]
        build_request(self._options, text := f"FROM {label}\n")
        with ExitStack() as stack:
            await self._upload_image(label, source, await self._pack_image(source, image, stack), image)
        return await self._queue(text, keep_onbuild=True)

    async def from_dockerfile(self, fleet: TemplateNames) -> str:
        """Return the id of the build's job."""
        source = DockerfileSource.read(self._options)
        plan = await self._checked_plan(source)
        if base := self._options.get("base"):
            source = DockerfileSource.read(self._options | {"base": await as_template(fleet, base)})
            plan = await self._checked_plan(source)
        seen: set[str] = set()
        # A base's ONBUILD instructions may name further images, and may read the context.
        while names := [name for name in plan.outside if name not in seen]:
            await self._provide(fleet, names, await to_pull(fleet, names) if source.file else [])
            seen.update(names)
            plan = await self._checked_plan(source) if self._onbuild else plan
        context = source.context(plan)
        uploaded = context and await self._upload_context(context, plan.context_paths)
        return await self._queue(source.text, context=uploaded)

    async def from_compose(self, fleet: TemplateNames, run: _Run) -> str:
        """Return the id of the build's job."""
        request = build_request(self._options, text := f"FROM {await as_template(fleet, 'docker')}\n")
        blocking, source, seen = self._session.transport.blocking, self._compose_source(), set[str]()
        try:
            stack = await self._read_stack(source, run)
        except InvalidRequest as error:
            raise InvalidRequest(f"{source.name}: {error}") from None
        lacking = missing_secrets(stack.project, request.secrets)
        while True:
            found = await blocking(partial(stack.check, self._onbuild))
            refuse([*found.refusals, *found.missing_files, *lacking], source.name)
            if not (names := [name for name in found.images if name not in seen]):
                break
            refuse(stack.never_pulled(pulled := await to_pull(fleet, names)), source.name)
            await self._provide(fleet, names, pulled)
            seen.update(names)
        builds: dict[str, Any] = {}
        for image in (each for each in stack.images(self._onbuild) if each.is_built):
            dockerfile = stack.dockerfiles[service := image.services[0]]
            context = dockerfile.context(image.plan)
            uploaded = context and await self._upload_context(context, image.plan.context_paths)
            builds[service] = {"dockerfile": dockerfile.text, "context": uploaded}
        pack = partial(source.folder.pack, stack.copied)
        files = await self._upload_tar(pack, f"what {source.name} mounts") if stack.copied else None
        return await self._queue(text, compose={"project": stack.document, "builds": builds, "files": files})

    async def check_compose(self, run: _Run) -> ComposeCheck:
        source = self._compose_source()
        try:
            stack = await self._read_stack(source, run)
            return await self._session.transport.blocking(partial(stack.check, {}))
        except InvalidRequest as error:
            refusals = [BuildProblem(message=str(error))]
            return ComposeCheck(accepted=False, refusals=refusals, missing_files=[], images=[], hosts=[])

    def _compose_source(self) -> ComposeSource:
        options = self._options
        if other := [name for name in ("dockerfile", "base", "run", "args", "target") if options.get(name)]:
            raise InvalidRequest(f"`{other[0]}` does not go with `compose`; write it in the Compose file")
        return ComposeSource(options["compose"], options.get("context"), options.get("env", {}))

    async def _read_stack(self, source: ComposeSource, run: _Run) -> LocalStack:
        blocking = self._session.transport.blocking
        run = partial(run, priority=self._options.get("priority"))
        return await blocking(
            partial(LocalStack, source, await print_config(source, run, blocking, self._progress))
        )

    async def _provide(self, fleet: TemplateNames, names: Sequence[str], pulled: Sequence[str]) -> None:
        for name in names:
            if name in pulled:
                await self._pull(name)
            else:
                self._note_onbuild(name, await template_onbuild(fleet, name))

    async def _checked_plan(self, source: DockerfileSource) -> BuildPlan:
        plan = examine(build_request(self._options, source.text, onbuild=self._onbuild).recipe)
        missing = await self._session.transport.blocking(partial(source.missing_sources, plan))
        refuse([*plan.refusals, *missing], str(source.file or ""))
        return plan

    def _note_onbuild(self, name: str, instructions: Sequence[str]) -> None:
        if instructions:
            self._onbuild[name] = list(instructions)

    async def _pull(self, name: str) -> None:
        with ExitStack() as stack:
            file = await self._pack_image(f"docker://{name}", None, stack)
            self._note_onbuild(name, await self._session.transport.blocking(partial(onbuild_of, file)))
            await self._upload_image(name, f"docker://{name}", file, None)

    async def _queue(self, dockerfile: str, **more: Any) -> str:
        request = build_request(self._options, dockerfile, images=self._images, onbuild=self._onbuild, **more)
        self._options.get("on_uploaded", lambda: None)()
        return await self._session.submit(self._route, request)

    async def _upload_context(self, context: BuildContext, sources: Sequence[str]) -> dict[str, str]:
        return await self._upload_tar(partial(context.pack, sources=sources), f"the context {context.folder}")

    async def _upload_tar(self, pack: Callable[[Path], None], what: str) -> dict[str, str]:
        with tempfile.TemporaryDirectory(prefix="sandfleet-context-") as scratch:
            await self._session.transport.blocking(partial(pack, tar := Path(scratch, "context.tar")))
            return {"source": await upload(self._session, LocalInput(what, tar, {}))}

    async def _pack_image(self, source: str, image: str | None, stack: ExitStack) -> Path:
        packing = packed(source, image=image, progress=self._progress)
        return await self._session.transport.blocking(lambda: stack.enter_context(packing))

    async def _upload_image(self, name: str, source: str, file: Path, image: str | None) -> None:
        self._progress(f"Uploading {source.removeprefix('docker://')}")
        uploaded = await upload(self._session, LocalInput(source, file, {}))
        self._images[name] = {"source": uploaded, "image": image}
