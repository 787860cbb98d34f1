"""A Compose file's one service as the fields of a sandbox. What a VM cannot honour is refused by name."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeBuild, ComposeService
from pydantic import ValidationError

from ..errors import InvalidRequest
from ..models.local.env_file import read_env_file
from ..models.validation import describe

_EXTENSION = "x-sandfleet"
_TRANSLATED = {
    *("image", "build", "command", "entrypoint", "working_dir", "user", "environment", "env_file"),
    *("cpus", "mem_limit", "pids_limit", "deploy", "network_mode"),
}
# These look after a container, or grant what root in a VM has anyway.
_NEEDLESS = {
    *("init", "tty", "stdin_open", "restart", "stop_grace_period", "pull_policy", "mem_reservation"),
    *("expose", "privileged", "cap_add"),
}
_ONLY_WAITS = re.compile(r"((/usr)?/bin/)?(tail -f /dev/null|sleep inf(inity)?|(ba)?sh)|")


def translate(document: dict[str, Any], folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the service's name, and the fields."""
    services = document.get("services")
    if not isinstance(services, dict) or not services:
        raise InvalidRequest("has no `services`")
    if len(services) > 1:
        raise InvalidRequest(
            f"has {len(services)} services ({', '.join(services):.200}), and Sandfleet gives a sample "
            "one VM; run them in one template (see `sandfleet template build --start`)"
        )
    ((name, given),) = services.items()
    own = document.get(_EXTENSION) or {}
    if not isinstance(given, dict) or not isinstance(own, dict):
        raise InvalidRequest(f"the service and `{_EXTENSION}` must each hold fields")
    if _EXTENSION in given:
        raise InvalidRequest(f"`{_EXTENSION}` belongs at the top level, beside `services`")
    service = _service(given)
    if service.network_mode != "none" and "network" not in own:
        raise InvalidRequest(
            "Docker would give this service the whole internet; write `network_mode: none`, or say what it "
            f"may reach at the top level, as in `{_EXTENSION}: {{network: {{allow: ['*']}}}}`"
        )
    fields = {"cwd": service.working_dir, "user": service.user, "env": _environment(service, folder)}
    source = {} if own.keys() & {"template", "from", "image", "dockerfile"} else _source(service)
    return name, fields | source | _shape(service) | own


def _service(given: dict[str, Any]) -> ComposeService:
    if given.get("platform") == "linux/amd64":
        given = {key: value for key, value in given.items() if key != "platform"}
    used = {key: value for key, value in given.items() if key not in _NEEDLESS and not key.startswith("x-")}
    if refused := sorted(used.keys() - _TRANSLATED):
        raise InvalidRequest(f"Sandfleet does not support a service's {', '.join(map(repr, refused)):.200}")
    try:
        service = ComposeService.model_validate({key: _literal(key, value) for key, value in used.items()})
    except ValidationError as error:
        raise InvalidRequest(describe(error.errors())) from None
    parts = [part for part in (service.entrypoint, service.command) if part]
    command = " ".join(part if isinstance(part, str) else shlex.join(part) for part in parts)
    if not _ONLY_WAITS.fullmatch(command):
        raise InvalidRequest(
            f"Sandfleet does not run a service's command ({command:.100}); "
            "start it in the sample's `setup`, or with `sandfleet template build --start`"
        )
    return service


def _literal(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _literal(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_literal(key, item) for item in value]
    if isinstance(value, str) and re.search(r"\$[{A-Za-z_]", value.replace("$$", "")):
        raise InvalidRequest(f"`{key}` has a $VARIABLE, which Sandfleet does not fill in; $$ is a plain $")
    return value.replace("$$", "$") if isinstance(value, str) else value


def _source(service: ComposeService) -> dict[str, Any]:
    if not service.build:
        return {"image": service.image}
    build = ComposeBuild(context=service.build) if isinstance(service.build, str) else service.build
    context = build.context or "."
    return {"context": context, "dockerfile": os.path.join(context, build.dockerfile or "Dockerfile")}


def _environment(service: ComposeService, folder: Path) -> dict[str, str]:
    files = [service.env_file] if isinstance(service.env_file, str) else service.env_file or []
    env = {name: value for file in files for name, value in read_env_file(folder / file).items()}
    given = service.environment or {}
    if isinstance(given, list):
        given = {name: value if sign else None for name, sign, value in (x.partition("=") for x in given)}
    for name, value in given.items():
        if value is not None or name in os.environ:
            env[name] = os.environ[name] if value is None else value
    return env


def _shape(service: ComposeService) -> dict[str, Any]:
    resources = service.deploy and service.deploy.resources
    if resources and resources.reservations and resources.reservations.devices:
        raise InvalidRequest("Sandfleet gives a VM no devices, such as a GPU")
    limits = resources.limits if resources else None
    cpus = service.cpus or (limits and limits.cpus)
    memory = service.mem_limit or (limits.memory if limits else None)
    try:
        whole_cpus = math.ceil(float(str(cpus))) if cpus else None
    except (ValueError, OverflowError):
        raise InvalidRequest(f"cpus: {cpus!r:.70} is not a number") from None
    return {
        "cpus": whole_cpus,
        "memory": f"{memory}B" if memory and memory.isdecimal() else memory,
        "pids": 4_194_304 if str(service.pids_limit) == "-1" else service.pids_limit,
    }
