"""Ask git which files belong to a working tree, and split them into parts that are uploaded one by one."""

import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import HostError, InvalidRequest
from .notices import left_out_once

# The time of every file of an undated archive, until the guest replaces it. It is late enough for zip.
NO_TIME = 946_684_800
_SUBMODULE, _EXECUTABLE = b"160000 ", b"100755 "
_LFS_POINTER, _LONGEST_POINTER = b"version https://git-lfs.github.com/spec/", 1024
_UNREADABLE = re.compile(r"could not open directory ('.*': .*)")
# A hook has these set, and they would send git to another repository than the folder's own.
_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
# Git writes nothing, shows commits as they are stored, and fetches nothing for a partial clone.
_ONLY_READ = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_GRAFT_FILE": os.devnull,
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",  # for a git that is too old for the line above
}
_SMALLEST_PART = 1024 * 1024
_USUAL_MOST_PARTS = 32
_TAR_HEADER = 512


def git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    may_lack: bool = False,
) -> bytes:
    """What git prints. With `may_lack`, its exit code 1 says only that there is no answer."""
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY}
    try:
        done = subprocess.run(
            [
                "git",
                "-c",
                "core.fsmonitor=false",
                "-c",
                "advice.graftFileDeprecated=false",
                "-C",
                folder,
                *arguments,
            ],
            env=inherited | _ONLY_READ | {"LC_ALL": "C", **(env or {})},
            input=stdin,
            capture_output=True,
        )
    except FileNotFoundError:
        raise HostError(f"checkout {folder}: git is not installed") from None
    if done.returncode and not (may_lack and done.returncode == 1):
        cause = " ".join(done.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
        raise InvalidRequest(f"checkout {folder}: git says: {cause}")
    if unreadable := _UNREADABLE.search(done.stderr.decode(errors="replace")):  # git only warns
        raise InvalidRequest(
            f"checkout {folder}: cannot read {unreadable[1]}; have git ignore it, or mend that"
        )
    return done.stdout


def _listed(folder: Path, *options: str) -> list[bytes]:
    return git(folder, "ls-files", "-z", *options).split(b"\0")[:-1]


def executables(folder: Path) -> set[str]:
    """The files that the index marks as such."""
    lines = _listed(folder, "--stage", "--recurse-submodules")
    return {os.fsdecode(line.split(b"\t", 1)[1]) for line in lines if line.startswith(_EXECUTABLE)}


def files(folder: Path) -> dict[str, int]:
    """What `git add --all` would leave in the index, with the contents of submodules, and each one's size."""
    tracked = [line.split(b"\t", 1) for line in _listed(folder, "--stage")]
    submodules = {os.fsdecode(name) for about, name in tracked if about.startswith(_SUBMODULE)}
    names = [name for _, name in tracked] + _listed(folder, "--others", "--exclude-standard")
    top, real, found = os.path.realpath(folder), {"": True}, {}
    for name in map(os.fsdecode, names):
        # The index may still list a file below what has become a link, and so may lead anywhere.
        if (parent := name.rpartition("/")[0]) not in real:
            real[parent] = Path(os.path.realpath(path := Path(top, parent))) == path
        try:
            about = os.lstat(os.path.join(top, name))
        except (FileNotFoundError, NotADirectoryError):  # deleted, or outside a sparse checkout
            continue
        except OSError as error:
            raise InvalidRequest(f"checkout {folder}: cannot read {name}: {error.strerror}") from None
        if not real[parent]:
            continue
        if stat.S_ISREG(about.st_mode) or stat.S_ISLNK(about.st_mode):
            found[name] = about.st_size
        elif name in submodules and stat.S_ISDIR(about.st_mode):
            found[name] = 0
            if (folder / name / ".git").exists():
                found |= {f"{name}/{inner}": size for inner, size in files(folder / name).items()}
            else:
                left_out_once(
                    f"the submodule {folder / name} goes in empty; run `git submodule update --init`"
                )
        elif name.endswith("/"):
            left_out_once(f"did not send {folder / name}: it is an untracked repository")
    _tell_of_lfs_pointers(folder, {name: found[name] for name in map(os.fsdecode, names) if name in found})
    return found


def filters(folder: Path, names: Iterable[bytes]) -> dict[bytes, bytes]:
    """The filter of each file that has one. A partial clone may lack the attributes of files not on disk."""
    asked = b"".join(b"./%s\0" % name for name in names)
    found = git(folder, "check-attr", "-z", "--stdin", "filter", stdin=asked).split(b"\0")[:-1]
    pairs = zip(found[::3], found[2::3], strict=True)
    return {
        name.removeprefix(b"./"): value for name, value in pairs if value not in (b"unspecified", b"unset")
    }


def _tell_of_lfs_pointers(folder: Path, sizes: Mapping[str, int]) -> None:
    small = (os.fsencode(name) for name, size in sizes.items() if 0 < size < _LONGEST_POINTER)
    for encoded, kind in filters(folder, small).items():
        if kind == b"lfs":
            name = os.fsdecode(encoded)
            with suppress(OSError):  # packing it will say why
                if not (path := folder / name).is_symlink() and path.read_bytes().startswith(_LFS_POINTER):
                    left_out_once(f"Git LFS files such as {path} go in as pointers; run `git lfs pull`")
                    return


def parts(sizes: Mapping[str, int]) -> Iterator[tuple[str, ...]]:
    """Whether a part ends after a file depends only on that file, so a change spares the other parts."""
    usual, total = _SMALLEST_PART, sum(size + _TAR_HEADER for size in sizes.values())
    while usual * _USUAL_MOST_PARTS < total:
        usual *= 4
    part = []
    for name in sorted(sizes):
        part.append(name)
        if int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()) % usual < sizes[name] + _TAR_HEADER:
            yield tuple(part)
            part.clear()
    if part:
        yield tuple(part)


def split(folder: Path, without: frozenset[Path]) -> list[tuple[str, ...]]:
    """The parts of a working tree, less the files and folders at these real paths."""
    top = folder.resolve()
    unwanted = tuple(f"{path.relative_to(top).as_posix()}/" for path in without if path.is_relative_to(top))
    kept = {name: size for name, size in files(folder).items() if not f"{name}/".startswith(unwanted)}
    return list(parts(kept))
