"""Each test unpacks what would be uploaded, and asks git the same there as in the source."""

import os
import subprocess
import tarfile
from contextlib import ExitStack

import pytest

from sandfleet import InvalidRequest
from sandfleet.transfer.history.settings import public_url
from sandfleet.transfer.inputs import draft
from sandfleet.transfer.packing import pack
from sandfleet.transfer.shared_inputs import SharedInputs
from tests.support.checkouts import ISOLATED, git, repository, write


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    for name, value in {**ISOLATED, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}.items():
        monkeypatch.setenv(name, value)


def uploads(folder, history="all", folders=None):
    job = {"command": "true", "inputs": [{"source": folder, "checkout": True, "history": history}]}
    return draft(job, folders)[1]


def hashes(folder):
    with ExitStack() as stack:
        return [pack(local, 2**30, stack).sha256 for local in uploads(folder)]


@pytest.fixture
def send(tmp_path_factory):
    def send(folder, history="all"):
        guest = tmp_path_factory.mktemp("guest")
        with ExitStack() as stack:
            for local in uploads(folder, history):
                (file := pack(local, 2**30, stack).file).seek(0)
                with tarfile.open(fileobj=file) as tar:
                    tar.extractall(guest, filter="tar")
        git(guest, "fsck", "--strict")
        return guest

    return send


def commit(folder, files, message="More"):
    write(folder, files)
    git(folder, "add", ".")
    git(folder, "commit", "-m", message)


def assert_alike(guest, runner, *commands):
    for command in commands or ("status -sb", "describe --dirty", "log --format=%H%s", "diff HEAD"):
        assert git(guest, *command.split()) == git(runner, *command.split()), command


def all_objects(folder):
    return git(folder, "cat-file", "--batch-all-objects", "--batch")


@pytest.fixture
def project(tmp_path):
    """Five commits in a line, with a tag on the first and on the third."""
    folder = repository(tmp_path / "project", {"a": "0", "b": "b", "c": "c", "empty": ""})
    git(folder, "tag", "-am", "First", "v0.1")
    for number in range(1, 5):
        commit(folder, {"a": f"version {number}\n", "sub/s": f"inner {number}\n"})
    git(folder, "tag", "-am", "Second", "v1.0", "HEAD~2")
    git(folder, "tag", "light", "HEAD~1")
    return folder


def test_status_shows_what_is_staged_changed_and_new(project, send):
    write(project, {"a": "staged", "announced": "soon", "staged-empty": "", "odd \n\tnäme": "x", "new": ""})
    git(project, "add", "a", "staged-empty", "odd \n\tnäme")
    git(project, "add", "--intent-to-add", "announced")
    git(project, "mv", "b", "moved")
    git(project, "update-index", "--assume-unchanged", "empty")
    write(project, {"a": "changed again", "empty": "hidden"})
    (project / "c").unlink()
    (project / "sub/s").chmod(0o755)
    assert_alike(guest := send(project), project)
    assert_alike(guest, project, "diff --cached", "tag", "ls-files -v --stage")


def test_a_conflict_is_still_one(project, send):
    git(project, "checkout", "-b", "other", "HEAD~1")
    commit(project, {"a": "other"})
    with pytest.raises(subprocess.CalledProcessError):
        git(project, "merge", "-")
    guest = send(project)
    assert "UU a" in git(guest, "status", "-s")
    assert_alike(guest, project, "status -sb")


@pytest.mark.parametrize("depth", [1, 2, "4", 99])
def test_the_depth_and_its_tags_are_those_of_a_shallow_clone(project, send, tmp_path, depth):
    git(project, "checkout", "-b", "side", "HEAD~3")
    commit(project, {"side": ""})
    git(project, "checkout", "-")
    git(project, "merge", "side")
    git(tmp_path, "clone", "--depth", str(depth), project.as_uri(), "clone")
    guest = send(project, depth)
    for command in ("rev-list HEAD", "tag"):
        found, expected = (
            sorted(git(each, *command.split()).split()) for each in (guest, tmp_path / "clone")
        )
        assert found == expected


def test_a_shallow_clone_and_a_detached_worktree(project, send, tmp_path):
    git(tmp_path, "clone", "--depth=3", project.as_uri(), "clone")
    git(tmp_path / "clone", "worktree", "add", "--detach", tmp_path / "linked", "HEAD~1")
    for folder in (tmp_path / "clone", tmp_path / "linked"):
        assert_alike(guest := send(folder), folder)
        assert git(guest, "rev-parse", "--is-shallow-repository") == "true\n"


