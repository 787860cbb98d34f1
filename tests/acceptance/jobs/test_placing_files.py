"""What inputs, checkouts and writes do to the files that are there already, and when they cannot."""

import shutil

import pytest

from sandfleet import InvalidRequest
from tests.support.checkouts import repository, write
from tests.support.cluster import SMALL

LIST = "find . ! -type d | sort | xargs"
OWNED = "mkdir d; touch a b c d/e; chown 1000:50 a b c d/e; chmod 750 a b c d/e"
SHOW = "stat -c '%u:%g %a %s' a b c d/e"


def checkout(folder, path="."):
    return {"source": folder, "path": path, "checkout": True}


def test_a_checkout_removes_what_the_earlier_one_brought_and_it_lacks_and_build_outputs_stay(sdk, tmp_path):
    large = {f"big/{n}": str(n) * 100_000 for n in range(10, 30)}
    app = repository(
        tmp_path / "app", large | {"gone.c": "", "to-file/a": "", "to-folder": "", "to-link/a": ""}
    )
    lib = repository(tmp_path / "lib", {"old": "", "stays": ""})
    build = "touch gone.o to-file/a.o"
    first = sdk.submit(build, inputs=[checkout(app), checkout(lib, "vendor")], after="freeze", **SMALL)

    for name in ("to-file", "to-link"):
        shutil.rmtree(app / name)
    for name in ("gone.c", "to-folder", *list(large)[1:]):
        (app / name).unlink()
    write(app, {"to-file": "", "to-folder/b": ""})
    (app / "to-link").symlink_to("to-folder")
    second = sdk.run(LIST, inputs=[checkout(app)], from_=first.id, after="freeze")
    expected = "./big/10 ./gone.o ./to-file ./to-folder/b ./to-link ./vendor/old ./vendor/stays\n"
    assert second.stdout.decode() == expected, second.reason

    (app / "to-link").unlink()
    write(app, {"to-link/c": ""})
    (lib / "old").unlink()
    third = sdk.run(LIST, inputs=[checkout(app), checkout(lib, "vendor")], from_=second.id, disk_only=True)
    assert third.stdout.decode() == "./big/10 ./gone.o ./to-file ./to-folder/b ./to-link/c ./vendor/stays\n"


def test_a_write_keeps_the_mode_and_owner_of_a_file_unless_they_are_given(sdk, tmp_path):
    write(tmp_path, {"e": "4444"})
    (tmp_path / "e").chmod(0o640)
    with sdk.sandbox(**SMALL) as box:
        box.exec(OWNED)
        box.write("a", "1")
        box.write("b", "22", mode=0o600)
        box.write("c", "333", user="2000:60")
        box.upload(tmp_path, "d")
        box.write("new", "")
        shown = box.exec(f"{SHOW} new").stdout.decode().splitlines()
    assert shown == ["1000:50 750 1", "1000:50 600 2", "2000:60 750 3", "1000:50 640 4", "0:0 644 0"]


def test_the_files_and_inputs_of_a_job_keep_them_too(sdk, tmp_path):
    write(tmp_path, {"c": "333"})
    parent = sdk.submit(OWNED, after="freeze", **SMALL)
    result = sdk.run(SHOW, files={"a": "1", "b": b"22"}, inputs=[tmp_path / "c"], from_=parent.id)
    assert result.stdout.decode().splitlines() == [f"1000:50 750 {size}" for size in (1, 2, 3, 0)]


def test_inputs_that_can_never_be_placed_are_refused(sdk):
    with pytest.raises(InvalidRequest, match="a cannot be both a file and a folder"):
        sdk.submit("true", files={"a": "", "a/b": ""}, **SMALL)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"files": {"/etc/passwd/a": ""}}, "/etc/passwd is not a folder"),
        ({"user": "stranger"}, "the image has no user 'stranger'"),
        ({"cwd": "/proc/nowhere"}, "cannot start the command"),
    ],
)
def test_a_job_whose_command_never_ran_is_errored_at_once_with_the_cause(sdk, fields, cause):
    result = sdk.run("echo ran", retries=2, after="freeze", **fields, **SMALL)
    assert (result.state, result.attempts, result.exit_code, result.snapshot) == ("errored", 1, None, None)
    assert (result.reason.startswith("the command never ran: "), cause in result.reason) == (True, True)


def test_an_artifact_that_is_not_delivered_whole_is_missing(sdk):
    short = "sys/kernel/mm/swap/vma_ra_enabled"  # it has less than the size that it claims
    result = sdk.run("mkdir d; mkfifo d/fifo", artifacts=["absent", "*.xml", "d", f"/{short}"], **SMALL)
    assert [each.path for each in result.artifacts] == ["d"]
    missing = {each.path: each.missing for each in result.skipped_artifacts}
    assert missing == {"absent": True, "*.xml": False, "d/fifo": False, short: True}
