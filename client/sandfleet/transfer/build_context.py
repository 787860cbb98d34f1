"""A build's folder, less what .dockerignore excludes."""

import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import InvalidRequest
from ..models.dockerfile.patterns import PathRule, PathRules, has_wildcards
from ..models.dockerfile.plan import BuildPlan
from ..models.local.textfile import read_text
from ..models.templates import BuildProblem
from .packing import add_entry


class BuildContext:
    """A Dockerfile's own NAME.dockerignore goes before the folder's."""

    def __init__(self, folder: Path, dockerfile: Path | None) -> None:
        if not folder.is_dir():
            raise InvalidRequest(f"the context {folder} is not a folder")
        self.folder = folder
        files = [*([Path(f"{dockerfile}.dockerignore")] if dockerfile else []), folder / ".dockerignore"]
        self._ignored = PathRules(next((_rules(file) for file in files if file.is_file()), []))

    def pack(self, out: Path) -> None:
        with tarfile.open(out, "w") as tar:
            for name in self._kept("", PathRules.NONE):
                add_entry(tar, self.folder / name, name)

    def missing_sources(self, plan: BuildPlan) -> list[BuildProblem]:
        """The paths that its steps name outright and would not find."""
        return [
            BuildProblem(line=step.line, instruction=step.label, message=cause)
            for step, action, is_guess in plan.steps
            for path in (action.context_paths if action and not is_guess else ())
            if not has_wildcards(path) and (cause := self._absence(path))
        ]

    def _absence(self, path: str) -> str | None:
        name, rule = "", PathRules.NONE
        for part in filter(None, posixpath.normpath(f"/{os.fsdecode(path.encode())}").split("/")):
            rule = self._deciding(name := posixpath.join(name, part), rule)
            if os.path.islink(self.folder / name):  # it is followed within the context, not on this machine
                break
            if not os.path.exists(self.folder / name):
                return f"there is no {path!r:.200} in the context"
        if self._ignored.selects(rule) and not any(self._beneath(name, rule)):
            return f".dockerignore excludes {path!r:.200}"
        return None

    def _deciding(self, name: str, above: int) -> int:
        """Patterns are in UTF-8, whatever the locale makes of a file's name."""
        return self._ignored.deciding(os.fsencode(name).decode(errors="surrogateescape"), above)

    def _kept(self, inside: str, above: int) -> Iterator[str]:
        for child in sorted((self.folder / inside).iterdir()):
            rule = self._deciding(name := inside + child.name, above)
            beneath = list(self._beneath(name, rule))
            if beneath or not self._ignored.selects(rule):
                yield name
                yield from beneath

    def _beneath(self, name: str, rule: int) -> Iterator[str]:
        path = self.folder / name
        if path.is_dir() and not path.is_symlink() and not self._ignored.selects_all_beneath(rule):
            yield from self._kept(f"{name}/", rule)


def _rules(file: Path) -> Iterator[PathRule]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip() and not line.startswith("#"):
            try:
                yield PathRule.parse(line)
            except InvalidRequest as error:
                raise InvalidRequest(f"{file}, line {number}: {error}") from None
