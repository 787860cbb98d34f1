"""From a caller's keywords to a build's request, and the check of a build that needs no fleet."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from ...errors import InvalidRequest
from ...keywords import BuildOptions
from ...models.dockerfile.plan import BuildPlan, examine
from ...models.local.textfile import read_text
from ...models.spec.validation import suggest
from ...models.templates import BuildCheck, BuildProblem, BuildRequest, Recipe
from .context import BuildContext

_LOCAL = ("dockerfile", "context", "base", "run", "compose", "env", "on_progress", "on_uploaded")


def given_options(options: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - known):
        raise InvalidRequest(f"unknown field {unknown[0]!r:.70}; {suggest(unknown[0], known)}")
    return {name: value for name, value in options.items() if value is not None}


def build_request(options: Mapping[str, Any], dockerfile: str, **more: Any) -> BuildRequest:
    """Callers give all options side by side, and the request has some of them in its recipe."""
    given = {name: value for name, value in options.items() if name not in _LOCAL}
    if given.get("network") == "none":
        given["network"] = {}
    if not isinstance(secrets := given.get("secrets", {}), Mapping):
        given["secrets"] = {name: name for name in ([secrets] if isinstance(secrets, str) else secrets)}
    recipe = {name: given.pop(name) for name in Recipe.names() if name in given}
    return BuildRequest.parse({**given, "recipe": {**recipe, **more, "dockerfile": dockerfile}})


@dataclass(frozen=True)
class DockerfileSource:
    text: str
    file: Path | None  # None where the text is made from `base` and `run`
    folder: Path | None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "DockerfileSource":
        dockerfile, context, base, run = (options.get(name, "") for name in _LOCAL[:4])
        if options.get("env"):
            raise InvalidRequest("`env` is for the variables of a Compose file; a Dockerfile takes `args`")
        if (base or run) and (dockerfile or context or not base):
            raise InvalidRequest("give either a Dockerfile, or a `base` with any number of commands to `run`")
        if base:
            commands = [run] if run and isinstance(run, str) else run
            steps = "".join(f"RUN {json.dumps(['/bin/sh', '-c', command])}\n" for command in commands)
            return cls(f"FROM {base}\n{steps}", None, None)
        file = Path(dockerfile or Path(context, "Dockerfile"))
        return cls(read_text(file, keep_line_endings=True), file, Path(context or file.parent))

    def context(self, plan: BuildPlan) -> BuildContext | None:
        return BuildContext(self.folder, self.file) if self.folder and plan.context_paths else None

    def missing_sources(self, plan: BuildPlan) -> list[BuildProblem]:
        return context.missing_sources(plan) if (context := self.context(plan)) else []


def check_build(**options: Unpack[BuildOptions]) -> BuildCheck:
    """Report all that `build_template` would refuse in a Dockerfile, with no fleet and no registry.

    The images that it names are not read, so their ONBUILD instructions and their files are not checked.
    """
    given = given_options(options, BuildOptions.__optional_keys__)
    if "compose" in given:
        raise InvalidRequest("Compose reads its files in a VM, so call a client's `check_compose`")
    source = DockerfileSource.read(given)
    plan = examine(build_request(given, source.text).recipe)
    return BuildCheck(
        accepted=not plan.refusals,
        refusals=plan.refusals,
        missing_files=source.missing_sources(plan),
        images=plan.outside,
        hosts=sorted({each.host for each in plan.remote_sources}),
    )
