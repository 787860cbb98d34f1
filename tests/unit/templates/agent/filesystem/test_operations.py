"""The agent's file operations, on a folder of this machine."""

import errno
import os

import pytest

from sandfleet_templates.agent.filesystem import editing, listing, searching, walking, watching

FILES = ["a/b/c.py", "a/b/d.txt", "a/e.py", "a.b", "f.py", "g/\udcff\n"]
START = ("", 0, 1)


@pytest.fixture
def top(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("one\nTODO two\n")
    (tmp_path / "link").symlink_to("a")
    return tmp_path


def listed(top, after=""):
    request = {"cwd": str(top), "path": ".", "depth": 9, "mark": (after, 0, 1)}
    return [each["entry"]["path"] for each in listing.entries(request)]


def search(top, pattern="TODO", **fields):
    usual = {"path": ".", "glob": None, "literal": False, "ignore_case": False, "margin": 0, "mark": START}
    return list(filter(None, searching.search({"cwd": str(top), "pattern": pattern, **usual, **fields})))


def matches(records):
    return [each["match"] for each in records if "match" in each]


@pytest.mark.parametrize("at_once", [1, 2, 100])
def test_a_listing_goes_on_from_any_entry_even_one_that_is_gone(top, monkeypatch, at_once):
    monkeypatch.setattr(walking, "_NAMES_AT_ONCE", at_once)
    whole = listed(top)
    assert whole == [f"{top}/{name}" for name in ["a", "a/b", *FILES[:5], "g", FILES[5], "link"]]
    for at, path in enumerate(whole):
        assert listed(top, path) == whole[at + 1 :]
    (top / "a/b").rename(top / "a/0")
    assert listed(top, whole[2]) == whole[4:]


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("*.py", ["a/b/c.py", "a/e.py", "f.py"]),
        ("a/*.py", ["a/e.py"]),
        ("a/**/*.py", ["a/b/c.py", "a/e.py"]),
        ("./*.py", ["f.py"]),
        ("**/b/**", ["a/b/c.py", "a/b/d.txt"]),
        ("x/**", []),
    ],
)
def test_a_glob_is_for_names_unless_it_has_a_slash(top, glob, found):
    assert [each["path"] for each in matches(search(top, glob=glob))] == [f"{top}/{name}" for name in found]


def test_a_search_goes_on_from_any_of_its_marks(top, monkeypatch):
    monkeypatch.setattr(searching, "_BLOCK", 10)
    monkeypatch.setattr(searching, "_MARK_EVERY", 0)
    (top / "a/long").write_bytes(b"".join(b"TODO %d\r\n\n" % number for number in range(9)) + b"TODO \xff")
    (top / "binary").write_bytes(b"\0TODO\n")
    whole = search(top, r"^TODO \S+$")
    in_long = [(each["line"], each["text"]) for each in matches(whole) if each["path"].endswith("long")]
    assert in_long == [(2 * number + 1, f"TODO {number}") for number in range(9)] + [(19, "TODO \ufffd")]
    assert len(matches(whole)) == 10 + len(FILES)
    for at, record in enumerate(whole):
        if "mark" in record:
            assert matches(search(top, r"^TODO \S+$", mark=record["mark"])) == matches(whole[at:])


def test_a_long_line_is_cut_around_its_match(top):
    (top / "long").write_text("x" * 5000 + "NEEDLE" + "y" * 5000)
    [found] = matches(search(top, "needle", ignore_case=True, margin=10))
    assert (found["text"], found["cut"]) == ("x" * 210 + "NEEDLE" + "y" * 804, (True, True))


def test_a_slow_pattern_is_stopped(top, monkeypatch):
    monkeypatch.setattr(searching, "_SLOW", 0.02)
    (top / "slow").write_text("a" * 60 + "!")
    with pytest.raises(ValueError, match="too slow"):
        search(top, "(a+)+$")


def test_removing_follows_no_link_and_takes_any_depth(top):
    def remove(path):
        list(editing.remove({"cwd": str(top), "path": path, "recursive": True, "repeat": False}))

    fd = os.open(top / "g", os.O_RDONLY)
    os.symlink(top / "a", "out", dir_fd=fd)
    for _ in range(30):  # past the longest path
        os.mkdir("d" * 200, dir_fd=fd)
        fd, above = os.open("d" * 200, os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    os.close(fd)
    remove("g")
    remove("link/")
    for path in ("a/.", "a/b/.."):
        with pytest.raises(ValueError, match="must end in a name"):
            remove(path)
    assert listed(top) == [f"{top}/{name}" for name in ["a", "a/b", *FILES[:5]]]


def test_a_move_to_another_file_system_keeps_extended_attributes(tmp_path):
    (tmp_path / "old/inner").mkdir(parents=True)
    (tmp_path / "old/inner/file").touch()
    names = (".", "inner", "inner/file")
    try:
        for name in names:
            os.setxattr(tmp_path / "old" / name, "user.note", name.encode())
    except OSError as error:
        pytest.skip(f"the temporary folder takes no extended attributes: {error}")
    editing._move_by_copying(f"{tmp_path}/old", f"{tmp_path}/new")
    assert tuple(os.getxattr(tmp_path / "new" / name, "user.note").decode() for name in names) == names


def test_a_copy_that_fails_leaves_the_source_and_nothing_else(top, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    before = listed(top)
    monkeypatch.setattr(editing, "write_all", full)
    with pytest.raises(OSError, match="full"):
        editing._move_by_copying(f"{top}/a", f"{top}/g/a")
    assert listed(top) == before


def test_a_watch_follows_folders_that_come_and_go(top):
    records = watching.watch({"cwd": str(top), "path": "a", "recursive": True})

    def events():
        return [
            (e["event"]["kind"], os.path.relpath(e["event"]["path"], top))
            for e in iter(records.__next__, None)
        ]

    assert events() == [("ready", "a")]
    (top / "a/b").rename(top / "b")
    (top / "g").rename(top / "a/g")
    assert events() == [("moved", "a/b"), ("created", "a/g"), ("created", "a/g/\udcff\n")]
    (top / "b/c.py").unlink()
    (top / "a/g/\udcff\n").unlink()
    assert events() == [("removed", "a/g/\udcff\n")]


def test_a_watch_ends_when_its_folder_is_gone_without_a_word_from_the_kernel(top, monkeypatch):
    monkeypatch.setattr(watching, "_CHECK_EVERY", 0.01)
    records = watching.watch({"cwd": str(top), "path": "a/b", "recursive": True})
    assert next(records)["event"]["kind"] == "ready"
    (top / "a").rename(top / "z")
    assert [each["event"]["kind"] for each in records if each] == ["removed"]
