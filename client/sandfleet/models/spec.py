"""A job as the server accepts it. The SDK, job files and the CLI all end in this model."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from posixpath import normpath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from .network import Network
from .units import PRIORITIES, format_size
from .validation import Count, CString, Duration, Priority, Rate, RequestModel, SchemaHints, Size, Text
from .volumes import MAX_VOLUMES, VolumeMount

UPLOAD = "upload:"
S3 = "s3://"
JOB = "job://"
MAX_NEEDS = 10_000
SECRET_NAME = r"^[A-Za-z_][A-Za-z0-9_]{0,127}$"
SERVICE_NAME = r"^[A-Za-z0-9._-]{1,128}$"
SHA256 = r"[0-9a-f]{64}"

# Linux's MAX_ARG_STRLEN, less the final NUL: a longer argument or variable cannot be passed to a program.
_LONGEST_ARGUMENT = 128 * 1024 - 1
_SMALLEST = {"memory": 128, "disk": 64}
_LARGEST_MIB = 2**31
_LONGEST_TIMEOUT = 30 * 86400
_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}"  # the id of a job or a snapshot is of this form too
_ID = r"(snap|job|sbx)_[0-9a-f]{25}"
_SOURCE = rf"^({UPLOAD}{SHA256}|{S3}[a-z0-9][a-z0-9.-]{{1,62}}/[^\x00]*|{JOB}{_NAME}(/[^\x00]*)?)$"
_BLANK = r"\s\x1c-\x1f\x85"  # what `strip` removes, which is more than JSON Schema's \s
_NOT_BLANK = rf"^[{_BLANK}]*[^{_BLANK}\x00][^\x00]*$"
_WEBHOOK = r"^https?://[A-Za-z0-9._:\[\]-]+([/?#][!-~]*)?$"


def _argument(text: str) -> str:
    if len(text.encode()) > _LONGEST_ARGUMENT:
        raise ValueError("is longer than the 128 KiB that Linux passes to a program; put it in `files`")
    return text


Argument = Annotated[CString, AfterValidator(_argument)]
GuestPath = Annotated[CString, Field(min_length=1, max_length=4096)]
SecretName = Annotated[str, Field(pattern=SECRET_NAME)]
ServiceName = Annotated[str, Field(pattern=SERVICE_NAME, description="A service of the Compose stack")]
DRAFT_NAME = r"^[a-z0-9][a-z0-9._-]{0,199}$"

Short = Annotated[CString, Field(min_length=1, max_length=256)]
Labels = Annotated[dict[Short, Annotated[CString, Field(max_length=1024)]], Field(max_length=64)]
Memory = Annotated[Size, SchemaHints(minimum=_SMALLEST["memory"], maximum=_LARGEST_MIB)]
Disk = Annotated[Size, SchemaHints(minimum=_SMALLEST["disk"], maximum=_LARGEST_MIB)]


def _timeout(seconds: float) -> float:
    if not 0.001 <= seconds <= _LONGEST_TIMEOUT:
        raise ValueError("must be more than 0 and at most 30d")
    return seconds


Timeout = Annotated[Duration, AfterValidator(_timeout), SchemaHints(minimum=0.001, maximum=_LONGEST_TIMEOUT)]


def _text_or(other: str) -> Discriminator:
    """Pick a union's branch by type, so that a mistake gives one message and not one for each branch."""
    return Discriminator(lambda value: "[text]" if isinstance(value, str) else other)


def _command(command: str | list[str]) -> str | list[str]:
    if not command or not (command if isinstance(command, str) else command[0]).strip():
        raise ValueError("is empty")
    return command


def is_id(text: str) -> bool:
    """Otherwise a reference to a job is its `name` in the same batch."""
    return bool(re.fullmatch(_ID, text))


def _origin(text: str) -> str:
    if not re.fullmatch(_NAME, text) or (is_id(text) and text.startswith("sbx_")):
        raise ValueError(f"{text!r:.70} is not the id of a job or a snapshot, nor a job's name in a batch")
    return text


