"""The guest kit: the kernel, initramfs and tools disk that every VM boots."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sandfleet._errors import HostError
from sandfleet_templates import ext4, kernel, layer, process
from sandfleet_templates.cache import Entry, Slot, digest, fingerprint
from sandfleet_templates.parts import Kit, Progress
from sandfleet_templates.progress import silent

AGENT = Path(__file__).with_name("agent")

_FILES = ("vmlinux", "initramfs", "tools.ext4")
_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "overlay",
    "ext4",
)
_COMMAND = "/usr/bin/python3 -I -S -m sandfleet_agent"
_REVISION = 1  # raise it with any change to what `_build` makes


def cached_kit(cache: Path) -> Kit | None:
    """The kit of this version of Sandfleet, if it has been built."""
    entry = _slot(cache, _agent_source()).find()
    return _kit(entry) if entry else None


def ensure_kit(cache: Path, *, mirror: str | None = None, progress: Progress = silent) -> Kit:
    """The kit, built first if need be. Its files stay for as long as this process lives."""
    agent = _agent_source()
    return _kit(_slot(cache, agent).ensure(partial(_build, cache, mirror, agent), progress))


def _agent_source() -> dict[str, bytes]:
    # Read once, so that the key describes what is built even if the files change meanwhile.
    return {str(path.relative_to(AGENT)): path.read_bytes() for path in sorted(AGENT.rglob("*.py"))}


def _slot(cache: Path, agent: Mapping[str, bytes]) -> Slot:
    return Slot(cache / "kit", fingerprint(layer.KEY, _MODULES, _COMMAND, _REVISION, agent), "the guest kit")


def _kit(entry: Entry) -> Kit:
    return Kit(entry.facts["digest"], *(entry.path / name for name in _FILES))


def _build(
    cache: Path, mirror: str | None, agent: Mapping[str, bytes], out: Path, work: Path, progress: Progress
) -> dict[str, str]:
    debian = layer.ensure_layer(cache, mirror, progress)
    elf, initramfs, tools = (out / name for name in _FILES)
    progress("Writing the tools disk")
    tree = shutil.copytree(debian.tree, work / "tree", symlinks=True, copy_function=os.link)
    package = tree / debian.stdlib.relative_to(debian.tree) / "sandfleet_agent"
    package.mkdir()
    for name, source in agent.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(source)
    try:
        debian.compile(package, tree)
    except process.ProgramFailed as error:
        raise HostError(f"The guest agent does not compile: {' '.join(error.output)}") from error
    ext4.write_image(tree, tools)
    shutil.copyfile(debian.kernel, elf)
    modules = kernel.load_order(debian.modules, _MODULES)
    initramfs.write_bytes(kernel.initramfs(debian.busybox, modules, _COMMAND))
    return {"digest": digest(elf, initramfs, tools), "kernel": debian.modules.name}
