"""The VM that a job or a sandbox asks for."""

import hashlib
import json
from collections.abc import Mapping
from posixpath import normpath
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from ..volumes import MAX_VOLUMES, VolumeMount
from .fields import Environment, GuestPath, Labels, SecretName, Short
from .inputs import Input, upload_hashes
from .network import Network
from .references import NAME_HINT, check_origin, is_id
from .units import format_size
from .validation import Count, CString, Priority, Rate, RequestModel, SchemaHints, Size, Text

_SMALLEST = {"memory": 128, "disk": 64}
_LARGEST_MIB = 2**31
_WEBHOOK = r"^https?://[A-Za-z0-9._:\[\]-]+([/?#][!-~]*)?$"

Memory = Annotated[Size, SchemaHints(minimum=_SMALLEST["memory"], maximum=_LARGEST_MIB)]
Disk = Annotated[Size, SchemaHints(minimum=_SMALLEST["disk"], maximum=_LARGEST_MIB)]


def with_short_forms(fields: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """None asks for the default."""
    if fields.get("network") == "none":
        del fields["network"]
    if isinstance(fields.get("secrets"), str):
        fields["secrets"] = [fields["secrets"]]
    return {name: value for name, value in fields.items() if value is not None or name not in names}


def check_secrets(env: Mapping[str, str], secrets: list[str]) -> None:
    if both := sorted(env.keys() & set(secrets)):
        raise ValueError(f"{both[0]} is in both `env` and `secrets`")


class MachineSpec(RequestModel):
    """What jobs and sandboxes have in common."""

    # Pydantic before 2.11 ignores this, so the SDK's own dumps say `by_alias` too.
    model_config = ConfigDict(serialize_by_alias=True)

    template: Short = Field("code", description="`NAME`, `NAME@VERSION` or `NAME:TAG`")
    env: Environment = Field({})
    cwd: GuestPath | None = None
    user: Short | None = None
    from_: Annotated[str, AfterValidator(check_origin), NAME_HINT] | None = Field(
        None, alias="from", description="A snapshot, or a job that ends frozen; template and size are its"
    )
    disk_only: bool = Field(False, description="With `from`: boot its files afresh, on any worker")
    cpus: Count = Field(1, ge=1, le=255)
    memory: Memory = Field(512, description="MiB, or a size such as `1.5G`")
    disk: Disk = Field(4096, description="MiB, or a size such as `8G`")
    pids: Count = Field(1024, ge=1, le=4_194_304)
    disk_rate: Rate | None = Field(None, description="MiB a second, or a size such as `512K`")
    network: Network = Field(Network(), description="By default nothing leaves")
    network_rate: Rate | None = Field(None, description="In each direction, written like `disk_rate`")
    secrets: list[SecretName] = Field([], max_length=64, description="Each becomes a variable of that name")
    priority: Priority = Field(50, description="0 to 100, or `low`, `normal`, `high`")
    labels: Labels = Field({})
    volumes: list[VolumeMount] = Field([], max_length=MAX_VOLUMES)
    files: dict[GuestPath, Text] = Field({}, max_length=1000)
    inputs: list[Input] = Field([], max_length=1000)
    idempotency_key: Short | None = None
    webhook: (
        Annotated[
            CString,
            Field(max_length=2048),
            SchemaHints(pattern=_WEBHOOK, examples=["https://app.example.test/hook"]),
        ]
        | None
    ) = None

    @classmethod
    def _prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "from_" in fields:  # `from` is a keyword of Python
            fields["from"] = fields.pop("from_")
        return with_short_forms(fields, cls.names())

    @model_validator(mode="after")
    def _check_disk_only(self) -> Self:
        if self.disk_only and not self.from_:
            raise ValueError("`disk_only` needs `from`")
        return self

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        check_secrets(self.env, self.secrets)
        return self

    @model_validator(mode="after")
    def _check_volumes(self) -> Self:
        names, paths = [each.name for each in self.volumes], [normpath(each.path) for each in self.volumes]
        for what, given in (("name", names), ("path", paths)):
            if twice := [each for each in given if given.count(each) > 1]:
                raise ValueError(f"two volumes have the {what} {twice[0]!r:.70}")
        if any(not path.strip("/") for path in paths):
            raise ValueError("a volume cannot be placed at /")
        return self

    @field_validator("webhook")
    @classmethod
    def _check_webhook(cls, url: str | None) -> str | None:
        if url is not None:
            try:
                parts = urlsplit(url)
                reachable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            except ValueError as error:
                raise ValueError(f"must be an http:// or https:// URL ({error!s:.100})") from None
            if not reachable or not url.isprintable() or " " in url:
                raise ValueError("must be an http:// or https:// URL")
            if parts.username is not None:
                raise ValueError("must not hold a user name or password; verify the signature instead")
        return url

    @property
    def all_inputs(self) -> list[Input]:
        return self.inputs

    @property
    def sources(self) -> list[str]:
        """The jobs whose artifacts it takes."""
        return list(dict.fromkeys(job for item in self.all_inputs if (job := item.job)))

    @property
    def uploads(self) -> list[str]:
        """The SHA-256 of every upload that it reads."""
        return upload_hashes(self.inputs)

    @property
    def parents(self) -> list[str]:
        """The jobs that must end before it starts."""
        return list(dict.fromkeys([*self._origin_job, *self.sources]))

    @property
    def _origin_job(self) -> list[str]:
        return (
            [self.from_] if self.from_ and not (is_id(self.from_) and self.from_.startswith("snap_")) else []
        )

    @field_validator("memory", "disk")
    @classmethod
    def _check_size(cls, mib: int, info: Any) -> int:
        smallest = _SMALLEST[info.field_name]
        if mib < smallest:
            raise ValueError(f"{mib}M is too small; a guest needs at least {smallest}M")
        if mib > _LARGEST_MIB:
            raise ValueError(f"is more than {format_size(_LARGEST_MIB)}; a bare number is MiB, not bytes")
        return mib

    @property
    def content(self) -> str:
        """A hash that is equal for specs which ask for the same. The ledger stores it."""
        # Without the defaults, a field that a later version adds does not turn a repeat into a conflict.
        # Stored hashes of checkouts were made without that mark, and their parts tell them apart anyway.
        unmarked = {"inputs": {"__all__": {"checkout"}}}
        given = self.model_dump(mode="json", exclude_defaults=True, exclude=unmarked, by_alias=True)
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:32]
