import hashlib
import os
import shutil
import tarfile
from contextlib import ExitStack

import pytest

from sandfleet import HostError, InvalidRequest
from sandfleet.transfer.checkout import parts
from sandfleet.transfer.inputs import draft
from sandfleet.transfer.packing import pack
from sandfleet.transfer.shared_inputs import SharedInputs
from tests.support.checkouts import ISOLATED, git, repository, write


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    for name, value in {**ISOLATED, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}.items():
        monkeypatch.setenv(name, value)


def sent(folder, checkout=True):
    """The members by name, and the hashes of the uploads."""
    members, hashes = {}, []
    _, uploads = draft({"command": "true", "inputs": [{"source": folder, "checkout": checkout}]})
    with ExitStack() as stack:
        for local in uploads:
            packed = pack(local, 2**30, stack)
            packed.file.seek(0)
            with tarfile.open(fileobj=packed.file) as tar:
                members |= {member.name: member for member in tar}
            hashes.append(packed.sha256)
    return members, hashes


def names(folder):
    return set(sent(folder)[0])


def test_git_decides_what_goes_in(tmp_path):
    tracked = {
        ".gitignore": "*.log\n!keep.log\nbuild/\n",
        "src/.gitignore": "/local\n",
        "old.log": "",
        "gone": "",
    }
    folder = repository(tmp_path, tracked)
    (folder / "gone").unlink()
    ignored = ["new.log", "build/keep.log", "src/local", "mine"]
    untracked = ["keep.log", "local", "src/deep/local", "odd \n\tnäme"]
    write(folder, dict.fromkeys(ignored + untracked, "") | {".git/info/exclude": "mine"})
    assert names(folder) == {".gitignore", "src/.gitignore", "old.log", *untracked}
    assert names(folder / "src") == {".gitignore", "deep/local"}


def test_submodules_and_worktrees_go_in_without_any_git_folder(tmp_path, monkeypatch):
    library = repository(tmp_path / "library", {".gitignore": "*.o", "lib.c": ""})
    folder = repository(tmp_path / "project", {"main.c": ""})
    git(folder, "submodule", "add", library, "lib")
    git(folder, "commit", "-m", "Add the library")
    git(folder, "worktree", "add", tmp_path / "worktree")
    write(folder, {"lib/lib.o": "", "lib/new.c": ""})
    repository(folder / "stranger", {"theirs": ""})
    monkeypatch.setenv("GIT_DIR", str(library / ".git"))  # as in a hook
    assert names(folder) == {".gitmodules", "main.c", "lib", "lib/.gitignore", "lib/lib.c", "lib/new.c"}
    members, _ = sent(tmp_path / "worktree")
    assert (set(members), members["lib"].isdir()) == ({".gitmodules", "main.c", "lib"}, True)


def test_no_link_is_followed_even_where_the_index_lists_files_below_it(tmp_path):
    folder = repository(tmp_path / "project", {"docs/private": ""})
    write(tmp_path, {"outside/private": "not for the guest"})
    shutil.rmtree(folder / "docs")
    (folder / "docs").symlink_to("../outside")
    assert [(name, member.linkname) for name, member in sent(folder)[0].items()] == [("docs", "../outside")]


def test_a_fresh_clone_gives_the_same_uploads(tmp_path):
    folder = repository(tmp_path / "project", {"a/b": "1", "run": "2"})
    (folder / "run").chmod(0o700)
    git(folder, "commit", "-am", "Make it executable")
    git(tmp_path, "clone", folder, "clone")
    os.utime(tmp_path / "clone/a/b", (5, 5))
    (tmp_path / "clone/a/b").chmod(0o664)
    members, hashes = sent(tmp_path / "clone")
    assert hashes == sent(folder)[1]
    assert [member.mode for member in members.values()] == [0o644, 0o755]


def test_a_changed_file_changes_few_of_the_uploads(tmp_path):
    git(tmp_path, "init")
    write(tmp_path, {f"file-{n}": str(n) * 100_000 for n in range(10, 50)})
    members, before = sent(tmp_path)
    write(tmp_path, {"file-30": "changed"})
    assert (len(members), len(before) > 4) == (40, True)
    assert len(set(sent(tmp_path)[1]) - set(before)) == 1


@pytest.mark.parametrize(("count", "size"), [(1, 0), (20_000, 5000), (2000, 2**20), (500, 2**31)])
def test_parts_are_few_and_hold_each_file_once(count, size):
    sizes = {hashlib.md5(b"%d" % n).hexdigest(): size for n in range(count)}
    found = list(parts(sizes))
    assert [name for part in found for name in part] == sorted(sizes)
    assert len(found) <= 64


def test_without_the_field_a_folder_still_goes_in_whole(tmp_path):
    folder = repository(tmp_path, {".gitignore": "*"})
    write(folder, {"ignored": ""})
    assert {"ignored", ".git/config"} <= set(sent(folder, checkout="false")[0])


@pytest.mark.parametrize(
    ("source", "checkout", "says"),
    [
        ("plain", True, "checkout plain: git says: .*git"),
        ("plain/file", "yes", "not a local folder"),
        ("s3://bucket/folder/", True, "not a local folder"),
        ("project/build", True, "git ignores all"),
        ("missing", True, "No such file"),
        ("project", "perhaps", "true or false"),
    ],
)
def test_what_cannot_be_a_checkout_is_refused(tmp_path, monkeypatch, source, checkout, says):
    monkeypatch.chdir(tmp_path)
    repository(tmp_path / "project", {".gitignore": "build"})
    write(tmp_path, {"plain/file": "", "project/build/file": ""})
    with pytest.raises(InvalidRequest, match=says):
        sent(source, checkout)


def test_a_missing_git_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(HostError, match="git is not installed"):
        sent(tmp_path)


def test_a_batch_lists_a_checkout_once_and_leaves_its_own_outputs_out(tmp_path):
    write(repository(tmp_path, {"a": "1"}), {"results.jsonl": "{}"})
    folders = SharedInputs(watch=False, without=[tmp_path / "results.jsonl"]).folders
    for late in ("b", "c"):
        _, [part] = draft({"command": "true", "inputs": [{"source": tmp_path, "checkout": True}]}, folders)
        assert part.names == ("a",)
        write(tmp_path, {late: "2"})
