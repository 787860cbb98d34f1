"""What a build sends of its folder, and what a check says of it."""

import os
import subprocess
import sys
import tarfile

import pytest

from sandfleet import check_build
from sandfleet.models.dockerfile.patterns import compile_glob
from sandfleet.transfer.builds.context import BuildContext
from sandfleet_cli.main import invoke


@pytest.fixture
def folder(tmp_path):
    names = [
        "a.log",
        "keep.log",
        "deep/b.log",
        "deep/c.pyc",
        "node_modules/x",
        "node_modules/kept/y",
        "main.py",
    ]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    rules = "# comment\r\n*.log\r\n!keep.log\r\n**/*.py[co]\r\n"
    rules += "/node_modules/\r\n!node_modules/kept\r\n.docker*\r\n"
    (tmp_path / "in/.dockerignore").write_bytes(b"\xef\xbb\xbf" + rules.encode())
    return tmp_path / "in"


def test_dockerignore_has_wildcards_and_exceptions(folder, tmp_path):
    BuildContext(folder, None).pack(tmp_path / "tar")
    with tarfile.open(tmp_path / "tar") as packed:
        found = {member.name for member in packed if member.isfile()}
    assert found == {"keep.log", "deep/b.log", "node_modules/kept/y", "main.py"}


@pytest.mark.parametrize(
    ("sources", "sent"),
    [
        (["main.py", "../deep/./b.log"], "deep deep/b.log main.py"),
        (["*.log", "n*/k*"], "keep.log node_modules node_modules/kept node_modules/kept/y"),
        (["deep/*.absent"], "deep"),
        (["deep/**/x", "deep/absent"], "deep deep/b.log"),
        (["[id]"], "[id]"),
        (["linked/b.log"], None),
        (["link*"], None),
        (["main.py", "."], None),
    ],
)
def test_only_what_the_sources_name_is_sent_unless_a_link_is_on_their_way(folder, tmp_path, sources, sent):
    def names(*sources):
        BuildContext(folder, None).pack(tmp_path / "tar", *sources)
        with tarfile.open(tmp_path / "tar") as packed:
            return " ".join(packed.getnames())

    (folder / "linked").symlink_to("deep")
    (folder / "[id]").touch()
    assert names(sources) == (sent or names())


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("**.log", "a/b/c.log", "a.log/b"),
        ("a/**", "a/b/c", "a"),
        ("a/**/b/**/c*", "a/b/x/b/cd", "a/xb/c"),
        ("*a*/b*c", "xaya/bcc", "x/a/bc"),
        ("[!a]", "!", "b"),
        ("a[^b]c", "axc", "a/c"),
        (r"\*[\]]", "*]", "a]"),
    ],
)
def test_patterns_are_gos(pattern, matched, unmatched):
    assert [bool(compile_glob(pattern).fullmatch(each)) for each in (matched, unmatched)] == [True, False]


def test_a_check_lists_what_the_build_needs_and_what_its_context_lacks(folder):
    (folder / "linked").symlink_to("/deep")
    (folder / "Dockerfile").write_text("""FROM image
        COPY main.py node_modules none* linked/b.log $FROM_THE_IMAGE /
        COPY main.py a.log absent /
        RUN --mount=source=deep/c.pyc,target=/c --mount=from=tools,source=/absent,target=/t x
        ADD https://a.test/file /
    """)
    found = check_build(context=folder)
    assert (found.accepted, found.images, found.hosts) == (True, ["image", "tools"], ["a.test"])
    assert list(map(str, found.missing_files)) == [
        "line 3, COPY: .dockerignore excludes 'a.log'",
        "line 3, COPY: there is no 'absent' in the context",
        "line 4, RUN: .dockerignore excludes '/deep/c.pyc'",
    ]


@pytest.mark.parametrize("arguments", [["app", "in"], ["in"], ["./in"], ["-f", "in/Dockerfile"]])
def test_the_command_checks_with_no_fleet_and_no_name(folder, monkeypatch, capsys, arguments):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("SANDFLEET_URL", "http://nobody.test")
    (folder / "Dockerfile").write_text("FROM image\nEXPOSE x\nUSER")
    assert invoke(["template", "build", "--check", *arguments]) == 125
    assert [line.split(", ")[0][-6:] for line in capsys.readouterr().err.splitlines()] == ["line 2", "line 3"]


def test_patterns_and_sources_name_the_same_files_in_an_ascii_locale(folder):
    (folder / "naïve").touch()
    (folder / ".dockerignore").write_text("naïve", encoding="utf-8")
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY naïve /", encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    argv = [sys.executable, "-m", "sandfleet_cli", "template", "build", "--check", folder]
    assert b".dockerignore excludes" in subprocess.run(argv, env=env, capture_output=True).stderr
