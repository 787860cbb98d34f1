import pytest

from sandfleet import InvalidRequest, JobSpec, check_job
from sandfleet.models.spec.grading import grader_of

FIXED = [{"source": "s3://bucket/tests", "path": "tests", "read_only": True}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"grade": {}}, "grade.command: is required"),
        ({"grade": " "}, "is empty"),
        ({"grade": {"command": "x", "see": "files"}}, "did you mean 'sees'"),
        ({"grade": {"command": "x", "sees": "all"}}, "'artifacts', 'files' or 'machine'"),
        ({"grade": {"command": "x", "timeout": 0}}, "must be more than 0"),
        ({"grade": {"command": "x", "inputs": "/no/such"}}, "grade: input /no/such"),
        ({"grade": {"command": "x", "sees": "files", "template": "base"}}, "takes no `template`"),
        ({"grade": {"command": "x", "env": {"A": "1"}, "secrets": "A"}}, "A is in both"),
        ({"grade": {"command": "x", "sees": "files", "inputs": FIXED}, "inputs": FIXED}, "only the job or"),
        ({"grade": {"command": "x", "inputs": FIXED}, "service": "app"}, "no read-only inputs"),
        ({"grade": "x", "service": "app", "artifacts": "out"}, "absolute `cwd`"),
    ],
)
def test_a_wrong_grade_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        check_job({"command": "true", **fields})


def test_a_grader_has_the_jobs_size_and_variables_and_none_of_its_reach():
    job = JobSpec.parse(
        {
            "command": "solve",
            "memory": "1G",
            "user": "nobody",
            "env": {"TASK": "7", "JUDGE": "none"},
            "secrets": ["KEY"],
            "network": {"allow": ["model.test"]},
            "volumes": [{"name": "v", "path": "/v"}],
            "files": {"a": "b"},
            "retries": 2,
            "max_faults": 0,
            "after": "freeze",
            "grade": {"command": ["check"], "secrets": "JUDGE"},
        }
    )
    grader = grader_of(job, "code@2")
    assert (grader.template, grader.memory, grader.env, grader.secrets) == (
        "code@2",
        1024,
        {"TASK": "7"},
        ["JUDGE"],
    )
    assert not any((grader.network, grader.volumes, grader.files, grader.retries, grader.user, grader.grade))
    assert (grader.after, grader.max_faults) == ("destroy", 3)


def test_a_job_waits_for_what_its_grader_takes():
    job = JobSpec.parse(
        {"command": "x", "grade": {"command": "y", "inputs": [{"source": "job://tests/t", "path": "t"}]}}
    )
    known = job.with_parents({"tests": (parent := "job_" + "0" * 25)})
    assert (job.parents, known.parents, grader_of(known, "code@2").parents) == (["tests"], [parent], [])
