"""What is in each stock template."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sandfleet_templates import debian, process
from sandfleet_templates.install import install
from sandfleet_templates.layer import ensure_layer
from sandfleet_templates.parts import Progress
from sandfleet_templates.tree import Tree

Recipe = Callable[[Path, Path, str | None, Progress], Tree]
"""Takes a folder to work in, the cache, the mirror and where to report."""

_HOSTS = "127.0.0.1 localhost\n::1 localhost\n"
_PASSWD = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
_CODE_PACKAGES = (
    "ca-certificates",
    "curl",
    "git",
    "nodejs",
    "npm",
    "procps",
    "python-is-python3",
    "python3",
    "python3-pip",
    "python3-venv",
)


def base(work: Path, cache: Path, mirror: str | None, progress: Progress) -> Tree:
    """The kit's BusyBox, and little else."""
    busybox = ensure_layer(cache, mirror, progress).busybox
    tree = Tree(work / "base")
    tree.write("bin/busybox", busybox.read_bytes(), 0o755)
    applets: set[str] = set()
    process.run([busybox, "--list"], on_line=applets.add)
    for applet in applets - {"busybox"}:
        tree.link(f"bin/{applet}", "busybox")
    for name, target in {"sbin": "bin", "usr/bin": "../bin", "usr/sbin": "../bin"}.items():
        tree.link(name, target)
    for name in ("dev", "home", "mnt", "proc", "run", "sys", "usr/local/bin", "workspace"):
        tree.mkdir(name)
    for name, mode in {"root": 0o700, "tmp": 0o1777, "var/tmp": 0o1777}.items():
        tree.mkdir(name, mode)
    tree.write("etc/passwd", _PASSWD)
    tree.write("etc/group", "root:x:0:\nnogroup:x:65534:\n")
    tree.write("etc/hosts", _HOSTS)
    return tree


def code(work: Path, cache: Path, mirror: str | None, progress: Progress) -> Tree:
    """Debian with Python and Node.js."""
    tree = install(debian.Selection(_CODE_PACKAGES, mirror), work, cache, progress)
    tree.mkdir("workspace")
    tree.write("etc/hosts", _HOSTS)
    # Debian guards its Python against pip, but this system is thrown away after one job.
    tree.write("etc/pip.conf", "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n")
    return tree


RECIPES: Mapping[str, Recipe] = {"base": base, "code": code}
