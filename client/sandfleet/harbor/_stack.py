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

from .. import AsyncClient, AsyncSandbox, ComposeCheck, HostError, InvalidRequest
from ..adapters.builds import TaskBuilder
from ..models.compose.project import STACK_FOLDER, ComposeProject, escaped
from ..models.dockerfile.plan import refuse
from ..models.local.textfile import read_text
from ._commands import wait_until_quiet
from ._task import KEEP_ALIVE, MAIN, TaskDefinition, TaskPlan

_PATH_KEYS = ("context", "source", "file", "device")
_UP = 'docker compose --ansi never --file "$COMPOSE_FILE" --file - up --detach --wait --no-build --pull never'
_LOGS = "docker compose --ansi never logs --tail 30"
# Older tasks share Harbor's log folders between services by these variables.
_SHARED = "./.harbor"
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
        folder = Path(scratch, "environment").resolve()
        await asyncio.to_thread(_copy, task.folder, folder)
        found = await _merged(builder.fleet, folder, texts, env)
        refuse([*found.refusals, *found.missing_files], source)
        services, needs = _started(found, task), ComposeProject.parse(found.project).size
        size = task.size | {"cpus": needs.cpus, "memory": needs.memory}
        found = found.model_copy(update={"project": _not_started(found.project)})
        options = {"compose": _readable_in(folder, found.project), "context": folder, "env": env}
        template = await builder.stack(found, source, **options, **task.build_options | size)
        return TaskPlan(template, size, services)


async def start_stack(box: AsyncSandbox, services: dict[str, Any]) -> None:
    """Return once all are running or healthy."""
    end = await box.exec(_UP, stdin=json.dumps({"services": services}, ensure_ascii=False))
    if end.exit_code:
        said = [(await box.exec(_LOGS)).stdout[-6000:], end.stderr[-1000:]]
        raise HostError("the task's services did not come up:\n" + b"".join(said).decode(errors="replace"))
    await wait_until_quiet(box)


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
    return service | {"volumes": [f"{_SHARED}{path}:{path}" for path in shared]}


def _variables(task: TaskDefinition) -> dict[str, str]:
    """Those that a task's files may use."""
    return {
        **task.variables,
        **{f"ENV_{name}_PATH": path for name, path in _LOG_FOLDERS.items()},
        **{f"HOST_{name}_PATH": f"{_SHARED}{path}" for name, path in _LOG_FOLDERS.items()},
        **({"PREBUILT_IMAGE_NAME": task.image} if task.image else {}),
        "CONTEXT_DIR": ".",
        "MAIN_IMAGE_NAME": "harbor-main",
        "CPUS": str(task.cpus or task.size["cpus"]),
        "MEMORY": f"{task.size['memory']}M",
    }


def _copy(folder: Path, target: Path) -> None:
    try:
        if folder.is_dir():  # a task with an image needs none
            shutil.copytree(folder, target, symlinks=True)
        target.mkdir(exist_ok=True)
        target.chmod(target.stat().st_mode | 0o200)
    except OSError as error:
        raise InvalidRequest(f"cannot copy {folder}: {error}") from None


async def _merged(fleet: AsyncClient, folder: Path, texts: list[str], env: dict[str, str]) -> ComposeCheck:
    """Compose merges only files, and relative paths start at the first. They go before any `COPY .`."""
    files = [folder / f".harbor-compose-{number}.yaml" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text, encoding="utf-8")
    document = {"name": "harbor", "include": [{"path": [file.name for file in files]}]}
    found = await fleet.check_compose(document, context=folder, env=env)
    for file in files:
        file.unlink()
    return found


def _not_started(project: dict[str, Any]) -> dict[str, Any]:
    services = {
        name: each | {"scale": 0, "deploy": each.get("deploy", {}) | {"replicas": 0}, "environment": {}}
        for name, each in project["services"].items()
    }
    return project | {"services": services}


def _readable_in(folder: Path, part: Any, key: str = "") -> Any:
    """A checked project, which has the paths of the VM, as one that can be built from `folder`."""
    if isinstance(part, dict):
        filled_in = "content" if isinstance(part.get("environment"), str) else None  # of a secret or config
        return {name: _readable_in(folder, each, name) for name, each in part.items() if name != filled_in}
    if isinstance(part, list):
        return [_readable_in(folder, each) for each in part]
    if key in _PATH_KEYS and f"{part}/".startswith(f"{STACK_FOLDER}/"):
        return escaped("/" + "/".join(folder.parts[1:])) + part.removeprefix(STACK_FOLDER)
    return part


def _started(found: ComposeCheck, task: TaskDefinition) -> dict[str, Any]:
    """Undoes `_not_started`."""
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
