"""Tar archives written entry by entry, and e2fsprogs' view of the images made from them."""

import io
import subprocess
import tarfile

from sandfleet_templates import system
from tests.support.vms import archive


def file(name, content=b"", **attributes):
    return name, content, attributes


def folder(name, **attributes):
    return name, b"", {"type": tarfile.DIRTYPE, "mode": 0o755, **attributes}


def link(name, target, kind=tarfile.SYMTYPE):
    return name, b"", {"type": kind, "linkname": target}


def tar(*entries, **options):
    return io.BytesIO(archive(*entries, **options))


def debugfs(image, command):
    argv = [system.program("debugfs"), "-R", command, image]
    return subprocess.run(argv, capture_output=True, check=True).stdout


def assert_sound(image):
    argv = [system.program("mke2fs").replace("mke2fs", "e2fsck"), "-fn", image]
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    assert (done.returncode, "? no" in done.stdout) == (0, False), done.stdout[:2000] + done.stderr
