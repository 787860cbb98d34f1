"""What packing a folder leaves out, and how it says so."""

import os
import subprocess
import sys
import tarfile
from contextlib import ExitStack

import pytest

from sandfleet import InvalidRequest
from sandfleet.transfer.builds.context import BuildContext
from sandfleet.transfer.git_config import without_credentials
from sandfleet.transfer.inputs import draft
from sandfleet.transfer.packing import pack
from tests.support.checkouts import ISOLATED, git, repository, write


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    for name, value in ISOLATED.items():
        monkeypatch.setenv(name, value)


def send(source, target, **entry):
    """Pack it, and unpack it as a guest would."""
    _, uploads = draft({"command": "true", "inputs": [{"source": source, **entry}]})
    with ExitStack() as stack:
        for local in uploads:
            (file := pack(local, 2**30, stack).file).seek(0)
            with tarfile.open(fileobj=file) as tar:
                tar.extractall(target, filter="tar")
    return target


def test_a_repository_goes_in_without_its_credentials_and_still_works(tmp_path, caplog):
    project = repository(tmp_path / "project", {"config": "password = stays\n"})
    git(project, "submodule", "add", repository(tmp_path / "library", {"lib.c": ""}), "lib")
    for folder in (project, project / "lib"):
        git(folder, "config", "http.https://git.test/.extraheader", "AUTHORIZATION: basic HUNTER2")
        git(folder, "config", "remote.origin.url", "https://ci:HUNTER2@git.test/a.git")
        git(folder, "config", "url.https://HUNTER2@git.test/.insteadOf", "git@git.test:")
        git(folder, "config", "credential.helper", '!f() { echo "password=HUNTER2"; }; f')
    guest = send(project, tmp_path / "guest")
    assert [path for path in guest.rglob("*") if path.is_file() and b"HUNTER2" in path.read_bytes()] == []
    for folder in (guest, guest / "lib"):
        url = subprocess.check_output(["git", "-C", folder, "remote", "get-url", "origin"])
        assert url == b"https://git.test/a.git\n"
    assert (guest / "config").read_text() == "password = stays\n"
    assert f"did not send the credentials in {project / '.git/config'}" in caplog.messages
    BuildContext(project, None).pack(tmp_path / "context.tar")
    context = (tmp_path / "context.tar").read_bytes()
    assert (b"HUNTER2" in context, b"https://git.test/a.git" in context) == (False, True)


@pytest.mark.parametrize(
    "config",
    [
        b"[http] extraHeader = HUNTER2\n",
        b"[http]\r\n\textraheader = Authorization: \\\r\n HUNTER2\r\n",
        b'[Credential "https://git.test"]\n\thelper = "!echo \\\n[x] HUNTER2"',
        b"[http]\nproxy = me:HUNTER2@proxy.test\n",
        b"[lfs]\nurl = HTTPS://me@mail.test:HUNTER2@git.test/lfs\n",
        b"[sendemail]\nsmtpPass=HUNTER2\n",
    ],
)
def test_credentials_are_found_however_they_are_written(config):
    rest = b'\n[remote "a]"]\n\turl = ssh://git@git.test:22/a@b\n# a comment\n\n'
    clean = without_credentials(config + rest)
    assert (b"HUNTER2" in clean, clean.endswith(rest[1:]), without_credentials(rest)) == (False, True, rest)


def test_a_special_file_is_named(tmp_path, caplog):
    write(tmp_path, {"folder/file": ""})
    os.mkfifo(pipe := tmp_path / "folder/pipe")
    assert os.listdir(send(pipe.parent, tmp_path / "guest")) == ["file"]
    assert caplog.messages == [f"did not send {pipe}: it is a socket, a FIFO or a device"]


def test_a_checkout_names_what_is_not_on_disk_or_is_not_sent(tmp_path, caplog):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    files = {".gitattributes": "*.bin filter=lfs", "a.bin": "real", "b.bin": pointer, "doc": pointer}
    project = repository(tmp_path / "project", files)
    git(project, "submodule", "add", repository(tmp_path / "library", {"lib.c": ""}), "lib")
    git(project, "commit", "-m", "Add the library")
    git(tmp_path, "clone", project, clone := tmp_path / "clone")
    repository(clone / "stranger", {"theirs": ""})
    send(clone, tmp_path / "guest", checkout=True)
    assert caplog.messages == [
        f"the submodule {clone / 'lib'} goes in empty; run `git submodule update --init`",
        f"did not send {clone / 'stranger'}: it is an untracked repository",
        f"Git LFS files such as {clone / 'b.bin'} go in as pointers; run `git lfs pull`",
    ]


def test_a_folder_that_git_cannot_read_is_an_error(tmp_path):
    write(repository(tmp_path, {"a": ""}), {"closed/test_it.py": ""})
    (tmp_path / "closed").chmod(0)
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    code = "import pathlib, sandfleet.transfer.checkout as checkout; checkout.files(pathlib.Path())"
    done = subprocess.run([*as_a_user, sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    (tmp_path / "closed").chmod(0o700)
    assert f"{InvalidRequest.__name__}: checkout .: cannot read 'closed/'".encode() in done.stderr
