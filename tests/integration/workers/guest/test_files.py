import hashlib
import random
import tarfile

import pytest

from sandfleet_templates import ext4
from sandfleet_templates.agent import messages
from sandfleet_templates.tree import Tree
from sandfleet_workers.guest import GuestContext, GuestError
from tests.support.vms import ROOT, USUAL, archive, chunks, holding, run, shell


async def collect(machine, *patterns, max_entries=1000, max_bytes=1 << 30):
    found = {}
    async for entry in machine.guest.collect(ROOT, [*patterns], max_entries=max_entries, max_bytes=max_bytes):
        assert entry.path not in found
        found[entry.path] = (entry, b"".join([chunk async for chunk in entry.chunks()]))
    return found


async def test_a_written_file_and_its_new_folders_belong_to_the_user(machine):
    await machine.guest.write_file(
        GuestContext("/app", "1000:50"), "a/b.sh", chunks(b"one", b"two"), mode=0o750
    )
    listing = await shell(machine, "stat -c '%u:%g %a' / /app /app/a /app/a/b.sh; cat /app/a/b.sh")
    assert listing.splitlines() == ["0:0 755", "1000:50 755", "1000:50 755", "1000:50 750", "onetwo"]


@pytest.mark.parametrize(
    ("path", "size", "cause"),
    [
        ("/etc", 1, "cannot write /etc: Is a directory"),
        ("/etc/passwd/a", 1, "/etc/passwd is not a folder"),
        ("fifo", 1, "cannot write fifo"),
        ("big", 80, "cannot write big: No space left on device"),
    ],
)
async def test_a_write_that_cannot_work_is_refused_with_the_cause(machine, path, size, cause):
    await shell(machine, "mkfifo fifo; fallocate -l 50M filler")
    with pytest.raises(GuestError, match=cause):
        await machine.guest.write_file(ROOT, path, chunks(*[bytes(1 << 20)] * size))
    assert await shell(machine, "echo fine") == "fine"


async def test_an_archive_keeps_modes_times_and_links(machine):
    data = archive(
        ("bin", b"", {"type": tarfile.DIRTYPE, "mode": 0o750, "mtime": 1000}),
        ("bin/tool", b"#!/bin/sh\necho ran\n", {"mode": 0o755, "mtime": 2000.5, "uid": 5}),
        ("link", b"", {"type": tarfile.SYMTYPE, "linkname": "bin/tool", "mtime": 3000}),
    )
    await machine.guest.unpack(GuestContext("/workspace", "nobody"), "in", chunks(data[:700], data[700:]))
    listing = await shell(machine, "cd in; stat -c '%U %a %Y' bin bin/tool link; ./link")
    assert listing.splitlines() == ["nobody 750 1000", "nobody 755 2000", "nobody 777 3000", "ran"]


async def test_artifacts_keep_their_kind_and_links_are_not_followed(machine):
    await shell(
        machine,
        r"""mkdir -p out/empty; cd out; echo x > tool; chmod 4755 tool; : > .hidden; mkfifo fifo
        ln -s /etc/passwd secret; ln -s /etc etc; ln -s nowhere dangling; mknod zero c 1 5
        touch "$(printf 'bad\377')"; echo far > /tmp/far""",
    )
    found = await collect(machine, "out", "**/tool", "out/etc/passwd", "/tmp/f*")
    assert {path: (entry.kind, entry.target) for path, (entry, _) in found.items()} == {
        "out": ("folder", None),
        "out/.hidden": ("file", None),
        "out/bad\\xff": ("skipped", None),
        "out/dangling": ("link", "nowhere"),
        "out/empty": ("folder", None),
        "out/etc": ("link", "/etc"),
        "out/etc/passwd": ("skipped", None),
        "out/fifo": ("skipped", None),
        "out/secret": ("link", "/etc/passwd"),
        "out/tool": ("file", None),
        "out/zero": ("skipped", None),
        "tmp/far": ("file", None),
    }
    assert (found["out/tool"][0].mode, found["out/tool"][1], found["tmp/far"][1]) == (0o755, b"x\n", b"far\n")
    assert "FIFO" in found["out/fifo"][0].reason


