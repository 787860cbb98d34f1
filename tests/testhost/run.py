"""Boots the test host with the current checkout, runs one command, and throws the VM away."""

import importlib.metadata
import os
import re
import select
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet.models.local import config
from sandfleet_templates import ext4, kit, process, stock
from sandfleet_templates.kit import kernel
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from sandfleet_templates.stock import build_vm
from sandfleet_templates.tree import Tree
from tests.testhost import build

CHECKOUT = "/work/checkout"

# It gets one CPU. With several, two races in QEMU's emulation crash a kernel that runs guests.
_CPU = ("-accel", "tcg", "-cpu", "EPYC,+svm,+npt")
# Its clocks run this many times slower. At full speed, timer ticks and idle servers would take most of the
# emulator's time. QEMU's own -icount cannot do this: it makes the emulated AMD-V repeat interrupts.
_DILATION = 6
_FAKETIME = Path("/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1")
_MODULES = ("virtio_mmio", "virtio_blk", "virtio_console", "ext4", "kvm_amd", "tun")
_START = "/bin/sh -c 'mkdir /work && mount -t ext4 /dev/vdc /work && exec /work/init'"
_ENV = {
    "PATH": f"{build.VENV}/bin:/usr/sbin:/usr/bin",
    "VIRTUAL_ENV": build.VENV,
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "SANDFLEET_CACHE": "/work/cache",
}


def run_in_test_host(
    argv, *, env=None, timeout=600, templates=("base",), programs=None, on_output=None, progress=silent
):
    """Run `argv` as root in a copy of the checkout. Return its exit code, and both outputs as one text.

    `timeout` starts at boot, after any build, and ends in a TimeoutError that holds the output so far.
    `templates` are the stock images that the test host finds built. `on_output` gets bytes as they come.
    `programs` are static programs of this machine, by the names that they get on the PATH there.
    """
    files = {f"installed/bin/{name}": Path(path).read_bytes() for name, path in (programs or {}).items()}
    files["command"] = _command(argv, {**_ENV, **(env or {})})
    files["init"] = Path(__file__).with_name("init.sh").read_bytes()
    with machine(build.ensure_debian, files, templates, progress) as (qemu, folder):
        return _boot(qemu, folder, timeout, on_output)


@contextmanager
def machine(ensure_debian, files, templates, progress, *, more_disks=()):
    """QEMU's command, without a console, and a temporary folder. The guest runs `init`, one of `files`.

    Those are in /work, beside the checkout and the cache. `more_disks` come after /dev/vdc.
    """
    cache = config.cache().absolute()
    layer = ensure_layer(cache, None, progress)
    image, modules = build.ensure_kernel(cache, layer, progress)
    debian = ensure_debian(cache, modules, progress)
    python = Tree(debian / "python")
    venv = build.ensure_venv(cache, python, progress)
    built = [kit.ensure_kit(cache, progress=progress).tools]
    built += [stock.ensure_stock(name, cache, progress=progress).path for name in set(templates)]
    with tempfile.TemporaryDirectory(prefix="sandfleet-testhost-") as name:
        folder = Path(name)
        work = Tree(folder / "work")
        _add_checkout(work, python)
        for file, content in files.items():
            work.write(file, content, 0o755)
        for entry in (file.parent for file in built):
            shutil.copytree(
                entry, work.path / "cache" / entry.relative_to(cache), copy_function=_link_or_copy
            )
        ext4.write_image(work, folder / "work.ext4", spare=2**30)
        initramfs = kernel.initramfs(
            layer.busybox, kernel.load_order(modules, _MODULES), _START, writable=True
        )
        (folder / "initramfs").write_bytes(initramfs)
        qemu = build_vm.command(image, folder / "initramfs", cpu=_CPU, cpus=1, memory_mib=4096)
        disks = [debian / "root.ext4", venv, folder / "work.ext4", *more_disks]
        yield [*_slowed(qemu), *build_vm.disks(*disks, discard_writes=True)], folder


