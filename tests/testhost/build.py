"""The test host's cached kernel and disks: Debian, and a virtual environment that changes more often."""

import lzma
import tomllib
from functools import partial
from pathlib import Path

from sandfleet_templates import debian, ext4, system
from sandfleet_templates.cache import CacheSlot, fingerprint
from sandfleet_templates.stock.install import install
from sandfleet_templates.tree import Tree

PROJECT = Path(__file__).resolve().parents[2]
VENV = "/opt/venv"
SITE_PACKAGES = "lib/python3.13/site-packages"

_SUITE = "trixie"
_PACKAGES = sorted(
    {*system.PROGRAMS.values(), "python3", "python3-venv", "busybox", "iproute2", "kmod", "mount", "procps"}
)
# Enough of Debian to run its Python on this machine, which installs and byte-compiles at native speed.
_PYTHON = ("usr/bin", "usr/lib/python3.13", "usr/lib/x86_64-linux-gnu", "usr/share/python-wheels")
# Not the rest of the extra `dev`, which takes minutes to install and, as pytest's plugins, to load there.
_TEST_TOOLS = ("hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "trustme")
_REVISION = 1  # raise it with any change to what this module builds


def ensure_kernel(cache, layer, progress):
    """Debian 13's image and modules. The kernel of the kit's `layer` is too old to track a VMM's writes."""
    slot = CacheSlot(
        cache / "testhost/kernel", fingerprint(_SUITE, _REVISION), "the test host's kernel", keep=0
    )
    folder = slot.ensure(partial(_build_kernel, layer), progress).path
    return folder / "vmlinuz", next(folder.glob("lib/modules/*"))


def ensure_debian(cache, modules, progress, *, name="debian", packages=_PACKAGES, script=""):
    """A folder with `root.ext4` and the tree `python`. `modules` are those of the kernel that it boots."""
    selection = debian.Selection(packages, suite=_SUITE, script=script)
    key = fingerprint(selection, modules.name, _REVISION)
    slot = CacheSlot(cache / "testhost" / name, key, "the test host", keep=0)
    return slot.ensure(partial(_build_debian, selection, cache, modules), progress).path


def ensure_venv(cache, python, progress):
    """The disk that holds the project's dependencies, to be mounted at `VENV`."""
    requirements = sorted([*read_pyproject()["project"]["dependencies"], *_TEST_TOOLS])
    constraints = PROJECT / "constraints.txt"
    pins = constraints.read_text() if constraints.exists() else ""
    key = fingerprint(_SUITE, requirements, pins, _REVISION)
    slot = CacheSlot(cache / "testhost/venv", key, "the test host's virtual environment")
    return slot.ensure(partial(_build_venv, python, requirements, pins), progress).path / "venv.ext4"


def read_pyproject():
    return tomllib.loads((PROJECT / "pyproject.toml").read_text())


def _build_kernel(layer, out, work, progress):
    extracted = debian.extract(
        debian.Selection(("linux-image-cloud-amd64",), suite=_SUITE), work, progress
    ).path
    next(extracted.glob("boot/vmlinuz-*")).rename(out / "vmlinuz")
    (out / "lib").mkdir()
    [modules] = (extracted / "usr/lib/modules").rename(out / "lib/modules").iterdir()
    for packed in list(modules.rglob("*.ko.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    layer.tree.run("bin/depmod", "--basedir", out, "--config", layer.tree.path / "etc", modules.name)
    return {}


def _build_debian(selection, cache, modules, out, work, progress):
    tree = install(selection, work, cache, progress)
    for file in modules.rglob("*"):
        if file.is_file():
            tree.write(f"usr/lib/modules/{file.relative_to(modules.parent)}", file.read_bytes())
    tree.write("etc/hosts", "127.0.0.1 localhost sandfleet\n::1 localhost\n")
    progress("Writing the image")
    ext4.write_image(tree, out / "root.ext4", spare=16 * 2**30)
    for name in _PYTHON:
        (out / "python" / name).parent.mkdir(parents=True, exist_ok=True)
        (tree.path / name).rename(out / "python" / name)
    return {}


def _build_venv(python, requirements, pins, out, work, progress):
    venv = Tree(work / "venv")
    site = venv.path / SITE_PACKAGES
    (work / "constraints.txt").write_text(pins)
    pip = next(python.path.glob("usr/share/python-wheels/pip-*.whl")) / "pip"
    options = ["--only-binary=:all:", "--no-compile", "--no-cache-dir", "-c", work / "constraints.txt"]
    progress(f"Installing {len(requirements)} requirements")
    python.run("usr/bin/python3", "-I", "-S", "-B", pip, "install", "--target", site, *options, *requirements)
    for script in (site / "bin").iterdir():
        body = script.read_text().partition("\n")[2]
        venv.write(f"bin/{script.name}", f"#!{VENV}/bin/python\n{body}", 0o755)
    venv.remove(f"{SITE_PACKAGES}/bin")
    venv.write("pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    venv.link("bin/python", "/usr/bin/python3")
    venv.link("bin/python3", "python")
    progress("Byte-compiling")
    python.compile(site, venv.path)
    ext4.write_image(venv, out / "venv.ext4", spare=256 * 2**20)
    return {}
