"""The machine's own files appear in an image of any layout, and in none of its layers."""

import io
import tarfile

import pytest

from sandfleet_templates.models import Image
from sandfleet_templates.rootfs import ImageBuilder
from sandfleet_workers.guest import GuestContext
from tests.support.snapshots import captured, snapshotter
from tests.support.tars import debugfs, file, folder, link, tar
from tests.support.vms import SMALL, holding, shell

LAYOUTS = {
    "no folders": [],
    "links": [
        *(folder("usr/etc", mode=0o751, gid=7), link("etc", "/usr/etc"), file("usr/etc/mtab", b"stale")),
        *(link(f"usr/etc/{name}", "/run/absent") for name in ("hosts", "hostname", "resolv.conf")),
        *(link("lib", "../usr/lib64"), link("tmp", "var/tmp"), folder("var/tmp"), link("proc", "/nowhere")),
    ],
    "files for folders": [file("etc"), file("dev"), file("sys"), folder("etc-not/hosts")],
}
LOOK = """set -e
    hostname; cat /etc/hostname; echo $HOSTNAME; grep -c localhost /etc/hosts; cmp /etc/mtab /proc/mounts
    stat -Lc %a /tmp; ls /etc/resolv.conf; modprobe dummy; wc -c < /etc/machine-id"""
TOP = GuestContext("/", "0")


async def look(machine):
    return (await shell(machine, LOOK, context=TOP)).split()


def expected(machine):
    return [*[machine.name] * 3, "2", "1777", "/etc/resolv.conf", "33"]


async def changed(machine):
    layer = b"".join([chunk async for chunk in machine.guest.changes([])])
    with tarfile.open(fileobj=io.BytesIO(layer)) as members:
        return [name.lstrip("/") for name in members.getnames()]


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[] if name == "links" else pytest.mark.full) for name in LAYOUTS]
)
async def test_a_machine_has_its_files_and_a_builds_step_only_dockers(machines, image, tmp_path, layout):
    programs = ("sh", "cat", "cmp", "grep", "hostname", "ln", "ls", "mkdir", "modprobe", "rm", "stat", "wc")
    busybox = file("bin/busybox", debugfs(image.path, "cat /bin/busybox"), mode=0o755)
    with ImageBuilder(tmp_path / "image") as builder:
        builder.add_tar(
            tar(busybox, *(link(f"bin/{name}", "busybox") for name in programs), *LAYOUTS[layout])
        )
        builder.finish()
    async with holding(machines.boot(Image("odd", 1, layout, tmp_path / "image", identity="a"), SMALL)) as vm:
        assert await look(vm) == expected(vm)
        attributes = "751 7" if layout == "links" else "755 0"
        assert await shell(vm, "echo $USER; stat -Lc '%a %g' /etc", context=TOP) == attributes
        assert await changed(vm) == []

        await vm.guest.prepare_build_step()
        step = "set -e; ls / /etc/; ! test -e /lib/modules -o -L /etc/mtab && rm -rf /lib/modules"
        await shell(vm, step, context=TOP)
        assert await changed(vm) == []
        tmp = await shell(vm, "stat -Lc %a /tmp || echo absent", context=TOP)
        assert tmp == ("755" if layout == "links" else "absent")


@pytest.mark.full
async def test_a_disk_boots_whatever_was_done_to_these_files(machines, machine):
    await shell(machine, "umount /etc/resolv.conf /etc/machine-id; rm -rf /lib /tmp /etc; mkdir /etc /lib")
    async with (
        captured(machines, machine) as snapshot,
        holding(snapshotter(machines).resume(snapshot, disk_only=True)) as booted,
    ):
        assert await look(booted) == expected(booted)
