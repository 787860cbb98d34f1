"""The guest kit: the kernel, initramfs and tools disk that every VM boots."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import ext4, process
from sandfleet_templates.cache import CacheEntry, CacheSlot, fingerprint, stamp
from sandfleet_templates.kit import layer
from sandfleet_templates.models import Kit, Progress
from sandfleet_templates.progress import silent
from sandfleet_templates.tree import Tree

AGENT = Path(__file__).parents[1] / "agent"

_FILES = ("vmlinux", "initramfs", "tools.ext4")
_MODULES = (
    "virtio_mmio",
    "virtio_balloon",
    "virtio_blk",
    "virtio_console",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "overlay",
    "ext4",
)
_COMMAND = "/usr/bin/python3 -I -S -m sandfleet_agent"
_REVISION = 2  # raise it with any change to what `_build` makes


def cached_kit(cache: Path) -> Kit | None:
    """The kit of this version of Sandfleet, if it has been built."""
    entry = _slot(cache, _agent_source()).find()
    return _kit(entry) if entry else None


def ensure_kit(cache: Path, *, mirror: str | None = None, progress: Progress = silent) -> Kit:
    """The kit, built first if need be. Its files stay for as long as this process lives."""
    agent = _agent_source()
    return _kit(_slot(cache, agent).ensure(partial(_build, cache, mirror, agent), progress))


def source_fingerprint() -> str:
    """Equal for the releases whose kits can stand for each other."""
    return _key(_agent_source())


def _agent_source() -> dict[str, bytes]:
    # Read once, so that the key describes what is built even if the files change meanwhile.
    return {str(path.relative_to(AGENT)): path.read_bytes() for path in sorted(AGENT.rglob("*.py"))}


def _slot(cache: Path, agent: Mapping[str, bytes]) -> CacheSlot:
    return CacheSlot(cache / "kit", _key(agent), "the guest kit")


def _key(agent: Mapping[str, bytes]) -> str:
    return fingerprint(layer.KEY, _MODULES, _COMMAND, _REVISION, agent)


def _kit(entry: CacheEntry) -> Kit:
    return Kit(entry.facts["digest"], *(entry.file(name) for name in _FILES))


def _build(
    cache: Path, mirror: str | None, agent: Mapping[str, bytes], out: Path, work: Path, progress: Progress
) -> dict[str, str]:
    debian = layer.ensure_layer(cache, mirror, progress)
    elf, initramfs, tools = (out / name for name in _FILES)
    progress("Writing the tools disk")
    ext4.write_image(_with_agent(debian, agent, work / "tools"), tools)
    shutil.copyfile(debian.kernel, elf)
    initramfs.write_bytes(debian.initramfs(_MODULES, _COMMAND))
    return stamp(elf, initramfs, tools)


def _with_agent(debian: layer.Layer, agent: Mapping[str, bytes], folder: Path) -> Tree:
    try:
        shutil.copytree(debian.tree.path, folder, symlinks=True, copy_function=os.link)
    except shutil.Error as error:  # it gathers the failures as text
        reasons = [reason for _, _, reason in error.args[0]]
        process.raise_if_disk_full(reasons)
        raise OSError(reasons[0]) from error
    tree = Tree(folder)
    package = f"{debian.stdlib}/sandfleet_agent"
    tree.mkdir(package)
    for name, source in agent.items():
        tree.write(f"{package}/{name}", source)
    try:
        debian.tree.compile(folder / package, folder)
    except process.ProgramFailed as error:
        raise HostError(f"The guest agent does not compile: {' '.join(error.output)}") from error
    return tree
