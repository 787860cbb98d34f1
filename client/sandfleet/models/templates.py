"""Templates, as the server accepts and reports them."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from ..errors import InvalidRequest
from .results import ResponseModel
from .spec.fields import Argument, Labels, SecretName, ServiceName, Short, Timeout
from .spec.inputs import UPLOAD, Upload
from .spec.job import JobSpec
from .spec.machine import Disk, Memory
from .spec.network import Network
from .spec.validation import Count, CString, Duration, Priority, RequestModel, SchemaHints, Size, Text

TEMPLATE_NAME = r"^[a-z0-9][a-z0-9._-]{0,62}$"
TAG_NAME = r"^[a-z0-9_][a-z0-9._-]{0,127}$"
LONGEST_IMAGE = 600

_Tags = Annotated[list[Annotated[str, Field(pattern=TAG_NAME)]], Field(max_length=64)]
_Command = Annotated[
    Argument | Annotated[list[Argument], Field(max_length=1000)], Field(union_mode="left_to_right")
]


class ImageUpload(Upload):
    image: Short | None = Field(None, description="Which of the archive's images, by name, tag or digest")


_Dockerfile = Annotated[Text, Field(max_length=256 * 1024, examples=["FROM base"])]


class ServiceBuild(RequestModel):
    dockerfile: _Dockerfile
    context: Upload | None = Field(None, description="A plain tar")


class ComposeRecipe(RequestModel):
    project: dict[str, Any] = Field(
        description="What `docker compose config` prints in the folder /srv/stack. "
        "As in any Compose file, a `$` is doubled in a value and not in a key"
    )
    builds: dict[ServiceName, ServiceBuild] = Field({}, max_length=32, description="For each `build`")
    files: Upload | None = Field(None, description="A plain tar of what it mounts from that folder")


class Recipe(RequestModel):
    """Where `systemd`, `start`, `ready`, `on_restore` or `prime` is null, the template has its base's."""

    dockerfile: _Dockerfile
    context: Upload | None = Field(None, description="A plain tar")
    contexts: dict[Short, Upload] = Field(
        {}, max_length=256, description="Further tars, plain or compressed, by their names in `--from`"
    )
    images: dict[Annotated[CString, Field(max_length=1024)], ImageUpload] = Field(
        {}, max_length=32, description="Archives for the names in FROM; all other names are templates"
    )
    onbuild: dict[
        Annotated[CString, Field(max_length=1024)], Annotated[list[Argument], Field(max_length=1000)]
    ] = Field(
        {},
        max_length=32,
        description="The ONBUILD instructions of the names in FROM, from which the server learns what else "
        "the build needs: a network, or further templates",
    )
    keep_onbuild: bool = Field(
        False, description="As in an import: leave the base's ONBUILD instructions to later builds"
    )
    args: dict[Short, Argument] = Field({}, max_length=256)
    target: Short | None = Field(None, description="A stage; default: the last")
    systemd: bool | None = None
    start: _Command | None = Field(None, description="Runs before the snapshot; empty for none")
    ready: _Command | None = Field(None, description="Is tried until it succeeds; empty for none")
    ready_timeout: Annotated[Duration, Field(gt=0, le=3600)] | None = None
    on_restore: _Command | None = Field(
        None, description="Runs in each new VM, once its services are up; empty for none"
    )
    prime: _Command | None = Field(
        None, description="Warms VMs that wait for a job, and leaves nothing behind; empty for none"
    )
    compose: ComposeRecipe | None = Field(
        None, description="A stack to run; `dockerfile` is then FROM docker"
    )

    @property
    def uploads(self) -> list[str]:
        found = [self.context, *self.contexts.values(), *self.images.values()]
        if self.compose:
            found += [self.compose.files, *(each.context for each in self.compose.builds.values())]
        return sorted({each.source.removeprefix(UPLOAD) for each in found if each})


_SecretIds = Annotated[dict[Short, SecretName], Field(max_length=64)]


class BuildRequest(RequestModel):
    recipe: Recipe
    cache: bool = Field(True, description="False runs every step again")
    network: Network | None = Field(
        None, description="For RUN; default: the registries that the policy allows"
    )
    secrets: _SecretIds = Field({}, description="For each id in a secret's mount, a stored secret's name")
    cpus: Annotated[Count, SchemaHints(minimum=1, maximum=255)] | None = None
    memory: Memory | None = Field(None, description="Default: 1G")
    disk: Disk | None = Field(None, description="For what one RUN writes; default: 8G")
    timeout: Timeout | None = Field(None, description="For all steps together; default: 1h")
    priority: Priority | None = None
    labels: Labels = Field({}, description="Of its job")
    idempotency_key: Short | None = Field(None, description="Likewise")
    tags: _Tags = Field([], description="They move to the new version")
    current: bool = Field(True, description="False leaves the current version as it is, if there is one")


