"""Every file that users write reads the same, however their editor saved it."""

import json
import tarfile

import pytest

from sandfleet import InvalidRequest
from sandfleet.models.dockerfile.syntax import instructions
from sandfleet.models.local import config
from sandfleet.models.local.env_file import read_env_file
from sandfleet.models.local.textfile import read_text
from sandfleet.models.spec.job import JobSpec
from sandfleet.transfer.builds.context import BuildContext
from sandfleet_cli.options.job import variables
from sandfleet_cli.options.job_file import load_job, load_mapping

TYPED = {"PORT": "8080", "DEBUG": "no", "V": "1.10", "X": "010", "WHO": "Zoë"}
AS_YAML = "".join(f"  {name}: {value}\n" for name, value in TYPED.items())


def job(path):
    spec = JobSpec.parse(load_job(path))
    return spec.env, spec.labels


def settings(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDFLEET_CONFIG", str(path))
        return config.file_settings()


def context(path):
    for name in ("kept", "a.pyc", "naïve"):
        path.with_name(name).touch()
    BuildContext(path.parent, None).pack(out := path.with_name("out.pyc"))
    with tarfile.open(out) as tar:
        return tar.getnames()


FORMATS = {
    "job.yaml": (job, f"command: ls\nenv:\n{AS_YAML}labels:\n{AS_YAML}", (TYPED, TYPED)),
    "job.json": (job, json.dumps({"command": "ls", "env": TYPED}, indent="\t") + "\n", (TYPED, {})),
    "policy.yaml": (lambda path: load_mapping(path, "a policy"), "cpus: 4\nx: é\n", {"cpus": "4", "x": "é"}),
    "config.toml": (settings, 'home = "/é"\nslots = 4\n', {"home": "/é", "slots": 4}),
    ".env": (read_env_file, "".join(f"{name}={value}\n" for name, value in TYPED.items()), TYPED),
    "Dockerfile": (
        lambda path: [str(each) for each in instructions(read_text(path, keep_line_endings=True))],
        "FROM code\nRUN echo é \\\n  && ls\n",
        ["FROM code", "RUN echo é && ls"],
    ),
    ".dockerignore": (context, "*.pyc\nnaïve\n", [".dockerignore", "kept"]),
}
SAVED = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "two marks": lambda text: f"\ufeff{text}".encode("utf-8-sig"),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16LE without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-16BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n\n").encode(),
    "trailing blanks": lambda text: text.replace("\n", " \t\n\t\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, saved):
    read, text, expected = FORMATS[name]
    (path := tmp_path / name).write_bytes(SAVED[saved](text))
    assert read(path) == expected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "content",
    [
        b"\n\ncaf\xe9",
        b"\xef\xbb\xbf\r\r\xe9",
        b"\n\r\n" + "A=1".encode("utf-16-le"),
        b"\xff\xfe\n\0\n\1\n\0\0\xdc",
    ],
    ids=["Latin-1", "mark and CR", "mixed", "broken UTF-16"],
)
def test_another_encoding_is_refused_with_its_line(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=f"{name}, line 3: not UTF-8 or UTF-16"):
        FORMATS[name][0](path)


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("job.yaml", "command: a\nenv:\n\tA: b", "line 3: .*a tab where only spaces may stand"),
        ("job.yaml", "command: a\nenv:\n  A: !hunter2", "line 3: .*put the value in quotes"),
        ("job.yaml", "command: a\nartifacts: *.xml", "line 2: .*starts with \\* in quotes"),
        ("job.yaml", "command: ééééé\nenv:\n\tA: b", "line 3: .*a tab where only spaces may stand"),
        ("job.yaml", "command: éééééééé\nuser: \x1b\na: b\nc: d", "line 2: .*#x001b"),
        pytest.param("job.yaml", "command: " + "[" * 200_000, "nested too deeply", id="deep"),
        ("job.yaml", "command: a\nuser: \x1b", "line 2: .*#x001b"),
        ("job.json", '{"a": {"b": "}{"},\n"b": {"c": 1,\n"\\u0063": 2}}', "line 3: 'c' is given twice"),
        ("job.json", '{\n"command": \u201ca\u201d}', "line 2: .*curly quotes"),
        ("config.toml", "slots = 1\nslots = 2\n", "Cannot overwrite a value .at line 2"),
        ("config.toml", "\nslots =\xa01", "line 2.*no-break spaces"),
        (".env", "A=1\n\n\nA=2", "line 4: 'A' is given twice"),
        (".env", "A=1\n\nB: hunter2", "line 3: not like NAME=VALUE"),
        (".env", '# a\nB="hunter2\nC=1', "line 2: not like NAME=VALUE"),
        (".env", "A=1\nhunter2", "line 2: has no '='"),
        (".dockerignore", "a\n\n[z-a]", "line 3: .*wrong .range"),
    ],
)
def test_what_is_ambiguous_is_refused_with_file_line_and_cause(tmp_path, name, text, says):
    (path := tmp_path / name).write_bytes(text.encode())
    with pytest.raises(InvalidRequest, match=f"{name}.*{says}") as caught:
        FORMATS[name][0](path)
    assert "hunter2" not in str(caught.value).removeprefix(str(path))


def test_yaml_takes_tabs_that_do_not_indent(tmp_path):
    (path := tmp_path / "job").write_text("command:\t|\n  a\tb\nartifacts: [\n\tout,\n]\t# a comment\n")
    assert load_job(path) == {"command": "a\tb\n", "artifacts": ["out"]}


def test_yaml_takes_tabs_after_a_dash_and_on_an_empty_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text('command:\n-\techo\n-\t"é"\n  \t\n \t# why\ncpus: 2\n')
    assert load_job(path) == {"command": ["echo", "é"], "cpus": "2"}


def test_a_line_of_blanks_in_a_block_of_text_keeps_its_tab(tmp_path):
    (path := tmp_path / "job").write_text("command: |\n  a\n  \t\n  \t# b\n\t# a comment\ncwd: c\n")
    assert load_job(path) == {"command": "a\n\t\n\t# b\n", "cwd": "c"}


def test_a_block_of_text_may_start_with_a_tab(tmp_path):
    (path := tmp_path / "job").write_text("files:\n  table.tsv: |\n    \tcount\n    a\t1\n")
    assert load_job(path) == {"files": {"table.tsv": "\tcount\na\t1\n"}}


def test_an_env_file_is_read_like_a_shells_but_expands_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "copied")
    lines = ["export A='x y' # note", 'B="1\n2"', "C=${MINE}", "D = a#b=c", "E=", "MINE # note", r"F=C:\new"]
    (path := tmp_path / ".env").write_text("\n".join(lines))
    expected = {
        "A": "x y",
        "B": "1\n2",
        "C": "${MINE}",
        "D": "a#b=c",
        "E": "",
        "MINE": "copied",
        "F": r"C:\new",
    }
    assert read_env_file(path) == expected


def test_later_env_files_and_then_flags_override(tmp_path):
    (first := tmp_path / "first").write_text("A=1\nB=1\nC=1")
    (second := tmp_path / "second").write_text("B=2\nC=2")
    assert variables(["C=3"], [first, second]) == {"A": "1", "B": "2", "C": "3"}
