"""The settings of servers and workers. Precedence: flags, SANDFLEET_* variables, the TOML file."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, InitSettingsSource, NoDecode, SettingsConfigDict

from sandfleet.errors import InvalidRequest
from sandfleet.models.fleet import NAME
from sandfleet.models.local import config
from sandfleet.models.spec.network import BUILT_IN_REGISTRIES, DestinationText, Registry
from sandfleet.models.spec.validation import Count, Duration, Rate, Size, describe, suggest

from .registries import AddedRegistries, PackageHosts

_DAY = 86400.0
# Read by the SDK, from the same file.
_CLIENT_SETTINGS = ("url", "token", "ca_file")
_SHORTEST_KEY = 32


def _split(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _address(listen: str) -> str:
    match = re.fullmatch(r"unix:/.+|(?:\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", listen)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError(f"{listen!r} is not like HOST:PORT, [IPV6]:PORT or unix:/PATH")
    return listen


def _wildcard(url: str) -> str:
    match = re.fullmatch(
        r"https?://\*(?:\.[a-z0-9-]{1,63})+(?::([0-9]{1,5}))?", url := url.lower().rstrip("/")
    )
    if not match or int(match[1] or 0) > 65535:
        raise ValueError(f"{url!r} is not like https://*.previews.example.test, with a port or without")
    return url


Address = Annotated[str, AfterValidator(_address)]
Period = Annotated[Duration, Field(gt=0)]
Limit = Annotated[Size, Field(ge=1)]
Positive = Annotated[Count, Field(ge=1)]
Ranges = Annotated[list[ipaddress.IPv4Network | ipaddress.IPv6Network], NoDecode, BeforeValidator(_split)]
File = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseSettings):
    """docs/reference/settings.md describes each. Sizes are MiB, and durations seconds."""

    model_config = SettingsConfigDict(env_prefix=config.PREFIX, env_ignore_empty=True, frozen=True)

    home: File = Field(default_factory=config.home)
    cache: File = Field(default_factory=config.cache)
    redis_url: SecretStr | None = None
    allow_lossy_redis: bool = False
    store_url: str | None = None
    s3_addressing: Literal["auto", "path", "virtual"] = "auto"
    fleet_key: SecretStr | None = None
    old_fleet_key: SecretStr | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"

    # The server
    listen: Address = "127.0.0.1:8700"
    max_body: Limit = 1
    max_upload: Limit = 4096
    client_timeout: Period = 75.0
    preview_url: Annotated[str, AfterValidator(_wildcard)] | None = None
    preview_listen: Address | None = None
    preview_timeout: Period = 600.0
    visitor_rate: Rate = 128.0
    e2b: bool = False
    e2b_packages: Annotated[list[Registry], NoDecode, BeforeValidator(_split)] = list(BUILT_IN_REGISTRIES)
    e2b_allow: Annotated[list[DestinationText], NoDecode, BeforeValidator(_split)] = []
    e2b_ports: Literal["closed", "token", "public"] | None = None
    e2b_wait: Period = 50.0
    replicas: Annotated[Count, Field(ge=0)] | None = None
    retry_backoff: Duration = 1.0
    claim_within: Period = 3.0
    overtake_for: Duration = 10.0
    preempt_guard: Duration = 10.0
    rescue_within: Period = 60.0
    resume_within: Period = 1800.0
    idempotency_window: Period = 7 * _DAY
    archive_after: Duration = _DAY
    ledger_jobs: Annotated[Count, Field(ge=0)] = 20_000
    ledger_items: Annotated[Count, Field(ge=0)] = 1_000_000
    keep_jobs: Period = 30 * _DAY
    keep_uploads: Period = 7 * _DAY
    keep_sandboxes: Period = 30 * _DAY
    keep_snapshots: Period = 7 * _DAY
    keep_caches: Period = 7 * _DAY
    keep_parts: Period = 600.0
    keep_audit: Period = 400 * _DAY
    keep_usage: Period = 400 * _DAY
    keep_workers: Period = _DAY
    retention_every: Period = 30.0

    # A worker
    name: Annotated[str, Field(pattern=NAME)] | None = None
    worker_listen: Address = "127.0.0.1:0"
    advertise: Annotated[str, Field(pattern=r"^(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:[0-9]{1,5})?$")] | None = None
    snapshot_cache: Limit = 16384
    slots: Positive | None = None
    cpus: Positive | None = None
    memory: Annotated[Size, Field(ge=128)] | None = None
    overcommit: bool = False
    disk: Annotated[Size, Field(ge=64)] | None = None
    vmm: Literal["qemu", "firecracker"] = "qemu"
    firecracker: File | None = None
    jailer: File | None = None
    accel: Literal["kvm", "tcg"] | None = None
    cpu_model: str | None = None
    snapshots: bool = True
    pool_memory: Size | None = None
    pool_size: Annotated[Count, Field(ge=0)] = 8
    prewarm: Annotated[list[str], NoDecode, BeforeValidator(_split)] = ["code"]
    pool_idle: Period = 600.0
    priming: bool = True
    max_log: Limit = 32
    max_artifacts: Limit = 4096
    build_cache: Size = 128 * 1024
    max_image: Annotated[Size, Field(ge=1, le=128 * 1024)] = 32 * 1024
    max_artifact_files: Annotated[Count, Field(ge=1, le=100_000)] = 10_000
    lease: Annotated[Duration, Field(ge=2)] = 20.0
    usage_every: Annotated[Duration, Field(ge=0.1, le=3600)] = 10.0
    drain_suspends_all: bool = False
    quarantine_after: Annotated[Count, Field(ge=0)] = 3
    quarantine_time: Period = 30.0
    webhook_allow: Ranges = []
    webhook_retries: Annotated[list[Duration], NoDecode, BeforeValidator(_split)] = [
        5.0, 30.0, 300.0, 1800.0, 7200.0, 18000.0, 36000.0, 36000.0
    ]  # fmt: skip
    webhook_ca_file: File | None = None
    require_jail: bool = True
    jail_first_user: Annotated[Count, Field(ge=1000, le=2**31 - 2**22)] = 1_900_000_000
    egress_allow: Ranges = []
    egress_deny: Ranges = []
    egress_resolvers: Annotated[list[str], NoDecode, BeforeValidator(_split)] = []
    egress_proxy: SecretStr | None = None
    egress_proxy_vets: bool = False
    egress_ca_file: File | None = None
    pypi_url: SecretStr | None = None
    npm_url: SecretStr | None = None
    apt_url: SecretStr | None = None
    package_hosts: PackageHosts = {}
    registries: AddedRegistries = {}
    package_cache: Limit = 10240
    max_package: Limit = 2048
    minters: dict[Annotated[str, Field(pattern=NAME)], Annotated[list[str], Field(min_length=1)]] = {}
    mirror: str | None = None
    deadline_scale: Annotated[float, Field(ge=0.01, le=1000)] = 1.0

    # The embedded fleet
    idle_stop: Duration = 900.0

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: Any, env_settings: Any, *_: Any, **__: Any
    ) -> tuple[Any, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _from_file())

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together")
        if self.preview_listen and not self.preview_url:
            raise ValueError("preview_listen needs preview_url")
        if self.fleet_key and len(self.fleet_key.get_secret_value()) < _SHORTEST_KEY:
            raise ValueError(
                f"fleet_key needs {_SHORTEST_KEY} characters or more; try `openssl rand -hex 32`"
            )
        return self

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """A flag that is None was not given."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            problems = [
                {**each, "loc": [_origin(str(name), given) for name in each["loc"][:1]]}
                for each in error.errors()
            ]
            raise InvalidRequest(describe(problems)) from None

    @property
    def e2b_marker(self) -> Path:
        """It exists while the embedded fleet's E2B front is on."""
        return self.home / "e2b.on"

    def need(self, name: Literal["redis_url", "store_url", "fleet_key"]) -> str:
        """A setting that has no default."""
        value: SecretStr | str | None = getattr(self, name)
        if value is None:
            raise InvalidRequest(
                f"{config.PREFIX}{name.upper()} is not set; servers and workers need it "
                "(for one host, `sandfleet up` needs no settings)"
            )
        return value if isinstance(value, str) else value.get_secret_value()


def _from_file() -> dict[str, Any]:
    found = config.file_settings()
    known = [*Settings.model_fields, *_CLIENT_SETTINGS]
    for name in found:
        if name not in known:
            raise InvalidRequest(f"{config.config_file()}: unknown setting {name!r}; {suggest(name, known)}")
    return {name: value for name, value in found.items() if name not in _CLIENT_SETTINGS}


def _origin(name: str, flags: dict[str, Any]) -> str:
    if name in flags:
        return "--" + name.removeprefix("worker_").replace("_", "-")
    variable = config.PREFIX + name.upper()
    return variable if os.environ.get(variable) else f"{name} in the settings file"
