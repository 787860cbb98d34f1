"""Starts a program behind all the layers that work on this host. All of this blocks."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandfleet_workers.jail import seccomp, spawner, visible_files
from sandfleet_workers.jail.cgroups import JailLimits, ProcessCgroups

LAYERS = ("user", "mount", "pid", "ipc", "network", "seccomp", "cgroup")
FIRST_USER = 1_900_000_000

_NEED_ROOT = tuple(layer for layer in LAYERS if layer != "seccomp")  # a VMM has a filter of its own
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "SYS_PTRACE": 19,
    "SYS_ADMIN": 21,
    "MKNOD": 27,
}
_TRIAL = JailLimits(cpus=1, memory=256 << 20, tasks=16, file_size=4096)
_NO_LOADER = "Failed to exec into Firecracker: No such file"  # says its jailer, which has just copied it in


@dataclass(frozen=True)
class JailSpec:
    """What one program gets. It can read its folder and what the links there lead to, and make no file."""

    folder: Path | None
    limits: JailLimits
    writable: Sequence[str] = ()  # files in the folder, which are made if they are missing
    devices: Sequence[str] = ()
    network: int | None = None  # a namespace's descriptor; otherwise it gets an empty one
    # For a program that insists on opening a shared file to write, yet only reads it. Any open with just
    # O_RDWR yields this file, open for reading.
    opened_read_only: str | None = None


@dataclass(frozen=True)
class JailedProcess:
    """A child of this process. Once it has been reaped, `release` it."""

    pid: int
    user: int  # and group
    cgroups: ProcessCgroups | None

    def allow_write(self, file: Path) -> None:
        """Let it write a file in its folder, which is made if it is missing."""
        _share_with_group(file)
        os.chown(file, -1, self.user)
        file.parent.chmod(0o711)

    def release(self) -> None:
        if self.cgroups:
            self.cgroups.remove()


@dataclass(frozen=True)
class Jail:
    first_user: int = FIRST_USER
    cgroups: ProcessCgroups | None = None
    missing: Mapping[str, str] = field(default_factory=dict)  # for each layer, why and how to fix it
    jailer: str | None = None  # Firecracker's, which then changes the root and user, and makes the devices

    @classmethod
    def absent(cls, reason: str) -> "Jail":
        return cls(missing=dict.fromkeys(_NEED_ROOT, reason))

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer for layer in LAYERS if layer not in self.missing)

    @property
    def usable(self) -> bool:
        return "user" not in self.missing

    @property
    def shortfall(self) -> str | None:
        if not self.missing:
            return None
        return f"the jail lacks {', '.join(self.missing)}: {'; '.join(dict.fromkeys(self.missing.values()))}"

    def start(
        self, argv: Sequence[str], spec: JailSpec, env: Mapping[str, str], fds: Mapping[int, int]
    ) -> JailedProcess:
        """`fds` go by the numbers that they get inside, and must include standard error."""
        passed: dict[int | str, int] = {number: fd for number, fd in fds.items()}  # noqa: C416
        if spec.network is not None:
            passed["network"] = spec.network
        for name in spec.writable:
            assert spec.folder
            _share_with_group(spec.folder / name)
        rules = seccomp.program(read_write_is_stdin=bool(spec.opened_read_only), for_jailer=bool(self.jailer))
        request: dict[str, object] = {
            "jailer": self.jailer and {"program": self.jailer, "id": name_of(spec.folder or Path("trial"))},
            "argv": list(argv),
            "env": dict(env),
            "first_user": self.first_user,
            "folder": str(spec.folder or "/"),
            "writable": list(spec.writable),
            "system": visible_files.system_files(argv[0]),
            "shared": visible_files.shared_files(spec.folder) if spec.folder else [],
            "devices": [os.devnull, "/dev/urandom", *spec.devices],
            "stdin": spec.opened_read_only or os.devnull,
            "file_size": spec.limits.file_size,
            "seccomp": rules.hex(),
            "join": [],
        }
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as opened:
            cgroups = self.cgroups.make_child(spec.limits, spec.folder) if self.cgroups else None
            if cgroups:
                undo.callback(cgroups.remove)
                # Either way avoids moving a whole process, for which the kernel takes tens of milliseconds.
                if cgroups.version == 1:
                    request["join"] = [str(folder / "tasks") for folder in cgroups.distinct]
                else:
                    passed["cgroup"] = os.open(cgroups.distinct[0], os.O_RDONLY)
                    opened.callback(os.close, passed["cgroup"])
            pid, user = spawner.spawn(request, passed)
            undo.pop_all()
        return JailedProcess(pid, user, cgroups)


def name_of(folder: Path) -> str:
    """What the VMM of this folder is called on its command line."""
    return f"sandfleet-{folder.name}"


def open_jail(trial: Sequence[str], first_user: int = FIRST_USER, jailer: str | None = None) -> Jail:
    """Find out which layers work, by running a program behind them that must exit with 0."""
    if reason := _lack_of_privilege():
        return Jail.absent(reason)
    jail = Jail(first_user, jailer=jailer)
    try:
        whole = replace(jail, cgroups=ProcessCgroups.of("self").as_parent())
        _test_run(whole, trial)
        return whole
    except OSError as error:
        reason = (
            f"no cgroup can be made beneath the worker's own ({_cause(error)}); "
            "set Delegate=yes in its systemd unit, or give its container a writable /sys/fs/cgroup"
        )
    try:
        _test_run(jail, trial)
    except OSError as error:
        remedy = "let the worker make namespaces and mounts, and switch to users from jail_first_user up"
        if _NO_LOADER in str(error):
            remedy = "install a statically linked build, such as a release's, since its jail has no libraries"
        return Jail.absent(f"{os.path.basename(trial[0])} does not run in it ({_cause(error)}); {remedy}")
    return replace(jail, missing={"cgroup": reason})


def _lack_of_privilege() -> str | None:
    if os.geteuid():
        return "only root can set it up; run the worker as root"
    status = Path("/proc/self/status").read_text(errors="replace")
    held = int(re.findall(r"^CapEff:\s*(\w+)", status, re.MULTILINE)[0], 16)
    if lacking := [f"CAP_{name}" for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        return f"the worker needs more capabilities; give it {', '.join(lacking)}"
    return None


def _test_run(jail: Jail, argv: Sequence[str]) -> None:
    reading, writing = os.pipe()
    with open(reading, errors="replace") as errors:
        try:
            process = jail.start(argv, JailSpec(None, _TRIAL), {}, {2: writing})
        finally:
            os.close(writing)
        output = errors.read().strip()
    code = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
    process.release()
    if code:
        raise OSError(output or f"exit status {code}")


def _cause(error: OSError) -> str:
    return ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)


def _share_with_group(file: Path) -> None:
    """The file stays root's, so that the program can change neither its mode nor its times."""
    file.touch()
    file.chmod(0o664)
