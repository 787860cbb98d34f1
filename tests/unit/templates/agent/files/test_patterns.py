import json
import os

import pytest

from sandfleet_templates.agent import messages
from sandfleet_templates.agent.files.artifacts import Collector
from sandfleet_templates.agent.files.patterns import matches


@pytest.fixture
def cwd(tmp_path):
    cwd = tmp_path / "c[w]d"
    for name in ("a.txt", ".b.txt", "x[1]", "sub/c.txt", "sub/deep/d.log", "../beside"):
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).touch()
    (cwd / "link").symlink_to("sub")
    return cwd


def find(pattern, cwd):
    return sorted(os.path.relpath(path, cwd) for path in matches(pattern, str(cwd)) if path)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", [".b.txt", "a.txt"]),
        ("**/*.txt", [".b.txt", "a.txt", "sub/c.txt"]),
        ("**/**/**/d.log", ["sub/deep/d.log"]),
        ("./sub/deep/", ["sub/deep", "sub/deep/d.log"]),
        ("s?b/**", ["sub", "sub/c.txt", "sub/deep", "sub/deep/d.log"]),
        ("x[1]", ["x[1]"]),
        ("sub/../../beside", ["../beside"]),
        ("link", ["link"]),
        ("link/c.txt", []),
        ("link/**", []),
        ("a.txt/*", []),
    ],
)
def test_a_pattern_matches_without_following_links(cwd, pattern, expected):
    assert find(pattern, cwd) == expected


def test_the_working_folder_may_itself_be_a_link(cwd):
    assert find("*.txt", cwd / "link") == ["c.txt"]


def test_skipped_entries_are_bounded(tmp_path):
    for number in range(messages.MAX_SKIPPED + 20):
        os.mkfifo(tmp_path / str(number))
    entries = [json.loads(message[1]) for message in Collector(str(tmp_path), 0).run(["*"]) if message]
    assert len(entries) == messages.MAX_SKIPPED
    assert "unlisted" in entries[-1]["reason"]
