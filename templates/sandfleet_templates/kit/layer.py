"""The part of the kit that comes from Debian, cached apart so that a new agent needs no download."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandfleet_templates import debian
from sandfleet_templates.cache import CacheSlot, fingerprint
from sandfleet_templates.kit import kernel
from sandfleet_templates.models import Progress
from sandfleet_templates.tree import Tree

_PACKAGES = ("linux-image-cloud-amd64", "python3-minimal", "libpython3-stdlib", "busybox-static", "kmod")
_KEPT = ("bin", "sbin", "lib", "lib64", "usr/bin", "usr/lib")
_REVISION = 2  # raise it with any change to what `_build` makes

KEY = fingerprint(debian.SUITE, _PACKAGES, _KEPT, _REVISION)


@dataclass(frozen=True)
class Layer:
    path: Path

    @property
    def kernel(self) -> Path:
        return self.path / "vmlinux"

    @property
    def tree(self) -> Tree:
        """The tools disk, but for the agent."""
        return Tree(self.path / "tree")

    @property
    def busybox(self) -> Path:
        return self.tree.path / "bin/busybox"

    @property
    def modules(self) -> Path:
        return next((self.tree.path / "lib/modules").iterdir())

    @property
    def stdlib(self) -> str:
        """The name of Python's standard library in `tree`."""
        return str(next(self.tree.path.glob("usr/lib/python3.*")).relative_to(self.tree.path))

    def initramfs(self, modules: Sequence[str], command: str, *, writable: bool = False) -> bytes:
        return kernel.initramfs(self.busybox, kernel.load_order(self.modules, modules), command, writable)


def ensure_layer(cache: Path, mirror: str | None, progress: Progress) -> Layer:
    slot = CacheSlot(cache / "layer", KEY, "the guest's kernel and tools", keep=0)
    return Layer(slot.ensure(partial(_build, mirror), progress).path)


def _build(mirror: str | None, out: Path, work: Path, progress: Progress) -> dict[str, str]:
    layer = Layer(out)
    tree = layer.tree
    extracted = debian.extract(debian.Selection(_PACKAGES, mirror), work, progress).path
    progress("Unpacking the kernel")
    kernel.unpack(next(extracted.glob("boot/vmlinuz-*")), layer.kernel)
    for folder in ("usr", "etc", "dev", "proc", "sys", "run", "tmp", "mnt"):
        tree.mkdir(folder)
    for folder in _KEPT:
        (extracted / folder).rename(tree.path / folder)
    tree.link("bin/sh", "busybox")
    tree.link("bin/depmod", "kmod")  # Debian's own link is absolute, so it would lead to the host's
    tree.run("bin/depmod", "--basedir", tree.path, "--config", tree.path / "etc", layer.modules.name)
    progress("Byte-compiling the standard library")
    tree.compile(tree.path / layer.stdlib, tree.path)
    return {"kernel": layer.modules.name}
