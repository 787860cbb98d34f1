import io
import json
import zipfile
from contextlib import suppress

import pytest

from sandfleet import Conflict, HostError, InvalidRequest
from sandfleet_store.backup import file
from sandfleet_store.secrets.keys import fingerprint
from tests.support.backups import KEY

COMMANDS = [[b"SET", b"sf:a", b"\0\xff" * 20], [b"HSET", b"sf:b", b"", b"a secret word"]]
MANIFEST = file.BackupManifest(id=7, fleet="f", key=fingerprint(KEY.encode()))


def write(path, commands=COMMANDS, members=("objects/a/b",), manifest=MANIFEST):
    with file.writing(path) as writer:
        with writer.ledger(KEY, manifest.id) as ledger:
            ledger.write(commands)
        for name in members:
            writer.add(name, io.BytesIO(b"content"))
        writer.finish(manifest)
    return path


def read(path):
    with file.reading(path) as backup:
        backup.check(key := backup.choose_key(["another", KEY]))
        objects = {name: backup.note(file.OBJECTS + name) for name in backup.objects()}
        return backup.manifest, list(backup.commands(key)), objects


def test_it_is_private_and_gives_back_what_was_written(tmp_path):
    path = write(tmp_path / "backup")
    assert read(path)[1:] == (COMMANDS, {"a/b": b"content"})
    assert (path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [path])
    with file.reading(path) as backup, pytest.raises(InvalidRequest, match="SANDFLEET_OLD_FLEET_KEY"):
        backup.choose_key(["another"])


@pytest.mark.parametrize("step", [13, pytest.param(1, marks=pytest.mark.full)])
def test_no_cut_and_no_changed_byte_alters_what_is_read(tmp_path, step):
    whole, path = write(tmp_path / "backup").read_bytes(), tmp_path / "changed"
    expected = read(tmp_path / "backup")
    for at in range(0, len(whole), step):
        path.write_bytes(whole[:at])
        with pytest.raises(InvalidRequest, match="cut or damaged"):
            read(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        with suppress(InvalidRequest):
            assert read(path) == expected  # the archive's times and modes mean nothing


@pytest.mark.parametrize(
    "members",
    [["objects/../out"], ["/out"], ["objects//out"], ["objects/"], ["redis/x"], ["objects/a", "objects/a/b"]],
    ids=str,
)
def test_a_member_that_is_no_object_is_refused(tmp_path, members):
    with pytest.raises(InvalidRequest, match="has a member named"):
        read(write(tmp_path / "backup", members=members))


@pytest.mark.parametrize("command", [[b"FLUSHALL", b"sf:a"], [b"DEL", b"other"], [b"DEL"]], ids=str)
def test_a_command_that_reaches_beyond_the_ledger_is_refused(tmp_path, command):
    with pytest.raises(InvalidRequest, match="a command that no backup has"):
        read(write(tmp_path / "backup", [command]))


@pytest.mark.parametrize("field", ["format", "ledger_format"])
def test_one_of_a_newer_release_says_so(tmp_path, field):
    with zipfile.ZipFile(tmp_path / "backup", "w") as archive:
        archive.writestr("backup.json", json.dumps(MANIFEST.model_dump() | {field: 2}))
    with pytest.raises(InvalidRequest, match="newer version"):
        read(tmp_path / "backup")


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_a_failure_leaves_the_earlier_backup_and_nothing_else(tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.setattr(file.os, "O_TMPFILE", file.os.O_DIRECTORY)  # as NFS answers
    before = write(path := tmp_path / "backup").read_bytes()
    with pytest.raises(KeyboardInterrupt), file.writing(path) as writer, writer.ledger(KEY, 8):
        raise KeyboardInterrupt
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
    assert read(write(path, COMMANDS[:1]))[1] == COMMANDS[:1]


def test_it_replaces_nothing_but_a_backup(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to(write(tmp_path / "backup"))
    for path in (tmp_path / "notes", tmp_path / "link", tmp_path):
        with pytest.raises(Conflict, match="is not a backup"):
            write(path)
    with pytest.raises(HostError, match=r"cannot write .*No such file"):
        write(tmp_path / "absent" / "backup")
    assert (tmp_path / "notes").read_text() == "mine"
