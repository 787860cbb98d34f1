"""What a task asks to run in, and the template and VM that it gets for that."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..adapters.network import build_network

MAIN = "main"
KEEP_ALIVE = ("sh", "-c", "sleep infinity")
"""The command that Harbor gives the main container."""

# In MiB. Under Docker a task that names no size has all of its host's.
_MEMORY, _DISK = 2048, 10240


@dataclass(frozen=True)
class TaskDefinition:
    folder: Path
    image: str | None = None  # without one, the folder's Dockerfile is built
    compose_files: tuple[Path, ...] = ()  # each overrides those before it
    in_docker: bool = False
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # with which `main` starts
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    priority: int | str | None = None

    @property
    def dockerfile(self) -> Path:
        return self.folder / "Dockerfile"

    @property
    def size(self) -> dict[str, int]:
        return {
            "cpus": math.ceil(self.cpus or 1),
            "memory": self.memory or _MEMORY,
            "disk": self.disk or _DISK,
        }

    @property
    def build_options(self) -> dict[str, Any]:
        """Under Docker a task's limits do not hold for its build, so a small task gets the usual size."""
        size = {"memory": max(self.size["memory"], _MEMORY), "disk": max(self.size["disk"], _DISK)}
        return self.size | size | {"network": build_network(), "priority": self.priority}


@dataclass(frozen=True)
class TaskPlan:
    template: str
    size: dict[str, int]
    services: dict[str, Any] | None = field(default=None, repr=False)  # what starts a stack, as Compose's
