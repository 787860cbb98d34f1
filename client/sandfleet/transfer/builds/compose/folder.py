"""A project's folder, outside which nothing is read."""

import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ....errors import InvalidRequest
from ....models.compose.project import STACK_FOLDER
from ....models.compose.refusals import outside
from ...packing import add_entry


def guest_path(path: Path) -> str:
    """Compose reads a file at the same path as here, so absolute paths and its messages mean the same."""
    return "/" + "/".join(path.parts[1:])


@dataclass(frozen=True)
class ProjectFolder:
    root: Path  # with no link in it

    @classmethod
    def around(cls, folder: Path) -> "ProjectFolder":
        """The folder itself, or the nearest Python package around it, which is an evaluation's task."""
        home = Path(os.path.expanduser("~")).resolve()
        candidates = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
        return cls(next((each for each in candidates if (each / "__init__.py").is_file()), folder))

    def local(self, path: str) -> Path | None:
        """What an absolute path from Compose names here. None if that, or a link in it, leads outside."""
        parts = PurePosixPath(posixpath.normpath(path)).parts[1:]
        found = Path(os.path.realpath(Path(self.root.anchor, *parts)))
        return found if path.startswith("/") and found.is_relative_to(self.root) else None

    def require(self, path: str) -> Path:
        if found := self.local(path):
            return found
        raise InvalidRequest(f"{outside(path)}; that folder is {self.root}, unless you give a context")

    def in_stack(self, local: Path) -> str:
        return str(PurePosixPath(STACK_FOLDER, *local.relative_to(self.root).parts))

    def pack(self, paths: Iterable[Path], out: Path) -> None:
        """Files keep their owners, as in a bind mount. Links are not followed."""
        try:
            with tarfile.open(out, "w") as tar:
                for path in sorted({each for top in paths for each in _tree(top)}):
                    add_entry(tar, path, path.relative_to(self.root).as_posix(), owned=True)
        except OSError as error:
            raise InvalidRequest(f"cannot copy {error.filename or self.root}: {error.strerror}") from None


def _tree(path: Path) -> Iterator[Path]:
    yield path
    if path.is_dir() and not path.is_symlink():
        for child in path.iterdir():
            yield from _tree(child)
