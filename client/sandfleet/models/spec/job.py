"""A job as the server accepts it. The SDK, job files and the CLI all end in this model."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, Tag, field_validator, model_validator

from .fields import (
    LONGEST_TIMEOUT,
    Command,
    Environment,
    GuestPath,
    SecretName,
    ServiceName,
    Short,
    Timeout,
    argv_of,
    text_or,
)
from .inputs import JOB, Input, Upload, upload_hashes
from .machine import MachineSpec, check_secrets, with_short_forms
from .network import Network
from .references import NAME_HINT, check_name, check_parent
from .units import PRIORITIES
from .validation import Count, Duration, RequestModel, Text

MAX_NEEDS = 10_000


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
        return with_short_forms(fields, cls.names())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.sees != "artifacts":
            raise ValueError(f"with `sees: {self.sees}` it runs on the job's disk, so it takes no `template`")
        check_secrets(self.env, self.secrets)
        return self


class JobSpec(MachineSpec):
    command: Command
    service: ServiceName | None = None
    stdin: (
        Annotated[Annotated[Text, Tag("[text]")] | Annotated[Upload, Tag("[upload]")], text_or("[upload]")]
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
    name: Annotated[str, AfterValidator(check_name), NAME_HINT] | None = Field(
        None, description="What later jobs of its batch call it in `needs`, `from` and `job://`"
    )
    needs: list[Annotated[str, AfterValidator(check_parent), NAME_HINT]] = Field(
        [], max_length=MAX_NEEDS, description="Jobs that must end first; `from` and `job://` inputs imply it"
    )
    when: Literal["success", "failure", "always"] | None = Field(
        None,
        description="How the jobs that it needs must have ended, or this one is cancelled. "
        "Default: `success`, or `failure` if it starts `from` a job with `after: freeze-on-failure`",
    )
    group: Short | None = Field(None, description="One job of a group runs at a time, in order")
    supersede: bool = Field(False, description="Cancel the older jobs of its `group`")
    delay: Annotated[Duration, Field(le=LONGEST_TIMEOUT)] = Field(0, description="It starts no sooner")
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
        return upload_hashes([*self.inputs, self.stdin] if isinstance(self.stdin, Upload) else self.inputs)
