"""The JSON documents in an image, as far as they matter here. Docker's and OCI's have the same fields."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, RootModel, ValidationError, model_validator

from ...errors import InvalidRequest
from .config import Healthcheck, ImageConfig

Digest = Annotated[str, Field(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Model = TypeVar("Model", bound=BaseModel)


class _Document(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Go writes null for an empty list or map."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class OciPlatform(_Document):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    @property
    def fits(self) -> bool:
        return self.os in ("", "linux") and self.architecture in ("", "amd64", "x86_64")

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))[:60]


class Descriptor(_Document):
    digest: Digest
    size: int
    mediaType: str = ""
    platform: OciPlatform = OciPlatform()
    annotations: dict[str, str] = {}


class OciManifest(_Document):
    """An index has `manifests`, and an image has the rest."""

    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: list[Descriptor] = []


class SavedImage(_Document):
    Config: str
    Layers: list[str] = []
    RepoTags: list[str] = []


class DockerSaveManifest(RootModel[list[SavedImage]]):
    """The manifest.json of `docker save`."""


_Nanoseconds = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class _Healthcheck(_Document):
    Test: list[Text] = []
    Interval: _Nanoseconds = 0
    Timeout: _Nanoseconds = 0
    StartPeriod: _Nanoseconds = 0
    StartInterval: _Nanoseconds = 0
    Retries: int = 0

    def in_seconds(self) -> Healthcheck:
        return Healthcheck(
            test=tuple(self.Test),
            interval=self.Interval / 1e9,
            timeout=self.Timeout / 1e9,
            start_period=self.StartPeriod / 1e9,
            start_interval=self.StartInterval / 1e9,
            retries=self.Retries,
        )


class _Defaults(_Document):
    Env: list[Text] = []
    WorkingDir: Text = ""
    User: Text = ""
    Entrypoint: list[Text] = []
    Cmd: list[Text] = []
    Labels: dict[str, str] = {}
    ExposedPorts: dict[str, Any] = {}
    Shell: list[Text] = []
    OnBuild: list[str] = []
    Volumes: dict[str, Any] = {}
    StopSignal: Text = ""
    Healthcheck: _Healthcheck | None = None


class _RootFs(_Document):
    diff_ids: list[Digest] = []


class Configuration(OciPlatform):
    author: str = ""
    config: _Defaults = _Defaults()
    rootfs: _RootFs = _RootFs()

    def defaults(self) -> ImageConfig:
        given = self.config
        pairs = (entry.partition("=") for entry in given.Env)
        return ImageConfig(
            env={name: value for name, equals, value in pairs if name and equals},
            workdir=given.WorkingDir and "/" + given.WorkingDir.lstrip("/"),
            user=given.User,
            entrypoint=tuple(given.Entrypoint),
            cmd=tuple(given.Cmd),
            labels=given.Labels,
            ports=tuple(sorted(port if "/" in port else f"{port}/tcp" for port in given.ExposedPorts)),
            shell=tuple(given.Shell),
            onbuild=tuple(given.OnBuild),
            volumes=tuple(sorted(given.Volumes)),
            stop_signal=given.StopSignal,
            healthcheck=given.Healthcheck.in_seconds() if given.Healthcheck else None,
            author=self.author,
        )


def parse(model: type[Model], data: bytes, name: str) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:100] or "the top"
        raise InvalidRequest(f"The image's {name} is not valid at {place}: {first['msg']}.") from None
