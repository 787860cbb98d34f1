"""The part of the kit that comes from Debian, cached apart so that a new agent needs no download."""

from dataclasses import dataclass
from pathlib import Path

from sandfleet_templates import debian, kernel, process
from sandfleet_templates.cache import Slot, fingerprint
from sandfleet_templates.parts import Progress

_PACKAGES = ("linux-image-cloud-amd64", "python3-minimal", "libpython3-stdlib", "busybox-static", "kmod")
_KEPT = ("bin", "sbin", "lib", "lib64", "usr/bin", "usr/lib")
_REVISION = 1  # raise it with any change to what `_build` makes

KEY = fingerprint(debian.SUITE, _PACKAGES, _KEPT, _REVISION)


@dataclass(frozen=True)
class Layer:
    path: Path

    @property
    def kernel(self) -> Path:
        return self.path / "vmlinux"

    @property
    def tree(self) -> Path:
        """The tools disk, but for the agent."""
        return self.path / "tree"

    @property
    def busybox(self) -> Path:
        return self.tree / "bin/busybox"

    @property
    def modules(self) -> Path:
        return next((self.tree / "lib/modules").iterdir())

    @property
    def stdlib(self) -> Path:
        return next((self.tree / "usr/lib").glob("python3.*"))

    def run(self, program: str, *arguments: str | Path) -> None:
        """Run one of the guest's programs on the host, with the guest's loader and libraries."""
        libraries = [self.tree / "lib/x86_64-linux-gnu", self.tree / "usr/lib/x86_64-linux-gnu"]
        loader = [libraries[0] / "ld-linux-x86-64.so.2", "--library-path", ":".join(map(str, libraries))]
        process.run([*loader, "--argv0", self.tree / program, self.tree / program, *arguments])

    def compile(self, folder: Path, root: Path) -> None:
        """Byte-compile a folder for the guest's Python, which will see `root` as `/`."""
        options = ["-q", "-f", "--invalidation-mode=unchecked-hash", "-s", str(root), "-p", "/"]
        self.run("usr/bin/python3", "-I", "-S", "-B", "-m", "compileall", *options, folder)


def ensure_layer(cache: Path, mirror: str | None, progress: Progress) -> Layer:
    def build(out: Path, work: Path, report: Progress) -> dict[str, str]:
        _build(Layer(out), work / "debian", mirror, report)
        return {}

    return Layer(
        Slot(cache / "layer", KEY, "the guest's kernel and tools", keep=0).ensure(build, progress).path
    )


def _build(layer: Layer, extracted: Path, mirror: str | None, progress: Progress) -> None:
    debian.extract(_PACKAGES, extracted, mirror, progress)
    progress("Unpacking the kernel")
    kernel.unpack(next(extracted.glob("boot/vmlinuz-*")), layer.kernel)
    for folder in ("usr", "etc", "dev", "proc", "sys", "run", "tmp", "mnt"):
        (layer.tree / folder).mkdir(parents=True)
    for folder in _KEPT:
        (extracted / folder).rename(layer.tree / folder)
    (layer.tree / "bin/sh").unlink(missing_ok=True)
    (layer.tree / "bin/sh").symlink_to("busybox")
    (layer.tree / "bin/depmod").symlink_to("kmod")
    layer.run("bin/depmod", "--basedir", layer.tree, "--config", layer.tree / "etc", layer.modules.name)
    progress("Byte-compiling the standard library")
    layer.compile(layer.stdlib, layer.tree)
