"""buildah as an independent builder of Dockerfiles, and the comparison of its images with ours."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from sandfleet.models.local.config import cache
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from tests.support.builds import files_of
from tests.support.dockerfile_cases import ABSENT, BASE
from tests.support.oci import Layout, tool
from tests.support.s3 import TOOLS
from tests.support.tars import file, folder, link, tar

_OLDEST = (1, 43)
_PROGRAM = shutil.which("buildah", path=TOOLS) or shutil.which("buildah")


def need_buildah():
    said = tool(_PROGRAM, "--version") if _PROGRAM and shutil.which("umoci") else "0.0"
    if tuple(map(int, re.search(r"(\d+)\.(\d+)", said).groups())) < _OLDEST:
        pytest.skip("needs umoci and buildah 1.43, which infra/test installs with micromamba")
    if os.geteuid():
        pytest.skip("needs root, for buildah to keep owners and to chroot")


def base_image(place):
    """BusyBox, two users, and the mount points that a builder would otherwise add."""
    busybox = ensure_layer(cache(), None, silent).busybox
    applets = set(tool(busybox, "--list").split()) - {"busybox"}
    entries = [
        *map(folder, ("dev", "etc", "proc", "run", "sys", "usr", "usr/bin", "opt")),
        folder("tmp", mode=0o1777),
        folder("root", mode=0o700),
        link("bin", "usr/bin"),
        file("usr/bin/busybox", busybox.read_bytes(), mode=0o755),
        *(link(f"usr/bin/{name}", "busybox") for name in sorted(applets)),
        file("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
        file("etc/group", b"root:x:0:\napp:x:1001:\nstaff:x:50:app\n"),
        *(file(f"etc/{name}") for name in ("hosts", "hostname", "resolv.conf")),
    ]
    layout = Layout(place).add_layer(tar(*entries))
    return layout.configure(env=["PATH=/usr/bin", "INHERITED=from-base"], cmd="sh", label="base=1")


class Buildah:
    """With a store of its own, in which `base` is called BASE."""

    def __init__(self, folder, base):
        self._folder = folder
        (folder / "tmp").mkdir(parents=True)
        self._run("tag", self._run("pull", "--quiet", f"oci:{base.name}"), BASE)

    def _run(self, *arguments):
        store = [f"--root={self._folder}/root", f"--runroot={self._folder}/run", "--storage-driver=vfs"]
        env = {"PATH": os.environ["PATH"], "TMPDIR": str(self._folder / "tmp"), "HOME": str(self._folder)}
        argv = [_PROGRAM, *store, *map(str, arguments)]
        done = subprocess.run(argv, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def build(self, context, *flags):
        """Return the facts of the image."""
        usual = ["--isolation=chroot", "--network=host", "--format=docker", "--pull=never", "--tag=built"]
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]  # its own may be above ours
        self._run("build", *usual, *limits, "--identity-label=false", "--http-proxy=false", *flags, context)
        container = self._run("from", "--pull=never", "built")
        try:
            image = json.loads(self._run("inspect", "--type=image", "built"))["Docker"]
            return _facts(_on_disk(Path(self._run("mount", container)))) | _configuration(image)
        finally:
            self._run("rm", container)


def _on_disk(root):
    for path in sorted(root.rglob("*"), key=lambda path: path.parts):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
        content = os.fsencode(os.readlink(path)) if path.is_symlink() else content
        yield (
            str(path.relative_to(root)),
            status.st_mode,
            status.st_uid,
            status.st_gid,
            content,
            status.st_ino,
        )


def _facts(entries):
    """For each path, a line as from `ls -l` and its content or target. A hard link names the first path."""
    facts, first = {}, {}
    for path, mode, uid, gid, content, inode in entries:
        linked = f" = /{first[inode]}" if first.setdefault(inode, path) != path else ""
        facts[f"/{path}"] = f"{stat.filemode(mode)} {uid}:{gid}{linked}", content
    return facts


def _configuration(image):
    given = {name: value for name, value in image["config"].items() if value}
    check = given.get("Healthcheck")
    times = {"interval": "Interval", "timeout": "Timeout"}
    times |= {"start_period": "StartPeriod", "start_interval": "StartInterval"}
    return {
        "env": dict(each.split("=", 1) for each in given.get("Env", ())),
        "workdir": given.get("WorkingDir", ""),
        "user": given.get("User", ""),
        "entrypoint": given.get("Entrypoint", []),
        "cmd": given.get("Cmd", []),
        "labels": given.get("Labels", {}),
        "ports": sorted(given.get("ExposedPorts", ())),
        "shell": given.get("Shell", []),
        "onbuild": given.get("OnBuild", []),
        "volumes": sorted(given.get("Volumes", ())),
        "stop_signal": given.get("StopSignal", ""),
        "healthcheck": check
        and {"test": check["Test"], "retries": check.get("Retries", 0)}
        | {ours: check.get(theirs, 0) / 1e9 for ours, theirs in times.items()},
        "author": image.get("author", ""),
    }


def assert_same(case, theirs, image, config):
    """`image` is our ext4 file, and `config` its configuration as JSON has it."""
    entries = (
        (path, node.mode, node.uid, node.gid, node.target or content, id(node))
        for path, (node, content) in files_of(image).items()
    )
    ours, expected = _facts(entries) | config, dict(theirs)
    for difference in case.differences:
        expected |= difference.values
    differing = {
        name: {"ours": ours.get(name, ABSENT), "expected": expected.get(name, ABSENT)}
        for name in sorted({*ours, *expected})
        if ours.get(name, ABSENT) != expected.get(name, ABSENT)
    }
    assert not differing, "\n".join(f"{name}: {values!r:.600}" for name, values in differing.items())
