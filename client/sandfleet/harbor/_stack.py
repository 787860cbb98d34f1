"""A task's Compose files as a stack.

Its template has the images and no containers, and each trial starts its own. So the services have the
trial's network while they start, as under Docker, and their variables are in no template.
"""

import asyncio
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from .. import AsyncSandbox, ComposeCheck, HostError, InvalidRequest
from ..adapters.builds import TaskBuilder
from ..models.compose.project import ComposeProject, escaped
from ..models.dockerfile.plan import refuse
from ..models.local.textfile import read_text
from ._task import KEEP_ALIVE, MAIN, TaskDefinition, TaskPlan

_PROJECT = "environment"
_NOT_STARTED = "{scale: 0, deploy: {replicas: 0}, environment: !reset null, env_file: !reset null}"
_UP = 'docker compose --ansi never --file "$COMPOSE_FILE" --file - up --detach --wait --no-build --pull never'
_LOGS = "docker compose --ansi never logs --tail 30"
# Older tasks share Harbor's log folders between services by these variables.
_LOG_FOLDERS = {
    "VERIFIER_LOGS": "/logs/verifier",
    "AGENT_LOGS": "/logs/agent",
    "ARTIFACTS": "/logs/artifacts",
}


async def plan_stack(builder: TaskBuilder, task: TaskDefinition) -> TaskPlan:
    source, env = str(next(iter(task.compose_files), task.folder)), _variables(task)
    texts = [read_text(file) for file in task.compose_files]
    texts.insert(0, yaml.safe_dump({"services": {MAIN: _main_service(task, "".join(texts))}}))
    with tempfile.TemporaryDirectory(prefix="sandfleet-harbor-", ignore_cleanup_errors=True) as scratch:
        # Compose merges only files, and a stack reads none outside its project's folder.
        context = Path(scratch).resolve()
        await asyncio.to_thread(_copy, task.folder, context / _PROJECT)
        found = await builder.fleet.check_compose(_merged(context, texts), context=context, env=env)
        refuse([*found.refusals, *found.missing_files], source)
        services, size = _started(found, task), task.size | {"cpus": found.cpus, "memory": found.memory}
        stopped = "".join(f"  {json.dumps(name)}: {_NOT_STARTED}\n" for name in services)
        options = {"compose": _merged(context, [*texts, f"services:\n{stopped}"]), "context": context}
        options |= task.build_options | size | {"env": env}
        return TaskPlan(await builder.stack(_without_variables(found), source, **options), size, services)


async def start_stack(box: AsyncSandbox, services: dict[str, Any]) -> None:
    """Return once all are running or healthy."""
    end = await box.exec(_UP, stdin=json.dumps({"services": services}, ensure_ascii=False))
    if end.exit_code:
        said = [(await box.exec(_LOGS)).stdout[-6000:], end.stderr[-1000:]]
        raise HostError("the task's services did not come up:\n" + b"".join(said).decode(errors="replace"))


def _main_service(task: TaskDefinition, compose_text: str) -> dict[str, Any]:
    """What Harbor puts beneath the task's own files."""
    service: dict[str, Any] = {"command": list(KEEP_ALIVE)}
    if task.image:
        service["image"] = task.image
    elif task.dockerfile.exists():
        service["build"] = {"context": "."}
    if task.cpus:
        service["cpus"] = task.cpus
    if task.memory:
        service["mem_limit"] = f"{task.memory}M"
    shared = [path for name, path in _LOG_FOLDERS.items() if f"HOST_{name}_PATH" in compose_text]
    return service | {"volumes": [f"..{path}:{path}" for path in shared]}


def _variables(task: TaskDefinition) -> dict[str, str]:
    """Those that a task's files may use."""
    return {
        **task.variables,
        **{f"ENV_{name}_PATH": path for name, path in _LOG_FOLDERS.items()},
        **{f"HOST_{name}_PATH": f"..{path}" for name, path in _LOG_FOLDERS.items()},
        **({"PREBUILT_IMAGE_NAME": task.image} if task.image else {}),
        "CONTEXT_DIR": ".",
        "MAIN_IMAGE_NAME": "harbor-main",
        "CPUS": str(task.cpus or task.size["cpus"]),
        "MEMORY": f"{task.size['memory']}M",
    }


def _copy(folder: Path, target: Path) -> None:
    try:
        target.mkdir()
        if folder.is_dir():  # a task with an image needs none
            shutil.copytree(folder, target, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"cannot copy {folder}: {error}") from None


def _merged(context: Path, texts: list[str]) -> dict[str, Any]:
    """The files lie beside the project's folder, so that no `COPY .` takes them."""
    names = [f"compose-{number}.yaml" for number in range(len(texts))]
    for name, text in zip(names, texts, strict=True):
        (context / name).write_text(text, encoding="utf-8")
    return {"name": "harbor", "include": [{"path": names, "project_directory": _PROJECT}]}


def _started(found: ComposeCheck, task: TaskDefinition) -> dict[str, Any]:
    """Undoes `_NOT_STARTED`."""
    services = {
        name: {
            "scale": service.replicas,
            "deploy": {"replicas": service.replicas},
            "environment": escaped(service.get("environment") or {}),
        }
        for name, service in ComposeProject.parse(found.project).services.items()
    }
    if MAIN not in services:
        raise InvalidRequest(f"the service `{MAIN}` must not be in a profile")
    services[MAIN]["environment"] |= escaped(task.variables)
    return services


def _without_variables(found: ComposeCheck) -> ComposeCheck:
    services = {name: each | {"environment": None} for name, each in found.project["services"].items()}
    return found.model_copy(update={"project": found.project | {"services": services}})
