import pytest
import typer

from sandfleet import InvalidRequest
from sandfleet.models.spec.job import JobSpec
from sandfleet.transfer.inputs import draft
from sandfleet_cli.main import invoke
from sandfleet_cli.options.job import takes_a_job

app = typer.Typer()
app.command(context_settings={"allow_interspersed_args": False})(takes_a_job(lambda fields: fields))


def fields(*arguments):
    return app(list(map(str, arguments)), standalone_mode=False)


def test_every_field_of_a_job_has_a_flag():
    given = fields(
        *("-t", "base", "-e", "A=1=2", "--cwd", "/a", "--user", "7", "--stdin", "in", "--write", "f=x"),
        *("--input", "src:dst", "--artifact", "*.xml", "--cpus", "2", "--memory", "1G", "--disk", "2G"),
        *("--pids", "9", "--timeout", "1m", "--priority", "low", "--retries", "1", "--max-faults", "0"),
        *("--from", "job_" + "0" * 25, "--when", "always", "--disk-only"),
        *("--needs", "job_" + "1" * 25, "--group", "g", "--supersede", "--delay", "1m"),
        *("--queue-timeout", "1h", "--volume", "data:/data"),
        *("--after", "freeze", "--no-preemptible", "--service", "app", "--grade", "check"),
        *("--allow", "a.test", "--secret", "KEY", "--disk-rate", "1M", "--network-rate", "1M"),
        *("-l", "k=v", "--idempotency-key", "once", "--webhook", "https://a.test", "--", "ls", "-l"),
    )
    assert given.keys() == set(JobSpec.names()) - {"name"}  # which tells the lines of a batch apart
    spec = JobSpec.parse({**given, "inputs": [], "service": None})
    assert (spec.command, spec.env, spec.files) == (["ls", "-l"], {"A": "1=2"}, {"f": "x"})
    assert (spec.memory, spec.timeout, spec.priority, spec.max_faults) == (1024, 60, 10, 0)


def test_flags_that_are_not_given_leave_the_defaults_alone():
    assert fields("-c", "echo hi") == {"command": "echo hi"}


def test_a_bare_name_copies_the_callers_variable(monkeypatch):
    monkeypatch.setenv("OURS", "value")
    assert fields("-e", "OURS", "true")["env"] == {"OURS": "value"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("src", {"source": "src"}),
        ("src:/app", {"source": "src", "path": "/app"}),
        ("s3://bucket/key", {"source": "s3://bucket/key"}),
        ("s3://bucket/key:here", {"source": "s3://bucket/key", "path": "here"}),
        ("job://build", {"source": "job://build"}),
        ("job://build/dist:here", {"source": "job://build/dist", "path": "here"}),
        ("12:30.log", {"source": "12:30.log"}),
        ("12:30.log:log", {"source": "12:30.log", "path": "log"}),
    ],
)
def test_an_input_splits_at_its_last_colon_unless_a_file_has_that_name(text, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "12:30.log").touch()
    assert fields("--input", text, "true")["inputs"] == [expected]


def test_flags_add_to_a_files_lists_and_mappings_and_replace_the_rest(tmp_path):
    (file := tmp_path / "job.yaml").write_text("command: [a]\nenv: {A: 1, B: 1}\nartifacts: one\ncpus: 2")
    assert fields("-f", file, "-e", "B=2", "--artifact", "two", "--cpus", "3", "b") == {
        "command": ["b"],
        "env": {"A": "1", "B": "2"},
        "artifacts": ["one", "two"],
        "cpus": "3",
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a command"),
        (["-c", "a", "b"], "not both"),
        (["-i", "--stdin", "a", "b"], "not both"),
        (["--volume", "data", "b"], "needs a name and a path"),
        (["--cache", "k:/p:exclusive", "b"], "has a `mode` already, so remove 'exclusive'"),
        (["-l", "bare", "b"], "--label 'bare' has no '='"),
        (["-e", "NO_SUCH_VARIABLE", "b"], "no variable of that name"),
    ],
)
def test_contradictory_or_incomplete_flags_are_refused(arguments, cause):
    with pytest.raises(InvalidRequest, match=cause):
        fields(*arguments)


def test_volumes_and_caches_add_to_those_of_a_file(tmp_path):
    (file := tmp_path / "job.yaml").write_text("command: a\nvolumes: own:/own")
    flags = "--volume", "v:/v:read_only", "--cache", "pip-a=1:~/.cache:fallback=pip-a=:save=false"
    job, _ = draft(fields("-f", file, *flags))
    assert [tuple(dict(each).values()) for each in JobSpec.parse(job).volumes] == [
        ("own", "/own", "exclusive", None, True),
        ("v", "/v", "read_only", None, True),
        ("pip-a=1", "~/.cache", "cache", "pip-a=", False),
    ]


@pytest.mark.parametrize(
    ("written", "source", "path"),
    [
        ("job://build", "job://build", "."),
        ("job://build:all", "job://build", "all"),
        ("job://build/dist/a.whl", "job://build/dist/a.whl", "dist/a.whl"),
        ("job://build/dist:/in", "job://build/dist", "/in"),
        ("'job://build/12:30.log:'", "job://build/12:30.log", "12:30.log"),
        ("{source: 'job://build/12:30.log'}", "job://build/12:30.log", "12:30.log"),
        ("{source: job://build/dist/, path: in}", "job://build/dist/", "in"),
    ],
)
def test_another_jobs_artifacts_are_named_and_not_uploaded(written, source, path, tmp_path):
    (file := tmp_path / "job.yaml").write_text(f"command: a\ninputs:\n  - {written}")
    job, uploads = draft(fields("-f", file))
    assert (job["inputs"], uploads) == ([{"source": source, "path": path}], [])


def test_a_build_argument_without_a_value_is_blamed_on_its_own_flag(capsys):
    assert invoke(["template", "build", "--check", "--base", "base", "--build-arg", "NO_SUCH_NAME"]) == 125
    assert "--build-arg 'NO_SUCH_NAME' has no '='" in capsys.readouterr().err
