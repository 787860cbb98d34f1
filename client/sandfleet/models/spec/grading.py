"""A job's grader, as the job of its own that the fleet runs for it."""

from typing import Literal

from .job import JobSpec

SCORE_VARIABLE = "SANDFLEET_SCORE"
_INHERITED = ("cwd", "pids", "disk_rate", "network_rate", "priority", "preemptible", "labels")
_SIZE = {"cpus", "memory", "disk"}


class GraderSpec(JobSpec):
    sees: Literal["artifacts", "files", "machine"]
    job_artifacts: list[str]  # the patterns of the job that it grades

    @property
    def parents(self) -> list[str]:
        """It waits only for its job, which has waited for all that both need."""
        return []


def grader_of(job: JobSpec, template: str) -> GraderSpec:
    """`template` is the job's, pinned. A grader's own may be a Compose stack, which brings its size."""
    grade = job.grade
    assert grade
    inherited = (*_INHERITED, *(_SIZE & job.model_fields_set if grade.template else (*_SIZE, "service")))
    env = {name: value for name, value in job.env.items() if name not in grade.secrets} | grade.env
    fields = {name: getattr(job, name) for name in inherited} | dict(grade)
    fields |= {"template": grade.template or template, "env": env, "job_artifacts": job.artifacts}
    return GraderSpec.parse(fields)
