"""Which of the host's files a jailed program sees. All of this blocks."""

import contextlib
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_OF_THE_SYSTEM = ("lib/x86_64-linux-gnu", "lib64", "lib/qemu", "share/qemu", "share/seabios")
_OF_ANOTHER_PREFIX = ("lib", "lib64", "libexec", "share/qemu")


@cache
def system_files(program: str) -> tuple[str, ...]:
    """The program, with the folders of its libraries and firmware."""
    real = Path(program).resolve()
    paths = [Path(root, name) for root in ("/", "/usr") for name in _OF_THE_SYSTEM]
    if (prefix := real.parent.parent) not in (Path("/"), Path("/usr")):
        paths += [Path("/etc/ld.so.cache"), *(prefix / name for name in _OF_ANOTHER_PREFIX)]
    with open(real, "rb") as file:
        if file.read(2) == b"#!":  # a wrapper
            paths += [Path("/bin"), Path("/usr/bin")]
    return tuple(str(path) for path in dict.fromkeys([*paths, Path(program)]) if path.exists())


def shared_files(folder: Path) -> list[str]:
    """Open a VM's folder to a user who knows its names, and return the files that its links lead to."""
    return [str(path) for path in dict.fromkeys(_linked(folder)) if _make_readable(path)]


def _linked(folder: Path) -> Iterator[Path]:
    folder.chmod(0o711)
    for path in folder.iterdir():
        if path.is_symlink():
            target = path.readlink()
            yield from target.iterdir() if target.is_dir() else [target]
        elif path.is_dir():
            yield from _linked(path)


def _make_readable(path: Path) -> bool:
    """Their parent folders still keep these files from the host's users. False if the file is gone."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    if not mode & stat.S_IROTH:
        with contextlib.suppress(OSError):  # the program will name the file that it cannot read
            path.chmod(mode | stat.S_IROTH)
    return True
