"""The sandbox that a sample gets, and the environments in it. What it needs is built on the way."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from .. import AsyncClient, InvalidRequest
from ..adapters.builds import TaskBuilder
from ..adapters.network import build_network, eval_network
from ..models.compose.project import ComposeProject, unescaped
from ..models.compose.refusals import missing_secrets
from ..models.dockerfile.plan import refuse
from ..models.local.textfile import read_text
from ._config import SOURCES, SandboxDescription, SandfleetConfig, config_in
from ._guest import Place

_EXTENSION = "x-sandfleet"
_METADATA = "SAMPLE_METADATA_"
_USUAL_DISK = 8192  # MiB, of a build


class SamplePlan(NamedTuple):
    fields: dict[str, Any]  # of its sandbox
    places: dict[str, Place]  # by the names of its environments, with the default one first


def reads_metadata(described: SandboxDescription) -> bool:
    return _METADATA in _compose_text(described)


def metadata_variables(described: SandboxDescription, metadata: dict[str, str]) -> dict[str, str]:
    """As Inspect's Docker provider names and chooses them."""
    text = _compose_text(described)
    named = {_METADATA + key.replace(" ", "_").upper(): value for key, value in metadata.items()}
    return {name: str(value) for name, value in named.items() if name in text}


def _compose_text(described: SandboxDescription) -> str:
    return read_text(file) if (file := described.config.compose) else ""


async def plan_sample(fleet: AsyncClient, described: SandboxDescription, env: dict[str, str]) -> SamplePlan:
    if not (compose := described.compose):
        return SamplePlan(await _plain_fields(fleet, described), {"default": Place()})
    file, context = described.config.compose or Path("ComposeConfig"), described.config.context
    found = await fleet.check_compose(compose, context=context, env=env)
    refuse([*found.refusals, *found.missing_files], str(file))
    project, own = ComposeProject.parse(found.project), unescaped(found.project.get(_EXTENSION) or {})
    given = config_in(own, file).model_dump() | described.config.model_dump(exclude={"compose", "context"})
    try:
        name, config = default_service(project), _sandbox_config(project, given)
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}") from None
    if config.model_fields_set & SOURCES:
        return SamplePlan(await _plain_fields(fleet, SandboxDescription(config)), {name: Place()})
    refuse(missing_secrets(project, config.build_secrets, "write `build_secrets: {{{id}: NAME}}`"), str(file))
    chosen = _build_size(project, config) | (
        {"secrets": config.build_secrets} if config.build_secrets else {}
    )
    options = {"compose": compose, "context": context, "env": env, "network": build_network(), **chosen}
    fields = SandboxDescription(config).sandbox_fields()
    fields["template"] = await _builder(fleet).stack(found, str(file), variant=chosen, **options)
    first = Place(name, fields.pop("cwd", ""), fields.pop("user", None))
    others = [each for each, service in project.services.items() if service.replicas and each != name]
    return SamplePlan(fields, {name: first} | {each: Place(each) for each in others})


def _build_size(project: ComposeProject, config: SandfleetConfig) -> dict[str, Any]:
    """The build starts the stack, so it needs what its samples ask for. Its steps keep their usual room."""
    needs, given = project.size, config.model_dump(include={"cpus", "memory", "disk"})
    usual = {"cpus": needs.cpus, "memory": needs.memory, "disk": _USUAL_DISK}
    size = {name: value for name, value in given.items() if value > usual[name]}
    # A build would ask for the sum of the services' limits, even where no worker has that much.
    if given.get("memory", needs.least_memory) < needs.least_memory:
        size["memory"] = given["memory"]
    return size


def _builder(fleet: AsyncClient) -> TaskBuilder:
    return TaskBuilder(fleet, "inspect", lambda text: print(text, end="", file=sys.stderr))


async def template_for(fleet: AsyncClient, config: SandfleetConfig) -> str:
    if file := config.dockerfile:
        return await _builder(fleet).dockerfile(file, config.context or file.parent)
    return await _builder(fleet).image(str(config.image))


async def _plain_fields(fleet: AsyncClient, described: SandboxDescription) -> dict[str, Any]:
    if described.config.build_secrets:
        raise InvalidRequest("`build_secrets` is only for the builds of a Compose file's services")
    fields = described.sandbox_fields()
    if described.config.dockerfile or described.config.image:
        fields["template"] = await template_for(fleet, described.config)
    elif template := fields.get("template"):
        await fleet.template(template)
    else:
        await fleet.ping()
    return fields


def default_service(project: ComposeProject) -> str:
    marked = [name for name, service in project.services.items() if service.get("x-default")]
    if marked or len(project.services) == 1:
        return (marked or list(project.services))[-1]
    if "default" not in project.services:
        raise InvalidRequest("name one of its services `default`, or give one `x-default: true`")
    return "default"


def _sandbox_config(project: ComposeProject, given: dict[str, Any]) -> SandfleetConfig:
    """`given` are the sandbox's fields from the file's extension and from the task."""
    if any(service.get(_EXTENSION) for service in project.services.values()):
        raise InvalidRequest(f"`{_EXTENSION}` belongs at the top level, beside `services`")
    if project.expects_internet and "network" not in given:
        given = given | {"network": eval_network(f"write a `network` under `{_EXTENSION}`")}
    config = SandfleetConfig.parse(given)
    return SandfleetConfig.parse(_as_fields(project) | given) if config.model_fields_set & SOURCES else config


def _as_fields(project: ComposeProject) -> dict[str, Any]:
    """For a file whose extension names what the VM runs, in place of a container."""
    service, *others = project.services.values()
    if others or service.volumes:
        raise InvalidRequest(f"`{_EXTENSION}` names what the VM runs, so it has one service and no `volumes`")
    env = {name: value for name, value in (service.get("environment") or {}).items() if value is not None}
    size = {"cpus": project.size.cpus if service.cpu_limit else None, "memory": service.memory_limit or None}
    return {"cwd": service.get("working_dir"), "user": service.get("user"), "env": env, **size}