class BuildSpec(JobSpec):
    """A build is a job, whose `template` is the one that it makes."""

    recipe: Recipe
    cache: bool = True
    tags: _Tags = Field([])
    current: bool = True
    secret_ids: _SecretIds = Field({}, description="For each id in a secret's mount, one of `secrets`")
    bases: dict[str, str] = Field({}, description="The pinned template for each such name in FROM")

    @property
    def uploads(self) -> list[str]:
        return self.recipe.uploads


class BuildProblem(ResponseModel):
    line: int | None = Field(None, description="Null for one of the whole Dockerfile")
    instruction: str | None = None
    message: str

    def __str__(self) -> str:
        return f"line {self.line}, {self.instruction}: {self.message}" if self.line else self.message


class BuildCheck(ResponseModel):
    accepted: bool = Field(description="Whether there are no refusals")
    refusals: list[BuildProblem] = Field(description="What is wrong with the Dockerfile, or cannot be done")
    missing_files: list[BuildProblem] = Field(description="What the context must have before it is built")
    images: list[str] = Field(description="The templates and images that the build needs")
    hosts: list[str] = Field(description="Those that ADD fetches from, which `network` must allow")


class ServiceSource(ResponseModel):
    dockerfile: str = Field(description="Its text")
    context: str = Field(description="A folder of the caller's")


class ComposeCheck(BuildCheck):
    """Where Compose itself refuses the file, `refusals` has its words and the rest is empty."""

    project: dict[str, Any] = Field({}, description="As Compose prints it, with the paths of the VM")
    builds: dict[str, ServiceSource] = Field({}, description="By service")
    copied: list[str] = Field([], description="The caller's files and folders that it mounts")
    expects_internet: bool = Field(False, description="Whether Docker would give that to any service")
    cpus: int | None = None
    memory: int | None = Field(None, description="MiB")


class Warmth(RequestModel):
    count: Count = Field(ge=0, le=1000, description="On each worker, within its pool's limits")
    cpus: Count = Field(1, ge=1, le=255)
    memory: Annotated[Size, Field(ge=128, le=2**31)] = 512
    disk: Annotated[Size, Field(ge=64, le=2**31)] = 4096


class Rollback(RequestModel):
    version: Annotated[Count, Field(ge=1)] | None = Field(
        None, description="Default: the one before the current"
    )


class TemplateVersion(ResponseModel):
    name: str
    version: int
    current: bool = True
    stock: bool = False
    digest: str | None = Field(None, description="Of its file system; none for a stock one")
    size: int | None = Field(None, description="Bytes of its file system")
    exclusive_bytes: int | None = Field(None, description="Stored bytes that removing it alone would free")
    shared_bytes: int | None = Field(
        None, description="Stored bytes that it shares with stock, or with other things of its tenant's"
    )
    build: str | None = Field(None, description="The job that made it")
    created_at: datetime | None = None
    config: dict[str, Any] = Field(
        {}, description="What ENV, WORKDIR, USER, CMD, VOLUME and the other such instructions have set"
    )
    startup: dict[str, Any] = Field({})
    warm: int = 0


class TemplateDetails(TemplateVersion):
    recipe: dict[str, Any] = Field({})
    sources: dict[str, str] = Field({}, description="For each name in FROM, an image's digest or a version")
    packages: list[dict[str, str]] = Field([], description="Each with `kind`, `name` and `version`")


class TemplateList(ResponseModel):
    templates: list[TemplateVersion]
    next: str | None = Field(None, description="Pass as `cursor` for more; null on the last page")


class TagRequest(RequestModel):
    version: Annotated[Count, Field(ge=1, lt=10**9)] | None = Field(
        None, description="Default: the current one"
    )


class TemplateTag(ResponseModel):
    """A name for one version of a template."""

    tag: str
    version: int
    created_at: datetime = Field(description="When it was given to this version")


class TagList(ResponseModel):
    tags: list[TemplateTag]
    next: str | None = Field(None, description="Pass as `cursor` for more; null on the last page")


class AliasRequest(RequestModel):
    image: Annotated[CString, Field(max_length=LONGEST_IMAGE, examples=["python:3.12"])]
    template: str = Field(
        pattern=TEMPLATE_NAME[:-1] + "(@[1-9][0-9]{0,8})?$",
        description="`NAME` follows the template's current version, and `NAME@VERSION` stays at one",
    )


class ImageAlias(ResponseModel):
    """A template that stands in for a container image."""

    image: str = Field(description="In its shortest spelling, with a tag or a digest")
    template: str = Field(description="`NAME` or `NAME@VERSION`")
    resolved: str | None = Field(description="The `NAME@VERSION` that it gives now; null if that was removed")

    def require(self) -> str:
        """`resolved`, or an error that says what to do about a removed template."""
        if self.resolved is None:
            raise InvalidRequest(
                f"the image {self.image} is an alias for the template {self.template}, which was removed; "
                "change the alias with `sandfleet template alias`, or remove it with `template unalias`"
            )
        return self.resolved


class AliasList(ResponseModel):
    aliases: list[ImageAlias]
    next: str | None = Field(None, description="Pass as `cursor` for more; null on the last page")