def test_status_counts_how_far_the_upstream_is(project, send, tmp_path):
    git(tmp_path, "clone", project, clone := tmp_path / "clone")
    git(clone, "reset", "--hard", "HEAD~2")
    commit(clone, {"mine": ""})
    guest = send(clone)
    assert "[ahead 1, behind 2]" in git(guest, "status", "-sb")
    assert_alike(guest, clone, "branch --all")
    assert "[" not in git(send(clone, 1), "status", "-sb")


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_repository_with_no_commit_can_get_its_first(send, tmp_path, algorithm):
    git(tmp_path, "init", "-b", "trunk", f"--object-format={algorithm}")
    write(tmp_path, {"staged": "1", "new": "2"})
    assert_alike(send(tmp_path), tmp_path, "status -sb")
    git(tmp_path, "add", "staged")
    assert_alike(guest := send(tmp_path), tmp_path, "status -sb")
    git(guest, "commit", "-m", "First")
    assert git(send(guest), "show", "trunk:staged") == "1"


@pytest.mark.parametrize("lacking", ["blob:none", "tree:0"])
def test_a_partial_clone_fetches_nothing_and_says_so(project, send, tmp_path, caplog, lacking):
    git(project, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", f"--filter={lacking}", "--sparse", project.as_uri(), clone := tmp_path / "clone")
    before = sorted((clone / ".git/objects").rglob("*"))
    guest = send(clone)
    assert sorted((clone / ".git/objects").rglob("*")) == before
    assert "has not fetched" in caplog.text
    assert_alike(guest, clone)
    git(guest, "gc")


def test_a_sparse_partial_clone_needs_no_attributes_of_absent_folders(project, send, tmp_path):
    commit(project, {"sub/.gitattributes": "* text", "sub/.gitignore": "*.o"})
    git(project, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--filter=blob:none", "--sparse", project.as_uri(), clone := tmp_path / "clone")
    git(clone, "sparse-checkout", "set", "--no-cone", "/a")
    guest = send(clone)
    assert git(guest, "ls-files", "-v", "sub/s") == "S sub/s\n"
    assert_alike(guest, clone, "status -sb", "describe --dirty")


def test_a_subfolder_keeps_commits_and_tags_and_holds_nothing_else(project, send, tmp_path):
    write(project, {"sub/s": "changed", "sub/new": "", "sub/staged": "1", "sub/empty": ""})
    git(project, "add", "sub/staged", "sub/empty")
    for depth in ("all", 3):
        guest = send(project / "sub", depth)
        assert_alike(guest, project / "sub", "status -sb .", "describe --dirty", "log -2 --format=%H -- s")
        assert_alike(guest, project / "sub", "diff --relative HEAD~2")
        git(guest, "gc")
        assert ("inner 4" in all_objects(guest), "version 4" in all_objects(guest)) == (True, False)
    git(project, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--filter=tree:0", project.as_uri(), "treeless")
    with pytest.raises(InvalidRequest, match="partial clone lacks the trees"):
        uploads(tmp_path / "treeless/sub")


def test_submodules_have_their_own_history(project, send, tmp_path):
    library = repository(tmp_path / "library", {"lib.c": ""})
    git(library, "submodule", "add", repository(tmp_path / "inner", {"i": ""}), "deep/inner")
    commit(library, {})
    git(library, "tag", "-am", "Library", "v7")
    for path in ("vendor/lib", "unused"):
        git(project, "submodule", "add", library, path)
    commit(project, {})
    git(project, "submodule", "update", "--init", "--recursive", "vendor/lib")
    git(project, "submodule", "deinit", "unused")
    assert_alike(send(project), project)
    write(project, {"vendor/lib/deep/inner/i": "changed"})
    assert_alike(guest := send(project), project)
    assert_alike(guest, project, "submodule status --recursive", "-C vendor/lib describe --dirty")


def test_converted_files_are_not_taken_for_changed(send, tmp_path):
    git(tmp_path, "init")
    for name, value in {"filter.big.clean": "tr a-z A-Z", "core.autocrlf": "true"}.items():
        git(tmp_path, "config", name, value)
    commit(tmp_path, {".gitattributes": "*.bin filter=big", "1.bin": "one", "2.bin": "two", "dos": "a\r\n"})
    write(tmp_path, {"2.bin": "changed"})
    assert git(send(tmp_path), "status", "-s") == " M 2.bin\n"


def test_nothing_of_the_runners_own_goes_in(project, send, tmp_path):
    git(tmp_path, "clone", "--shared", project, clone := tmp_path / "clone")
    git(clone, "checkout", "-b", "SECRET")
    commit(clone, {"private": "SECRET"})
    git(clone, "tag", "SECRET-tag")
    git(clone, "checkout", "-")
    write(clone, {"a": "SECRET"})
    git(clone, "stash")
    write(tmp_path, {"included": "[http]\nextraheader = SECRET\n"})
    write(clone / ".git", dict.fromkeys(["hooks/pre-commit", "FETCH_HEAD", "info/exclude"], "SECRET"))
    for name, value in {
        "remote.origin.url": "https://x:SECRET@git.test/a.git?token=SECRET",
        "remote.origin.pushurl": "https://SECRET@git.test/a.git",
        "remote.https://SECRET@git.test/a.git.url": "https://git.test/a.git",
        "url.https://SECRET@git.test/.insteadOf": "https://git.test/",
        "http.https://git.test/.extraheader": "AUTHORIZATION: SECRET",
        "credential.helper": "!echo SECRET",
        "core.sshCommand": "ssh -i SECRET",
        "core.hooksPath": "SECRET",
        "include.path": str(tmp_path / "included"),
    }.items():
        git(clone, "config", name, value)
    guest = send(clone)
    files = [path.read_bytes() for path in guest.rglob("*") if path.is_file()]
    files.append(os.fsencode(all_objects(guest)))
    assert not [data for data in files if b"SECRET" in data or os.fsencode(tmp_path) in data]
    assert (os.listdir(guest / ".git/hooks"), (guest / ".git/logs").exists()) == ([], False)
    assert git(guest, "remote", "get-url", "origin") == "https://git.test/a.git\n"
    assert_alike(guest, clone)


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (b"https://token@git.test/a", b"https://git.test/a"),
        (b"https://me@corp.test:p@ss@git.test/a", b"https://git.test/a"),
        (b"https://me:pa/ss@git.test/a", None),
        (b"https://me:pa?ss@git.test/a", None),
        (b"ssh://git:password@git.test:22/a", b"ssh://git@git.test:22/a"),
        (b"git@git.test:team/a.git", b"git@git.test:team/a.git"),
        (b"me:password@git.test:a", None),
        (b"ext::helper token", None),
        (b"C:/Users/me/a", None),
        (b"file:///home/me/a", None),
    ],
)
def test_a_remotes_url_loses_its_login(url, sent):
    assert public_url(url) == sent


def test_the_upload_does_not_depend_on_how_the_runner_stores_it(project, tmp_path):
    for name in ("one", "two"):
        git(tmp_path, "clone", project.as_uri() if name == "one" else project, name)
    first = hashes(tmp_path / "one")
    for name, value in {"pack.compression": "1", "pack.indexVersion": "1", "index.version": "4"}.items():
        git(tmp_path / "two", "config", name, value)
    assert hashes(tmp_path / "two") == first
    git(tmp_path / "two", "gc", "--aggressive")
    os.utime(tmp_path / "two/a", (1, 1))
    git(tmp_path / "two", "status")
    assert hashes(tmp_path / "two") == first


def test_a_new_commit_leaves_most_packs_as_they_were_and_a_batch_notices_it(tmp_path):
    folder = repository(tmp_path, {f"src/{n}": str(n) * 200_000 for n in range(10, 50)})
    shared = SharedInputs(watch=True)

    def keys():
        return {shared.key(each) for each in uploads(folder, "all", shared.folders) if not each.names}

    before = keys()
    assert (len(before) > 10, keys()) == (True, before)
    commit(folder, {"src/20": "new"})
    assert 2 <= len(keys() - before) <= 5


@pytest.mark.parametrize("depth", [0, "-1", "some", "", True, 1.5, [1], "²"])
def test_a_wrong_depth_is_refused(tmp_path, depth):
    write(tmp_path, {"a": ""})
    git(tmp_path, "init")
    with pytest.raises(InvalidRequest, match="1 or more, or `all`"):
        uploads(tmp_path, depth)


def test_history_needs_a_checkout(tmp_path):
    with pytest.raises(InvalidRequest, match="`history` needs a local folder with `checkout: true`"):
        draft({"command": "true", "inputs": [{"source": tmp_path, "history": 1}]})
