"""The parts of a project that decide how it is built, and the size of its VM."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import InvalidRequest
from ..spec.fields import ServiceName
from ..spec.units import MIB
from ..spec.validation import describe

STACK_FOLDER = "/srv/stack"
"""Where the VM has what was copied from the project's folder."""
MOST_SERVICES = 32

# In MiB. Services without a limit share what they get, so a single one has at least `_UNLIMITED_TOGETHER`.
_DOCKER_ITSELF, _UNLIMITED_EACH, _UNLIMITED_TOGETHER = 512, 1024, 2048
_UNLIMITED_CPUS = 2
_PRINTED_AS_TEXT = ("mem_limit", "mem_reservation", "memswap_limit", "mem_swappiness", "shm_size")

_Amount = Annotated[float, Field(ge=-1, le=2**62)]
_Replicas = Annotated[int, Field(ge=0, le=1000)]


def unescaped(value: Any) -> Any:
    """In a Compose file, a value has each $ doubled. A key does not."""
    return _replaced(value, "$$", "$")


def escaped(value: Any) -> Any:
    return _replaced(value, "$", "$$")


def readable_again(printed: Mapping[str, Any]) -> dict[str, Any]:
    """A project that parses, without what Compose 2.26 prints and then refuses to read."""
    services = {name: dict(each) for name, each in printed["services"].items()}
    for service in services.values():
        for key in _PRINTED_AS_TEXT:
            if re.fullmatch("-1" if key != "mem_swappiness" else "-1|[0-9]{1,3}", str(service.get(key))):
                service[key] = int(service[key])
        # It leaves out a service whose profile is not active, but not the optional dependencies on it.
        if isinstance(needed := service.get("depends_on"), Mapping):
            service["depends_on"] = {
                name: each
                for name, each in needed.items()
                if name in services or not (isinstance(each, Mapping) and each.get("required") is False)
            }
    return {**printed, "services": services}


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _replaced(item, old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True)

    def get(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)


class _FileUse(_Section):
    """Of a secret or a config."""

    source: str
    target: str | None = None


class BuildSection(_Section):
    context: str = ""
    dockerfile: str = "Dockerfile"
    dockerfile_inline: str | None = None
    args: dict[str, str | None] = {}
    target: str | None = None
    platforms: list[str] = []
    tags: list[str] = []
    secrets: list[_FileUse] = []


class MountSection(_Section):
    type: str
    source: str = ""


class _Device(_Section):
    source: str


class _Limits(_Section):
    cpus: _Amount = 0
    memory: _Amount = 0


class _Resources(_Section):
    limits: _Limits = _Limits()
    reservations: _Section = _Section()


class _Deploy(_Section):
    replicas: _Replicas | None = None
    resources: _Resources = _Resources()


class ServiceSection(_Section):
    image: str | None = None
    build: BuildSection | None = None
    platform: str | None = None
    runtime: str | None = None
    devices: list[str | _Device] = []
    volumes: list[MountSection] = []
    secrets: list[_FileUse] = []
    configs: list[_FileUse] = []
    network_mode: str | None = None
    networks: dict[str, Any] = {}
    cpus: _Amount = 0
    mem_limit: _Amount = 0
    scale: _Replicas | None = None
    deploy: _Deploy = _Deploy()

    @property
    def replicas(self) -> int:
        return next(count for count in (self.scale, self.deploy.replicas, 1) if count is not None)

    @property
    def cpu_limit(self) -> float:
        """0 for none."""
        return max(self.deploy.resources.limits.cpus or self.cpus, 0)

    @property
    def memory_limit(self) -> int:
        """In MiB, and 0 for none."""
        return math.ceil(max(self.deploy.resources.limits.memory or self.mem_limit, 0) / MIB)


class ResourceSection(_Section):
    """A network, a volume, a secret or a config."""

    external: bool = False
    internal: bool = False
    driver: str | None = None
    driver_opts: dict[str, str] = {}
    file: str | None = None
    environment: str | None = None

    @property
    def bound_folder(self) -> str | None:
        """Of a volume that is a bind mount by another name."""
        binds = {"bind", "rbind"} & set(self.driver_opts.get("o", "").split(","))
        return self.driver_opts.get("device", "") if binds else None


class StackSize(NamedTuple):
    cpus: int
    memory: int  # MiB
    least_memory: int  # with nothing for the services that have no limit


class ComposeProject(_Section):
    services: dict[ServiceName, ServiceSection] = Field(min_length=1, max_length=MOST_SERVICES)
    networks: dict[str, ResourceSection] = {}
    volumes: dict[str, ResourceSection] = {}
    secrets: dict[str, ResourceSection] = {}
    configs: dict[str, ResourceSection] = {}

    @classmethod
    def parse(cls, printed: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(unescaped(printed))
        except ValidationError as error:
            raise InvalidRequest(f"the Compose project: {describe(error.errors())}") from None
        except RecursionError:
            raise InvalidRequest("the Compose project is nested too deeply") from None

    @property
    def expects_internet(self) -> bool:
        """Whether Docker would give it to any service."""
        internal = {name for name, network in self.networks.items() if network.internal}
        return any(
            each.network_mode in ("host", "bridge", "default") or each.networks.keys() - internal
            for each in self.services.values()
        )

    @property
    def size(self) -> StackSize:
        containers = [each for each in self.services.values() for _ in range(each.replicas)]
        cpus = sum(each.cpu_limit for each in containers)
        least = _DOCKER_ITSELF + sum(each.memory_limit for each in containers)
        unlimited = sum(not each.memory_limit for each in containers)
        return StackSize(
            min(
                max(math.ceil(cpus), 1 if all(each.cpu_limit for each in containers) else _UNLIMITED_CPUS),
                255,
            ),
            least + (unlimited and max(unlimited * _UNLIMITED_EACH, _UNLIMITED_TOGETHER)),
            least,
        )