def _slowed(qemu):
    """libfaketime slows the emulated timers. The TSC is this machine's, so the guest is told a higher rate.

    It is preloaded, since the `faketime` command can trip over a semaphore that a killed run has left.
    """
    if not _FAKETIME.exists():
        raise HostError(f"The test host needs {_FAKETIME}. Install the package libfaketime.")
    rate = re.compile(r"(?<=tsc_early_khz=)\d+")
    qemu = [rate.sub(lambda found: str(int(found[0]) * _DILATION), word) for word in qemu]
    return ["env", f"LD_PRELOAD={_FAKETIME}", f"FAKETIME=+0 x{1 / _DILATION}", *qemu]


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


def _add_checkout(work, python):
    """Copy all that git does not ignore, and lay out what `pip install --editable` would add for it."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=build.PROJECT, text=True).split("\0"):
        if (source := build.PROJECT / name).is_file():
            work.write(f"checkout/{name}", source.read_bytes(), source.stat().st_mode & 0o777 | 0o444)
    pyproject = build.read_pyproject()
    project, packages = (
        pyproject["project"],
        pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
    )
    version = importlib.metadata.version(project["name"])
    site = f"installed/{build.SITE_PACKAGES}"
    work.write(f"{site}/sandfleet.pth", "".join(f"{CHECKOUT}/{Path(name).parent}\n" for name in packages))
    metadata = f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n"
    work.write(f"{site}/{project['name']}-{version}.dist-info/METADATA", metadata)
    for name, target in project["scripts"].items():
        module, _, function = target.partition(":")
        script = (
            f"#!{build.VENV}/bin/python\nfrom {module} import {function}\nraise SystemExit({function}())\n"
        )
        work.write(f"installed/bin/{name}", script, 0o755)
    compile_all = ["-I", "-S", "-B", "-m", "compileall", "-q"]
    python.run("usr/bin/python3", *compile_all, *(work.path / "checkout" / name for name in packages))


def _command(argv, env):
    command = shlex.join(["env", "-i", *(f"{name}={value}" for name, value in env.items()), *map(str, argv)])
    return f"cd {CHECKOUT} && exec {command}\n"


def _boot(qemu, folder, timeout, on_output):
    console, complaints = folder / "console", folder / "qemu.log"
    console.touch()
    devices = ["-serial", f"file:{console}", "-chardev", "stdio,id=output,signal=off"]
    devices += ["-device", "virtio-serial-device", "-device", "virtserialport,chardev=output,nr=1"]
    # QEMU warns of each EPYC feature that it cannot emulate, and closes the port if its input ends.
    quietly = ["sh", "-c", 'sleep infinity | { "$@" 2> "$0"; kill 0; }', complaints]
    deadline, output = time.monotonic() + timeout, bytearray()
    with process.supervised([*quietly, *qemu, *devices]) as vm:
        while (left := deadline - time.monotonic()) > 0 and select.select([vm.stdout], [], [], left)[0]:
            if not (chunk := os.read(vm.stdout.fileno(), 65536)):
                return _exit_code(console, complaints), output.decode(errors="replace")
            output += chunk
            if on_output:
                on_output(chunk)
    raise TimeoutError(
        f"The test host ran for over {timeout:g} s. Its output:\n{output.decode(errors='replace')}"
    )


def _exit_code(console, complaints):
    text = console.read_text(errors="replace")
    if found := re.search(r"testhost: exit code (\d+)", text):
        return int(found[1])
    errors = [line for line in complaints.read_text().splitlines() if "warning:" not in line]
    # Of a kernel that crashed, the first complaint tells the cause.
    first = re.search(r".*(BUG:|Oops|general protection|int3:|Kernel panic)", text)
    shown = text[first.start() :][:6000] if first else text[-3000:]
    raise HostError("\n".join(["The test host stopped before its command ended:", shown, *errors]))
