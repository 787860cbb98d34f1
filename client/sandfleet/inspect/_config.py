"""Every way in which a task can describe its sandbox, brought to one form."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_compose_yaml, is_dockerfile
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ..errors import InvalidRequest
from ..models.local.textfile import read_text
from ..models.local.yaml_file import parse_yaml
from ..models.sandboxes import SandboxSpec
from ._compose import translate

# A sample's background processes should run on while the model thinks. Yet the sandboxes of an evaluation
# that was killed should not hold their workers' room for long.
_IDLE_TIMEOUT = 600


class SandfleetConfig(SandboxSpec):
    """The fields of a sandbox. One of `template`, `from`, `image` and `dockerfile` says what it runs."""

    image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$", description="A reference in a registry")
    dockerfile: Path | None = None
    context: Path | None = Field(None, description="For COPY. Default: the Dockerfile's folder")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if len(self.model_fields_set & {"template", "from_", "image", "dockerfile"}) > 1:
            raise ValueError("give only one of `template`, `from`, `image` and `dockerfile`")
        if self.context and not self.dockerfile:
            raise ValueError("`context` needs `dockerfile`")
        return self

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """`inspect eval-retry` reads this back from the log, where a default would pass for a choice."""
        given = {type(self).model_fields[name].alias or name for name in self.model_fields_set}
        return {name: value for name, value in serialize(self).items() if name in given}

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets."""
        return hash((self.template, self.from_, self.image, self.dockerfile))


class SandboxDescription(NamedTuple):
    config: SandfleetConfig
    name: str = "default"  # by which a task asks for the sandbox

    def sandbox_fields(self) -> dict[str, Any]:
        fields = self.config.model_dump(mode="json", exclude={"image", "dockerfile", "context"})
        return {"idle_timeout": _IDLE_TIMEOUT, **fields}


def describe(config: SandboxEnvironmentConfigType | None) -> SandboxDescription:
    if not config:
        return SandboxDescription(SandfleetConfig.parse({}))
    if isinstance(config, SandfleetConfig):
        return SandboxDescription(config)
    if isinstance(config, ComposeConfig):
        return _from_document(
            config.model_dump(by_alias=True, exclude_none=True), Path("ComposeConfig"), True
        )
    if not isinstance(config, str):
        raise InvalidRequest(f"a {type(config).__name__} cannot configure Sandfleet; use a SandfleetConfig")
    path = Path(config)
    if is_dockerfile(config):
        return SandboxDescription(SandfleetConfig.parse({"dockerfile": path}))
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_document(parse_yaml(read_text(path), path), path, is_compose_yaml(config))
    # Inspect takes a template's name for a path if something beside the task has that name.
    template = path.name if path.is_absolute() and path.exists() else config
    if "/" in template or ":" in template:
        raise InvalidRequest(
            f"{config!r:.200} is neither a template, a Dockerfile nor a .yaml file; "
            "for a container image, write `image: NAME` in sandfleet.yaml"
        )
    return SandboxDescription(SandfleetConfig.parse({"template": template}))


def _from_document(document: object, path: Path, compose: bool) -> SandboxDescription:
    """Its relative paths start at its own folder."""
    if not isinstance(document, dict):
        raise InvalidRequest(f"{path} must hold the fields of a sandbox, such as `memory: 1G`")
    try:
        if compose or "services" in document:
            name, fields = translate(document, path.parent)
        else:
            name, fields = "default", document
        paths = {key: fields[key] for key in ("dockerfile", "context") if isinstance(fields.get(key), str)}
        return SandboxDescription(
            SandfleetConfig.parse(fields | {k: path.parent / v for k, v in paths.items()}), name
        )
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
