"""Installs a whole Debian system, whatever privileges the caller has.

The packages' scripts must run as root. They do in a chroot for root, in a user namespace for a user
with subordinate ids, and otherwise in a VM, which works everywhere but is slow under emulation.
"""

import errno
import os
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import debian, ext4, process, system
from sandfleet_templates.cache import locked
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.models import Progress
from sandfleet_templates.progress import PackageCounter
from sandfleet_templates.stock import build_vm
from sandfleet_templates.tree import Owner, Tree

# Subordinate ids cannot enter a private home folder, so their builds cannot happen in the cache.
_STAGES = Path("/var/tmp")
_STAGE_PREFIX = "sandfleet-build-"

_VM_SPARE = 4 * 2**30
_VM_DONE = "sandfleet: installed"
_VM_SCRIPT = f"""\
#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive
trap 'sync; stty onlcr; echo b > /proc/sysrq-trigger' EXIT  # stty waits for the console to drain
printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
chmod 1777 /tmp /var/tmp
ln -s mawk /usr/bin/awk
cd /var/cache/apt/archives
dpkg --force-depends --install base-passwd_*.deb base-files_*.deb 2> /dev/null
rm /usr/bin/awk base-passwd_*.deb base-files_*.deb
dpkg --force-depends --force-unsafe-io --unpack *.deb 2> /tmp/errors || {{ tail /tmp/errors; exit 1; }}
dpkg --force-unsafe-io --configure --pending
sh -e /customize
rm *.deb /usr/sbin/policy-rc.d /install /customize
echo 'I: creating tarball...'
tar --create --one-file-system --numeric-owner --file /dev/vdb --directory / .
echo {_VM_DONE}
"""


def install(selection: debian.Selection, work: Path, cache: Path, progress: Progress) -> Tree:
    """Debian's essential packages, apt and the selection, with no trace of the host."""
    if os.geteuid() == 0:
        # With a mount namespace, no mount can outlive a killed build. Without one, there are no mounts.
        mode = "unshare" if _succeeds(["unshare", "--mount", "true"]) else "root"
        tree = _install_as_root(selection, mode, work, progress)
    elif _succeeds(_as_subordinate_root("true")):
        with _stage() as stage:
            tree = _install_in_user_namespace(selection, stage, work, progress)
    else:
        progress("This user cannot have a user namespace with subordinate ids, so a VM installs the packages")
        tree = install_in_vm(selection, work, cache, progress)
    debian.remove_host_traces(tree)
    return tree


def install_in_vm(selection: debian.Selection, work: Path, cache: Path, progress: Progress) -> Tree:
    layer = ensure_layer(cache, selection.mirror, progress)
    disk, archive, initramfs = work / "disk.ext4", work / "system.tar", work / "initramfs"
    everything = replace(selection, packages=["?essential", "mawk", "apt", *selection.packages])
    tree = debian.extract(everything, work, progress, keep_archives=True)
    counter = PackageCounter(progress, total=len(list(tree.path.glob("var/cache/apt/archives/*.deb"))))
    # dpkg would skip these, and so never own them.
    for name in ("usr/share/doc/*", "usr/share/info/*", "usr/share/locale/*", "usr/share/man/*"):
        tree.remove(name)
    tree.write("install", _VM_SCRIPT, 0o755)
    tree.write("customize", selection.script)
    progress("Starting the VM")
    ext4.write_image(tree, disk, spare=_VM_SPARE)
    shutil.rmtree(tree.path)
    archive.touch()
    os.truncate(archive, disk.stat().st_size)
    initramfs.write_bytes(layer.initramfs(["virtio_mmio", "virtio_blk", "ext4"], "/install", writable=True))
    output = build_vm.run(layer.kernel, initramfs, [disk, archive], counter.feed)
    if _VM_DONE not in output:
        if shutil.disk_usage(work).free < 2**20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise HostError(f"Debian's packages failed to install in a VM: {' / '.join(output[-5:])}")
    disk.unlink()
    return _unpack(archive, work, progress)


def _install_as_root(selection: debian.Selection, mode: str, work: Path, progress: Progress) -> Tree:
    """Root can read and remove what other users own, so it needs no archive."""
    root = work / "system"
    _install_in_chroot(selection, mode, root, progress)
    found = ((path, path.lstat()) for path in root.rglob("*"))
    owned = ((path, Owner(status.st_uid, status.st_gid)) for path, status in found)
    return Tree(root, {str(path.relative_to(root)): owner for path, owner in owned if owner != Owner()})


def _install_in_user_namespace(
    selection: debian.Selection, stage: Path, work: Path, progress: Progress
) -> Tree:
    archive = stage / "system.tar"
    try:
        _install_in_chroot(selection, "unshare", archive, progress)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise HostError(
                f"Cannot install Debian's packages: the disk that holds {_STAGES} is full. Free some space."
            ) from error
        raise
    return _unpack(archive, work, progress)


def _install_in_chroot(selection: debian.Selection, mode: str, target: Path, progress: Progress) -> None:
    options = [f"--mode={mode}", "--variant=apt"]
    if selection.script:
        options.append(f'--customize-hook=chroot "$1" sh -ec {shlex.quote(selection.script)}')
    debian.mmdebstrap(selection, options, target, progress)


def _unpack(archive: Path, work: Path, progress: Progress) -> Tree:
    progress("Unpacking the installed system")
    with tarfile.open(archive) as members:
        owners = {os.path.normpath(member.name): Owner(member.uid, member.gid) for member in members}
    tree = Tree(work / "system", {name: owner for name, owner in owners.items() if owner != Owner()})
    tree.path.mkdir()
    options = ["--extract", "--preserve-permissions", "--no-same-owner", "--anchored", "--exclude=./dev/*"]
    process.run(["tar", *options, "--force-local", "--file", archive], cwd=tree.path)
    archive.unlink()
    return tree


@contextmanager
def _stage() -> Iterator[Path]:
    """A folder that subordinate ids can reach. Those that killed builds left behind go first."""
    for old in _STAGES.glob(f"{_STAGE_PREFIX}*"):
        with suppress(OSError):
            # An empty one may be new, and about to be locked.
            if old.lstat().st_uid == os.geteuid() and any(old.iterdir()):
                with locked(old):
                    _remove_stage(old)
    stage = Path(tempfile.mkdtemp(prefix=_STAGE_PREFIX, dir=_STAGES))
    with locked(stage):
        try:
            stage.chmod(0o755)
            yield stage
        finally:
            _remove_stage(stage)


def _remove_stage(stage: Path) -> None:
    shutil.rmtree(stage, ignore_errors=True)
    if stage.exists():  # what is left belongs to subordinate ids
        _succeeds(_as_subordinate_root("find", stage, "-xdev", "-mindepth", "2", "-delete"))
        shutil.rmtree(stage, ignore_errors=True)


def _as_subordinate_root(*argv: str | Path) -> process.Command:
    return [system.program("mmdebstrap"), "--unshare-helper", *argv]


def _succeeds(argv: process.Command) -> bool:
    try:
        process.run(argv, cwd=Path("/"))
    except process.ProgramFailed:
        return False
    return True
