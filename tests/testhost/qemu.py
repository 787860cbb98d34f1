"""The test host's QEMU 10.0, run directly on this machine.

Emulation inside the emulated test host is too slow to boot a guest, so this is how to test `accel="tcg"`
on that version.
"""

import shlex
from functools import partial

from sandfleet.models.local import config
from sandfleet_templates import process, system
from sandfleet_templates.cache import CacheSlot, fingerprint
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from sandfleet_templates.tree import Tree
from tests.testhost import build


def qemu_10_folder(progress=silent):
    """A folder to put first on PATH, with `qemu-system-x86_64` and `qemu-img`."""
    cache = config.cache().absolute()
    _, modules = build.ensure_kernel(cache, ensure_layer(cache, None, progress), progress)
    debian = build.ensure_debian(cache, modules, progress)
    slot = CacheSlot(cache / "testhost/qemu", fingerprint(str(debian)), "QEMU 10", keep=0)
    return slot.ensure(partial(_build, debian, slot.path), progress).path / "bin"


def _build(debian, home, out, work, progress):
    process.run([system.program("debugfs"), "-R", "rdump /usr/share/qemu .", debian / "root.ext4"], cwd=out)
    libraries = debian / "python/usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", libraries]
    for name, options in {"qemu-system-x86_64": ["-L", home / "qemu"], "qemu-img": []}.items():
        argv = [
            "env",
            f"QEMU_MODULE_DIR={libraries}/qemu",
            *loader,
            debian / "python/usr/bin" / name,
            *options,
        ]
        Tree(out).write(f"bin/{name}", f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n', 0o755)
    return {}
