import json

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.spec.job import JobSpec
from sandfleet_cli.options.job_file import load_job, read_jobs


@pytest.fixture
def load(tmp_path):
    def load(content, name="job.yaml"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job(path)

    return load


def test_yaml_values_stay_as_typed(load):
    job = load("command: [true, null]\nenv: {A: no, B: 1.10, C: 010, D: 2024-01-02, E: , F: 1:30}\ncwd:")
    spec = JobSpec.parse(job)
    assert (spec.command, spec.cwd) == (["true", "null"], None)
    assert list(spec.env.values()) == ["no", "1.10", "010", "2024-01-02", "", "1:30"]


def test_json_values_stay_as_typed(load):
    job = load('{"command": ["sleep", 1.10], "env": {"A": true}, "cpus": 2, "memory": 1.024e3}', "job.json")
    spec = JobSpec.parse(job)
    assert (spec.command, spec.env, spec.cpus, spec.memory) == (["sleep", "1.10"], {"A": "true"}, 2, 1024)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_gives_the_same_script(load, encoding):
    assert load("command: |\r\n  echo ü\r\n  ls".encode(encoding)) == {"command": "echo ü\nls\n"}


def test_local_inputs_start_at_the_files_folder(load, tmp_path):
    job = load("command: ls\ninputs: [., data, {source: /abs, path: x}, s3://bucket/key]")
    assert job["inputs"] == [
        {"source": str(tmp_path), "path": "."},
        {"source": str(tmp_path / "data"), "path": "data"},
        {"source": "/abs", "path": "x"},
        "s3://bucket/key",
    ]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("job.yaml", "", "must hold the fields of one job"),
        ("job.yaml", "- command: a", "must hold the fields of one job"),
        ("job.yaml", "command: a\ncommand: b", "line 2: 'command' is given twice"),
        ("job.yaml", "command: a\nenv:\n\tA: b", "line 3: not valid YAML"),
        ("job.yaml", "command: a\n---\ncommand: b", "line 2: not valid YAML: expected a single document"),
        ("job.yaml", "command: a\ncpus:\xa02\nuser: b", "no-break spaces"),
        ("job.yaml", "command: &self [*self]", "nested too deeply"),
        pytest.param("job.yaml", ALIAS_BOMB, "more than 100000 values", id="alias bomb"),
        ("job.yaml", b"command: caf\xe9", "line 1: not UTF-8"),
        ("job.json", '{"command": "a",\n}', "line 2: not valid JSON"),
        ("job.json", '{"command": "a", "command": "b"}', "'command' is given twice"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_and_cause(load, name, content, cause):
    with pytest.raises(InvalidRequest, match=f"{name}.*{cause}"):
        load(content, name)


JSON_JOB = r'{"command": "echo \ud83d\ude00 ] {", "timeout": 9.05E+01, "env": {"A": null}}'
ITS_FIELDS = {"command": "echo \N{GRINNING FACE} ] {", "timeout": "90.5", "env": {"A": None}}


@pytest.mark.parametrize("name", ["jobs.json", "jobs.yaml", "63"])
def test_a_json_list_of_jobs_is_read_as_json_with_the_line_of_each(tmp_path, name):
    second = json.dumps({"command": ["a", "b"]}, indent=1)
    (path := tmp_path / name).write_text(f"\n[\n{JSON_JOB},\n\n{second}, 7,\n{JSON_JOB}]")
    lines, parsers = zip(*read_jobs(path), strict=True)
    assert lines == (3, 5, 10, 11)
    assert [parsers[n]() for n in (0, 1, 3)] == [ITS_FIELDS, {"command": ["a", "b"]}, ITS_FIELDS]
    with pytest.raises(InvalidRequest, match="each entry must hold the fields of one job"):
        parsers[2]()
