"""A root filesystem in a folder of the host, from which an image is written."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandfleet_templates import process

_LIBRARIES = ("lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu")


class Owner(NamedTuple):
    uid: int = 0
    gid: int = 0


@dataclass(frozen=True)
class Tree:
    """Names are relative to `path`. Modes are explicit, so that the builder's umask stays out of images.

    The content must be trusted: links in it are followed as the host sees them.
    """

    path: Path
    owners: dict[str, Owner] = field(default_factory=dict)  # whatever is not named here is root's

    def mkdir(self, name: str, mode: int = 0o755) -> None:
        self._make_parents(name).mkdir(exist_ok=True)
        (self.path / name).chmod(mode)

    def write(self, name: str, content: str | bytes, mode: int = 0o644) -> None:
        self.remove(name)
        self._make_parents(name).write_bytes(content.encode() if isinstance(content, str) else content)
        (self.path / name).chmod(mode)

    def link(self, name: str, target: str) -> None:
        self.remove(name)
        self._make_parents(name).symlink_to(target)

    def remove(self, pattern: str) -> None:
        """Remove what has this name, where the last part may be a glob."""
        exact = self.path / pattern
        for path in list(exact.parent.glob(exact.name)) if "*" in exact.name else [exact]:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def run(self, program: str, *arguments: str | Path) -> None:
        """Run one of the tree's programs on the host, with the tree's own loader and libraries.

        It sees the host's files. Unlike a chroot this needs no privilege.
        """
        file = self.path / program
        loader = next(filter(Path.exists, (self.path / name / "ld-linux-x86-64.so.2" for name in _LIBRARIES)))
        # The library path is relative since it has no way to quote its separators.
        options = ["--inhibit-cache", "--library-path", ":".join(_LIBRARIES)]
        process.run([loader, *options, file, *arguments], name=file.name, cwd=self.path)

    def compile(self, folder: Path, root: Path) -> None:
        """Byte-compile a folder with the tree's Python, for a guest that will see `root` as `/`."""
        options = ["-q", "-f", "--invalidation-mode=unchecked-hash", "-s", str(root), "-p", "/"]
        self.run("usr/bin/python3", "-I", "-S", "-B", "-m", "compileall", *options, folder)

    def _make_parents(self, name: str) -> Path:
        for parent in reversed(Path(name).parents):
            if not (self.path / parent).is_dir():
                (self.path / parent).mkdir()
                (self.path / parent).chmod(0o755)
        return self.path / name
