"""Every way in which a task can describe its sandbox, brought to one form."""

import re
from pathlib import Path
from typing import Any, NamedTuple, Self

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_compose_yaml, is_dockerfile
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ..errors import InvalidRequest
from ..models.local.textfile import read_text
from ..models.local.yaml_file import parse_yaml
from ..models.sandboxes import SandboxSpec

# A sample's background processes should run on while the model thinks. Yet the sandboxes of an evaluation
# that was killed should not hold their workers' room for long.
_IDLE_TIMEOUT = 600
_COMPOSE_KEY = re.compile(r"""^(\{\s*)?["']?(services|include)["']?\s*:""", re.MULTILINE)

SOURCES = {"template", "from_", "image", "dockerfile", "compose"}
_OF_BUILD = {"image", "dockerfile", "compose", "context", "build_secrets"}


class SandfleetConfig(SandboxSpec):
    """A sandbox's fields. One of `template`, `from`, `image`, `dockerfile` and `compose` says what runs."""

    image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$", description="A reference in a registry")
    dockerfile: Path | None = None
    compose: Path | None = None
    context: Path | None = Field(None, description="The folder that `dockerfile` or `compose` may read")
    build_secrets: dict[str, str] = Field(
        {}, description="For each id among the `secrets` of a Compose file's builds, a stored secret's name"
    )

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if len(self.model_fields_set & SOURCES) > 1:
            raise ValueError("give only one of `template`, `from`, `image`, `dockerfile` and `compose`")
        if self.context and not (self.dockerfile or self.compose):
            raise ValueError("`context` needs `dockerfile` or `compose`")
        return self

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """`inspect eval-retry` reads this back from the log, where a default would pass for a choice."""
        given = {type(self).model_fields[name].alias or name for name in self.model_fields_set}
        return {name: value for name, value in serialize(self).items() if name in given}

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets."""
        return hash((self.template, self.from_, self.image, self.dockerfile, self.compose))


class SandboxDescription(NamedTuple):
    config: SandfleetConfig
    document: dict[str, Any] | None = None  # a Compose project that is in no file

    @property
    def compose(self) -> Path | dict[str, Any] | None:
        return self.document or self.config.compose

    def sandbox_fields(self) -> dict[str, Any]:
        fields = self.config.model_dump(mode="json", exclude=_OF_BUILD)
        return {"idle_timeout": _IDLE_TIMEOUT, **fields}


def describe(config: SandboxEnvironmentConfigType | None) -> SandboxDescription:
    if not config:
        return SandboxDescription(SandfleetConfig.parse({}))
    if isinstance(config, SandfleetConfig):
        return SandboxDescription(config)
    if isinstance(config, ComposeConfig):
        document = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        return SandboxDescription(SandfleetConfig.parse({}), document)
    if not isinstance(config, str):
        raise InvalidRequest(f"a {type(config).__name__} cannot configure Sandfleet; use a SandfleetConfig")
    path = Path(config)
    if is_dockerfile(config):
        return SandboxDescription(SandfleetConfig.parse({"dockerfile": path}))
    if path.suffix.lower() in (".yaml", ".yml"):
        if is_compose_yaml(config) or _COMPOSE_KEY.search(read_text(path)):
            return SandboxDescription(SandfleetConfig.parse({"compose": path}))
        return SandboxDescription(config_in(parse_yaml(read_text(path), path), path))
    # Inspect takes a template's name for a path if something beside the task has that name.
    template = path.name if path.is_absolute() and path.exists() else config
    if "/" in template or ":" in template:
        raise InvalidRequest(
            f"{config!r:.200} is neither a template, a Dockerfile nor a .yaml file; "
            "for a container image, write `image: NAME` in sandfleet.yaml"
        )
    return SandboxDescription(SandfleetConfig.parse({"template": template}))


def config_in(fields: object, path: Path) -> SandfleetConfig:
    """Relative paths start at the file's own folder."""
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{path} must hold the fields of a sandbox, such as `memory: 1G`")
    paths = {
        key: fields[key] for key in ("dockerfile", "compose", "context") if isinstance(fields.get(key), str)
    }
    try:
        return SandfleetConfig.parse(fields | {key: path.parent / value for key, value in paths.items()})
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
