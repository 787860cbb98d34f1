"""`sandfleet volume`, and the SDK's calls beneath it."""

import json
import signal
import threading

import pytest

from sandfleet import AsyncClient, AsyncSandbox, NotFound, Undelivered, volume_copy
from tests.support.checkouts import write
from tests.support.cluster import SMALL, SMALL_FLAGS
from tests.support.embedded import assert_one_message, running


def copiers(sdk):
    return [box for box in sdk.sandboxes() if box.idle_timeout == 0 and box.state != "destroyed"]


def test_files_go_in_and_out_and_a_job_sees_them(embedded, sdk, tmp_path):
    write(tmp_path, {"in/a b": "1", "in/deep/c": "2", "in/.hidden": "3"})
    embedded.cli("volume", "cp", "--user", "65534", tmp_path / "in", "shelf:x/y", check=True)
    script = "stat -c %u /v/x /v/x/y/deep/c; echo 4 > /v/x/y/deep/c"
    done = embedded.cli("run", *SMALL_FLAGS, "--volume", "shelf:/v", "-c", script, check=True)
    assert done.stdout == b"65534\n65534\n"
    embedded.cli("volume", "cp", "shelf:/x/y", tmp_path / "out", check=True)
    found = {path.name: path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert found == {"a b": "1", "c": "4\n", ".hidden": "3"}

    shown = embedded.json("volume", "show", "shelf")
    assert (shown["version"], shown["holder"], copiers(sdk)) == (2, None, [])
    assert b"shelf" in embedded.cli("volume", "list", check=True).stdout
    assert json.loads(embedded.cli("volume", "remove", "shelf", "--json").stdout)["name"] == "shelf"
    assert_one_message(embedded.cli("volume", "cp", "shelf:", tmp_path / "out"), "shelf")


@pytest.mark.parametrize(
    ("source", "target", "says"),
    [
        ("absent", "never:", "cannot read absent"),
        (".", "never:../etc", "`..` part"),
        ("a:b", "never:", "exactly one of SOURCE and TARGET"),
    ],
)
def test_a_wrong_copy_makes_no_volume(embedded, sdk, tmp_path, source, target, says):
    assert_one_message(embedded.cli("volume", "cp", source, target, cwd=tmp_path), says)
    with pytest.raises(NotFound):
        sdk.volume("never")


def test_a_copy_says_whom_it_waits_for_and_ctrl_c_leaves_no_sandbox(embedded, sdk, tmp_path):
    with sdk.sandbox(**SMALL, volumes="busy:/v") as holder:
        with running(embedded, "volume", "cp", str(tmp_path), "busy:") as process:
            assert f"volume busy, which {holder.id} holds" in process.stderr.readline().decode()
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        assert (sdk.volume("busy").waiting, copiers(sdk)) == (0, [])


@pytest.mark.full
def test_a_killed_copy_ends_with_its_lifetime(embedded, sdk, tmp_path):
    with sdk.sandbox(**SMALL, volumes="orphan:/v"):
        with running(embedded, "volume", "cp", str(tmp_path), "orphan:") as process:
            process.stderr.readline()
        [left] = copiers(sdk)
    with sdk.sandbox(**SMALL, volumes="orphan:/v"):
        assert sdk.get_sandbox(left.id).status().reason == "its lifetime ended"


@pytest.mark.full
def test_a_copy_outlasts_its_first_lifetime_while_it_waits(sdk, tmp_path, monkeypatch):
    monkeypatch.setattr(volume_copy, "_LIFETIME", 6.0)
    write(tmp_path, {"a": "1"})
    holder = sdk.sandbox(**SMALL, volumes="slow:/v")
    threading.Timer(12, holder.destroy).start()
    sdk.upload_to_volume("slow", tmp_path / "a")
    assert sdk.run("cat /v/a", **SMALL, volumes="slow:/v:read_only").stdout == b"1"


@pytest.mark.full
async def test_a_copy_that_a_link_would_lead_out_of_the_volume_fails(embedded, sdk, tmp_path):
    assert sdk.run("ln -s /tmp /v/away", **SMALL, volumes="links:/v").state == "succeeded"
    write(tmp_path, {"away/a": "1"})
    async with embedded.client(AsyncClient) as fleet:
        for source, path in (("away", "away"), ("away/a", "away"), (".", ".")):
            with pytest.raises(Undelivered, match="volume links"):
                await fleet.upload_to_volume("links", tmp_path / source, path)
        assert (await fleet.volume("links")).holder is None


@pytest.mark.full
def test_a_copy_that_was_not_saved_fails(sdk, tmp_path, monkeypatch):
    async def upload_and_nest_too_deeply(box, *arguments):
        await upload(box, *arguments)
        nest = "d=$(printf %0200d 0); mkdir t; for i in $(seq 21); do mkdir -p x/$d; mv t x/$d; mv x t; done"
        await box.exec(nest, cwd="/mnt/deep")

    upload = AsyncSandbox.upload
    monkeypatch.setattr(AsyncSandbox, "upload", upload_and_nest_too_deeply)
    write(tmp_path, {"a": "1"})
    with pytest.raises(Undelivered, match=r"nothing was copied to volume deep: .*was not saved"):
        sdk.upload_to_volume("deep", tmp_path / "a")
    assert (sdk.volume("deep").version, sdk.volume("deep").holder) == (0, None)