async def test_artifacts_past_the_limits_are_listed_as_skipped(machine):
    await shell(machine, "truncate -s 1G a; for name in b c d e; do echo $name > $name; done")
    found = await collect(machine, ".", max_entries=2, max_bytes=100)
    kinds = {path: entry.kind for path, (entry, _) in found.items()}
    assert kinds == {"a": "skipped", "b": "file", "c": "file", "d": "skipped"}
    assert await shell(machine, "echo fine") == "fine"


@pytest.mark.full
async def test_a_hundred_mebibytes_go_in_and_come_out_unchanged(machines, image):
    block = random.Random(1).randbytes(1 << 20)
    sent, received = hashlib.sha256(), hashlib.sha256()

    async def source():
        for number in range(100):
            sent.update(data := block[number:] + block[:number])
            yield data

    async with holding(machines.restore(image, USUAL)) as machine:
        await machine.guest.write_file(ROOT, "big", source())
        async for entry in machine.guest.collect(ROOT, ["big"], max_entries=1, max_bytes=100 << 20):
            async for chunk in entry.chunks():
                received.update(chunk)
    assert received.digest() == sent.digest()


async def test_a_pooled_clone_takes_a_drive_that_root_cannot_write(machine, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/data").write_text("given")
    ext4.write_image(Tree(tmp_path / "tree"), tmp_path / "drive")
    await machine.prime()
    await machine.pause()
    await machine.resume()
    await machine.mount_read_only(tmp_path / "drive", "/input")
    assert (await run(machine, "mount -o remount,rw /input; echo changed > /input/data")).exit.code != 0
    assert await shell(machine, "cat /input/data") == "given"


@pytest.mark.parametrize("revision", [0, messages.REVISION])
async def test_a_file_that_is_replaced_can_keep_its_mode_and_owner_under_any_agent(machine, revision):
    machine.guest.channel.revision = revision
    await shell(machine, "touch a b c; chown 1000:50 a b c; chmod 750 a b; chmod 640 c; ln -s a link")
    for path, mode, keep_mode in (
        ("link", 0o644, True),
        ("b", 0o600, False),
        ("c", 0o755, True),
        ("d", 0o644, True),
    ):
        await machine.guest.write_file(
            ROOT, path, chunks(b"x"), mode=mode, keep_mode=keep_mode, keep_owner=True
        )
    listing = await shell(machine, "stat -c '%u:%g %a %s' a b c d")
    assert listing.splitlines() == ["1000:50 750 1", "1000:50 600 1", "1000:50 750 1", "0:0 644 1"]


async def test_a_folder_with_a_file_that_is_shorter_than_it_says_is_not_padded(machine):
    with pytest.raises(GuestError, match="shrank while it was read"):
        async for _ in machine.guest.pack(ROOT, "/sys/kernel/mm/swap"):
            pass


@pytest.mark.parametrize(("revision", "says"), [(5, "an earlier release"), (6, "runs no Compose stack")])
async def test_a_request_for_a_service_is_never_served_in_the_vm_itself(machine, revision, says):
    machine.guest.channel.revision = revision
    try:
        with pytest.raises(GuestError, match=f"cannot enter the service db: .*{says}"):
            await machine.guest.write_file(GuestContext("/", "0", "db"), "/meant-for-db", chunks(b"x"))
    finally:
        machine.guest.channel.revision = messages.REVISION
    assert await machine.guest.stat(ROOT, "/meant-for-db") is None


async def test_an_earlier_agent_is_asked_for_no_file_operation_and_no_range(machine):
    machine.guest.channel.revision = 6
    with pytest.raises(GuestError, match=r"earlier release, whose agent lacks `list`.*`disk_only`"):
        await anext(machine.guest.file_operation(ROOT, "list", "."))
    with pytest.raises(GuestError, match="lacks a read with `offset`"):
        machine.guest.read_file(ROOT, "/etc/passwd", 1)
    assert (await anext(machine.guest.read_file(ROOT, "/etc/passwd"))).startswith(b"root")
