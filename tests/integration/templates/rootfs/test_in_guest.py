"""The guest's kernel reads what `rootfs` writes."""

import io
import json
import stat
import struct
import tarfile

import pytest

from sandfleet_templates.rootfs import ImageBuilder
from tests.support import vms
from tests.support.tars import assert_sound, debugfs, file, link, tar

ODD = "a \"b\"\n'c' \udcff" + "n" * 200
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13 | 1 << 7, 0, 0, 0)
ACL = b"\2\0\0\0" + b"".join(
    struct.pack("<HHi", *entry) for entry in [(1, 6, -1), (2, 4, 7), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
)
LOOK = """
import json, os, sys
os.chdir("/mnt")
def look(name):
    s = os.lstat(name)
    attributes = {k: os.getxattr(name, k).hex() for k in os.listxattr(name, follow_symlinks=False)}
    return [s.st_mode, s.st_uid, s.st_gid, s.st_nlink, s.st_mtime_ns, os.major(s.st_rdev),
            os.minor(s.st_rdev), attributes]
many = sorted(os.listdir("many"))
print(json.dumps({
    "top": {name: look(name) for name in os.listdir() if name != "many"},
    "read": [open("hard").read(), open("plain").read(), os.readlink("long"), os.readlink("short")],
    "many": [len(many), all(os.path.exists("many/" + name) for name in many[::20])],
}))
"""


def attributes(values, **more):
    return {f"SCHILY.xattr.{k}": v.decode("utf-8", "surrogateescape") for k, v in values.items()} | more


async def test_a_guest_sees_every_kind_of_entry(tmp_path):
    small, large = {"security.capability": CAPABILITY}, {"user.b": b"\xff" * 900, "user.aa": b""}
    large["system.posix_acl_access"] = ACL
    headers = attributes(small | {"trusted.overlay.opaque": b"y"}, mtime="5000000000.123456789")
    entries = tar(
        file(ODD, b"odd", mode=0o4755, uid=100000, gid=70000, pax_headers=headers),
        link("hard", ODD, tarfile.LNKTYPE),
        file("marked", pax_headers=attributes(large)),
        link("long", "x/" * 100),
        link("short", "hard"),
        file("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        file("disk", type=tarfile.BLKTYPE, devmajor=259, devminor=70000),
        file("pipe", type=tarfile.FIFOTYPE),
        *(file(f"many/{'é' * 120}{number}") for number in range(9000)),  # an index of two levels
    )
    with ImageBuilder(tmp_path / "drive") as image:
        image.add_tar(entries)
        image.add_file("plain", io.BytesIO(b"plain"), mode=0o600, uid=5)
        image.finish()
    assert_sound(tmp_path / "drive")

    machines = await vms.open_machines(tmp_path / "vms")
    async with vms.holding(machines.boot(vms.stock("code"), vms.USUAL)) as machine:
        await machine.mount_read_only(tmp_path / "drive", "/mnt")
        seen = json.loads(await vms.shell(machine, ["python3", "-c", LOOK]))
    top = seen["top"]
    hexed = [{key: value.hex() for key, value in values.items()} for values in (small, large)]
    assert top[ODD] == top["hard"] == [0o104755, 100000, 70000, 2, 5000000000123456789, 0, 0, hexed[0]]
    assert top["marked"][-1] == hexed[1]
    assert (top["null"][5:7], top["disk"][5:7]) == ([1, 3], [259, 70000])
    assert stat.S_ISFIFO(top["pipe"][0])
    assert top["plain"][:2] == [0o100600, 5]
    assert seen["read"] == ["odd", "plain", "x/" * 100, "hard"]
    assert seen["many"] == [9000, True]


@pytest.mark.full
def test_many_groups_many_folders_and_a_file_of_many_extents(tmp_path):
    with open(tmp_path / "big", "w+b") as big, ImageBuilder(tmp_path / "image") as image:
        big.truncate(600 << 20)
        image.add_file("big", big)
        for number in range(250_000):
            image.add_folder(f"d/{number}")
        image.add_file("last", io.BytesIO(b"end"))
        image.finish()
    assert_sound(tmp_path / "image")
    assert debugfs(tmp_path / "image", "cat last") == b"end"
    (tmp_path / "image").unlink()