def _parent(text: str) -> str:
    if not re.fullmatch(_NAME, text) or (is_id(text) and not text.startswith("job_")):
        raise ValueError(f"{text!r:.70} is not the id of a job, nor a job's name in a batch")
    return text


def _name(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise ValueError(
            f"{text!r:.70} must be 1 to 100 letters, digits and `._-`, and not start with `.` or `-`"
        )
    if is_id(text):
        raise ValueError(f"{text!r} would be taken for an id")
    return text


_NAME_HINT = SchemaHints(pattern=f"^{_NAME}$")


def _environment(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if "=" in name:
            raise ValueError(f"the name {name!r} contains '='")
    return env


Command = Annotated[
    Annotated[Argument, SchemaHints(pattern=_NOT_BLANK), Tag("[text]")]
    | Annotated[
        list[Argument],
        # Generators would take a plain `prefixItems` for a tuple of one.
        SchemaHints(minItems=1, **{"not": {"prefixItems": [{"pattern": rf"^[{_BLANK}]*$"}]}}),
        Tag("[argv]"),
    ],
    _text_or("[argv]"),
    AfterValidator(_command),
    Field(description="A list is argv; a string runs in `/bin/sh -c`", examples=["echo hello"]),
]
Environment = Annotated[
    dict[Short, Argument],
    Field(max_length=1000),
    AfterValidator(_environment),
    SchemaHints(propertyNames={"pattern": r"^[^\x00=]+$", "maxLength": 256}),
]


def split_job_source(source: str) -> tuple[str, str]:
    """The job in `job://JOB/PATH`, and the path among its artifacts, which is empty for all of them."""
    job, _, path = source.removeprefix(JOB).partition("/")
    return job, path.removesuffix("/")


def default_path(source: str) -> str:
    """An artifact keeps its path, and another source its name. With none, it fills the working folder."""
    if source.startswith(JOB):
        return split_job_source(source)[1] or "."
    name = Path(source).name
    return "." if name in ("", "..") else name


def argv_of(command: str | list[str]) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


class Upload(RequestModel):
    """Bytes that were sent to `PUT /v1/uploads/{sha256}`."""

    source: str = Field(pattern=f"^{UPLOAD}{SHA256}$")


class Input(RequestModel):
    source: Annotated[CString, SchemaHints(pattern=_SOURCE)] = Field(
        max_length=1200,
        description="`upload:SHA256`, `s3://bucket/key`, `s3://bucket/folder/`, "
        "or `job://ID/PATH` for a file or folder among another job's artifacts",
    )
    path: GuestPath = Field(description="Where it appears in the guest; a relative path starts at `cwd`")
    archive: bool = Field(False, description="The source is a plain tar, to be unpacked in the folder `path`")
    touch: bool = Field(
        False,
        description="Date an archive's files as `git checkout` would: now, unless they are there unchanged",
    )
    checkout: bool = Field(
        False,
        description="With `touch`: what an earlier checkout brought to `path` and these lack is removed",
    )
    repository: bool = Field(
        False,
        description="With `checkout`: it is a part of `.git`, and what `path` has of that name is removed",
    )
    executable: bool = False
    read_only: bool = Field(False, description="Not even the guest's root can change it")

    @field_validator("source")
    @classmethod
    def _check_source(cls, source: str) -> str:
        if source.startswith(S3):
            bucket, slash, key = source.removeprefix(S3).partition("/")
            if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,62}", bucket) or not slash:
                raise ValueError(f"{source!r} is not like s3://bucket/key or s3://bucket/folder/")
            if key and {"", ".", ".."} & set(key.removesuffix("/").split("/")):
                raise ValueError(f"{source!r} has an empty, `.` or `..` part")
        elif source.startswith(JOB):
            job, path = split_job_source(source)
            _parent(job)
            if path and {"", ".", ".."} & set(path.split("/")):
                raise ValueError(f"{source!r} has an empty, `.` or `..` part")
        elif not re.fullmatch(UPLOAD + SHA256, source):
            raise ValueError(
                f"{source!r} is not upload:SHA256, s3:// or job://; the server cannot read your files, "
                "so send them to PUT /v1/uploads/{sha256} first"
            )
        return source

    @model_validator(mode="after")
    def _check_archive(self) -> Self:
        if self.archive and self.source.endswith("/"):
            raise ValueError(f"{self.source!r} is a folder, so it cannot be an archive")
        if self.checkout and not (self.archive and self.touch):
            raise ValueError("a `checkout` needs `archive` and `touch`")
        if self.repository and not self.checkout:
            raise ValueError("a `repository` needs `checkout`")
        return self

    @property
    def job(self) -> str | None:
        """The one whose artifacts it is."""
        return split_job_source(self.source)[0] if self.source.startswith(JOB) else None


def _hashes(items: Iterable[Input | Upload]) -> list[str]:
    return sorted({item.source.removeprefix(UPLOAD) for item in items if item.source.startswith(UPLOAD)})


def _with_short_forms(fields: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """None asks for the default."""
    if fields.get("network") == "none":
        del fields["network"]
    if isinstance(fields.get("secrets"), str):
        fields["secrets"] = [fields["secrets"]]
    return {name: value for name, value in fields.items() if value is not None or name not in names}


def _check_secrets(env: Mapping[str, str], secrets: list[str]) -> None:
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
    from_: Annotated[str, AfterValidator(_origin), _NAME_HINT] | None = Field(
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
        return _with_short_forms(fields, cls.names())

    @model_validator(mode="after")
    def _check_disk_only(self) -> Self:
        if self.disk_only and not self.from_:
            raise ValueError("`disk_only` needs `from`")
        return self

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        _check_secrets(self.env, self.secrets)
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
        return _hashes(self.inputs)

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


class GradeSpec(RequestModel):
    """A second command, which gives the job a score once the first has ended."""

    command: Command
    sees: Literal["artifacts", "files", "machine"] = Field(
        "artifacts",
        description="A new VM with the job's artifacts; the job's whole disk without its processes; "
        "or its VM as it runs",
    )
    template: Short | None = Field(None, description="Of that new VM. Default: the job's")
    user: Short | None = Field(None, description="Default: the template's")
    env: Environment = Field({}, description="Added to the job's")
    files: dict[GuestPath, Text] = Field({}, max_length=1000)
    inputs: list[Input] = Field([], max_length=1000)
    secrets: list[SecretName] = Field([], max_length=64, description="It gets none of the job's")
    network: Network = Field(Network(), description="By default nothing leaves, whatever the job's")
    timeout: Timeout = 600.0

    @classmethod
    def _prepare(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _with_short_forms(fields, cls.names())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.sees != "artifacts":
            raise ValueError(f"with `sees: {self.sees}` it runs on the job's disk, so it takes no `template`")
        _check_secrets(self.env, self.secrets)
        return self


class JobSpec(MachineSpec):
    command: Command
    service: ServiceName | None = None
    stdin: (
        Annotated[Annotated[Text, Tag("[text]")] | Annotated[Upload, Tag("[upload]")], _text_or("[upload]")]
        | None
    ) = None
    artifacts: list[GuestPath] = Field([], max_length=100, description="Globs or folders")
    grade: GradeSpec | None = None
    timeout: Timeout = Field(600.0, description="Seconds of running time, or a duration such as `1h30m`")
    retries: Count = Field(0, ge=0, le=100)
    max_faults: Count = Field(3, ge=0, le=100)
    preemptible: bool | None = Field(
        None,
        description="May be frozen for a more urgent job. "
        "Default: at priority 10 and below, unless it has `network` or `secrets`",
    )
    after: Literal["destroy", "freeze", "freeze-on-failure"] = "destroy"
    name: Annotated[str, AfterValidator(_name), _NAME_HINT] | None = Field(
        None, description="What later jobs of its batch call it in `needs`, `from` and `job://`"
    )
    needs: list[Annotated[str, AfterValidator(_parent), _NAME_HINT]] = Field(
        [], max_length=MAX_NEEDS, description="Jobs that must end first; `from` and `job://` inputs imply it"
    )
    when: Literal["success", "failure", "always"] | None = Field(
        None,
        description="How the jobs that it needs must have ended, or this one is cancelled. "
        "Default: `success`, or `failure` if it starts `from` a job with `after: freeze-on-failure`",
    )
    group: Short | None = Field(None, description="One job of a group runs at a time, in order")
    supersede: bool = Field(False, description="Cancel the older jobs of its `group`")
    delay: Annotated[Duration, Field(le=_LONGEST_TIMEOUT)] = Field(0, description="It starts no sooner")
    queue_timeout: Timeout | None = Field(
        None, description="It is cancelled unless it has started this long after its `delay`"
    )

    @model_validator(mode="after")
    def _check_waiting(self) -> Self:
        if self.when in ("failure", "always") and not self.parents:
            raise ValueError(
                f"`when: {self.when}` needs `from` with the id of a job, `needs` or a `job://` input"
            )
        if self.supersede and not self.group:
            raise ValueError("`supersede` needs `group`")
        return self

    @field_validator("artifacts", "needs", mode="before")
    @classmethod
    def _one_is_a_list(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("grade", mode="before")
    @classmethod
    def _a_command_is_a_grader(cls, given: object) -> object:
        return {"command": given} if isinstance(given, str | list | tuple) else given

    @model_validator(mode="after")
    def _check_grade(self) -> Self:
        if not (grade := self.grade):
            return self
        if any(item.read_only for item in grade.inputs):
            if self.service and not grade.template:
                raise ValueError("grade: a `service` takes no read-only inputs")
            if grade.sees != "artifacts" and any(item.read_only for item in self.inputs):
                raise ValueError(
                    f"with `sees: {grade.sees}`, only the job or its grader has read-only inputs"
                )
        if self.service and self.artifacts and grade.sees == "artifacts" and (self.cwd or "")[:1] != "/":
            raise ValueError(
                "to put a service's artifacts back in their places, `grade` needs an absolute `cwd`"
            )
        return self

    @model_validator(mode="after")
    def _check_service(self) -> Self:
        if self.service and (self.volumes or any(item.read_only for item in self.inputs)):
            raise ValueError(
                "`service` goes with neither `volumes` nor read-only inputs: "
                "a running container takes no new mounts"
            )
        return self

    @property
    def argv(self) -> list[str]:
        return argv_of(self.command)

    @property
    def all_inputs(self) -> list[Input]:
        """With its grader's."""
        return [*self.inputs, *(self.grade.inputs if self.grade else ())]

    def with_inputs(self, change: Callable[[list[Input]], list[Input]]) -> Self:
        """With its own and its grader's changed alike."""
        changed: dict[str, Any] = {"inputs": change(self.inputs)}
        if self.grade:
            changed["grade"] = self.grade.model_copy(update={"inputs": change(self.grade.inputs)})
        return self.model_copy(update=changed)

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys([*self._origin_job, *self.needs, *self.sources]))

    def with_parents(self, ids: Mapping[str, str]) -> Self:
        """With these names of jobs replaced."""

        def renamed(item: Input) -> Input:
            if not (job := item.job) or job not in ids:
                return item
            return item.model_copy(update={"source": item.source.replace(JOB + job, JOB + ids[job], 1)})

        needs, origin = (
            [ids.get(job, job) for job in self.needs],
            self.from_ and ids.get(self.from_, self.from_),
        )
        spec = self.with_inputs(lambda inputs: list(map(renamed, inputs)))
        return spec.model_copy(update={"from_": origin, "needs": needs})

    @property
    def grades_its_vm(self) -> bool:
        return self.grade is not None and self.grade.sees != "artifacts"

    @property
    def may_save_vm(self) -> bool:
        return self.after != "destroy" or self.grades_its_vm

    @property
    def may_be_preempted(self) -> bool:
        usual = self.priority <= PRIORITIES["low"] and not (self.network or self.secrets)
        return usual if self.preemptible is None else self.preemptible

    @property
    def uploads(self) -> list[str]:
        """The SHA-256 of every upload that the job reads. Those of its grader are not the job's."""
        return _hashes([*self.inputs, self.stdin] if isinstance(self.stdin, Upload) else self.inputs)
