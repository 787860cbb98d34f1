import pytest

from sandfleet import InvalidRequest
from sandfleet.models.spec.job import JobSpec

UPLOAD = "upload:" + "a" * 64
LONGEST_ARGUMENT = 128 * 1024 - 1


def job(**fields):
    return JobSpec.parse({"command": "true", **fields})


def refusal(**fields):
    with pytest.raises(InvalidRequest) as caught:
        job(**fields)
    return str(caught.value)


def names(count):
    return {f"n{number}": "" for number in range(count)}


def test_the_defaults():
    spec = job()
    assert (spec.template, spec.cpus, spec.memory, spec.disk, spec.pids) == ("code", 1, 512, 4096, 1024)
    assert (spec.timeout, spec.priority, spec.retries, spec.max_faults) == (600, 50, 0, 3)


def test_null_means_the_default():
    assert job(**dict.fromkeys(JobSpec.model_fields.keys() - {"command"})) == job()


def test_a_string_runs_in_a_shell_and_a_list_is_argv():
    assert job(command="a | b").argv == ["/bin/sh", "-c", "a | b"]
    assert job(command=("sleep", 1, "")).argv == ["sleep", "1", ""]


def test_a_job_survives_the_wire():
    spec = job(memory="1.5G", timeout="250ms", priority="low", stdin={"source": UPLOAD}, artifacts="out")
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec
    assert JobSpec.parse(spec.model_dump(mode="json", exclude_defaults=True)) == spec


LIMITS = [
    ("cpus", 1, 0),
    ("cpus", 255, 256),
    ("memory", 128, 127),
    ("memory", 2**31, 2**31 + 1),
    ("disk", 64, 63),
    ("disk", 2**31, 2**31 + 1),
    ("pids", 1, 0),
    ("pids", 4_194_304, 4_194_305),
    ("timeout", "1ms", 0),
    ("timeout", "30d", "30d1s"),
    ("priority", 100, 101),
    ("retries", 0, -1),
    ("retries", 100, 101),
    ("max_faults", 0, -1),
    ("max_faults", 100, 101),
    ("command", "x" * LONGEST_ARGUMENT, "é" * (LONGEST_ARGUMENT // 2 + 1)),
    ("template", "x" * 256, "x" * 257),
    ("user", "x" * 256, "x" * 257),
    ("cwd", "x" * 4096, "x" * 4097),
    ("idempotency_key", "x" * 256, "x" * 257),
    ("idempotency_key", "x", ""),
    ("env", names(1000), names(1001)),
    ("env", {"A": "x" * 100_000}, {"A": "x" * (LONGEST_ARGUMENT + 1)}),
    ("files", names(1000), names(1001)),
    ("labels", names(64), names(65)),
    ("labels", {"a": "x" * 1024}, {"a": "x" * 1025}),
    ("artifacts", ["a"] * 100, ["a"] * 101),
    ("inputs", [{"source": UPLOAD, "path": "a"}] * 1000, [{"source": UPLOAD, "path": "a"}] * 1001),
    ("webhook", "https://a.test/".ljust(2048, "x"), "https://a.test/".ljust(2049, "x")),
]


@pytest.mark.parametrize(("field", "last", "past"), LIMITS, ids=[field for field, *_ in LIMITS])
def test_a_limit_is_exact_and_its_refusal_is_short_and_names_the_field(field, last, past):
    job(**{field: last})
    message = refusal(**{field: past})
    assert message.startswith(field)
    assert len(message) < 200


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"command": None}, "command: is required"),
        ({"command": " "}, "command: is empty"),
        ({"command": []}, "command: is empty"),
        ({"command": ["", "a"]}, "command: is empty"),
        ({"command": "a\0b"}, "command: contains a NUL"),
        ({"command": ["a", "\0"]}, "command.1: contains a NUL"),
        ({"command": "\ud800"}, "command"),
        ({"from": ""}, "from: '' is not the id of a job or a snapshot"),
        ({"template": ""}, "template: is empty"),
        ({"user": "a" * 257}, "user: is longer than 256 characters"),
        ({"cpus": True}, "must be a number, not true"),
        ({"cpus": 0.5}, "cpus"),
        ({"memory": 4 * 1024**3}, "a bare number is MiB, not bytes"),
        ({"env": {"A=B": "c"}}, "contains '='"),
        ({"env": {"": "c"}}, "env"),
        ({"inputs": [{"source": "/etc/hosts", "path": "a"}]}, "the server cannot read your files"),
        ({"inputs": [{"source": "s3://bucket", "path": "a"}]}, "s3://bucket/key"),
        ({"inputs": [{"source": "s3://bucket/a/../b", "path": "a"}]}, "`..` part"),
        ({"inputs": [{"source": "s3://bucket/a/", "path": "a", "archive": True}]}, "cannot be an archive"),
        ({"webhook": "ftp://a.test"}, "http:// or https://"),
        ({"webhook": "http://a.test/\r\nx"}, "http:// or https://"),
        ({"webhook": "http://a.test:99999"}, "webhook"),
        ({"webhook": "http://me:pw@a.test"}, "user name or password"),
    ],
)
def test_a_mistake_is_named(fields, says):
    assert says in refusal(**fields)


def test_an_unknown_field_suggests_the_nearest():
    assert refusal(memroy=1) == "unknown field 'memroy'; did you mean 'memory'?"
    assert "did you mean 'timeout'?" in refusal(TIMEOUT=1)
    assert "inputs.0: unknown field 'pth'; did you mean 'path'?" in refusal(inputs=[{"pth": "a"}])
    assert "the names are: after, artifacts, command" in refusal(zzz=1)


def test_many_mistakes_make_one_line_that_quotes_no_variable():
    message = refusal(env={f"V{number}": "hunter2\0" for number in range(9)})
    assert message.endswith("; and 4 more")
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"disk_rate": "fast"}, "disk_rate"),
        ({"network": {"alow": ["a.test"]}}, "did you mean 'allow'"),
        ({"network": {"allow": ["https://a.test/"]}}, "URLs, ranges and IPv6"),
        ({"network": {"allow": ["a.*.test"]}}, "a wildcard is"),
        ({"network": {"allow": ["a.test:0"]}}, "port from 1"),
        ({"network": {"allow": ["2130706433"]}}, "neither a host name nor"),
        ({"network": {"packages": ["PyPI"]}}, "packages"),
        ({"secrets": ["KEY"], "env": {"KEY": "x"}}, "both `env` and `secrets`"),
    ],
    ids=str,
)
def test_a_wrong_network_rate_or_secret_is_named(fields, cause):
    assert cause in refusal(**fields)


def test_a_field_may_ask_for_nothing():
    assert job(network="none", secrets=[]) == job()


def test_uploads_are_listed_once_each():
    inputs = [{"source": source, "path": "a"} for source in (UPLOAD, UPLOAD, "s3://bucket/key")]
    assert job(inputs=inputs, stdin={"source": "upload:" + "b" * 64}).uploads == ["a" * 64, "b" * 64]
