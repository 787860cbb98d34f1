"""What a build reads of its folder, less what .dockerignore excludes."""

import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ...errors import InvalidRequest
from ...models.dockerfile.patterns import PathRule, PathRules, compile_glob, has_wildcards
from ...models.dockerfile.plan import BuildPlan
from ...models.local.textfile import read_text
from ...models.templates import BuildProblem
from ..packing import add_entry


class BuildContext:
    """A Dockerfile's own NAME.dockerignore goes before the folder's."""

    def __init__(self, folder: Path, dockerfile: Path | None) -> None:
        if not folder.is_dir():
            raise InvalidRequest(f"the context {folder} is not a folder")
        self.folder = folder
        files = [*([Path(f"{dockerfile}.dockerignore")] if dockerfile else []), folder / ".dockerignore"]
        self._ignored = PathRules(next((_rules(file) for file in files if file.is_file()), []))

    def pack(self, out: Path, sources: Iterable[str] = ("/",)) -> None:
        """What no source names is not read, and so may be large or unreadable."""
        wanted: dict[str, bool] = {}
        for name, is_whole in (each for source in sources for each in self._named(source)):
            wanted[name] = is_whole or wanted.get(name, False)
        with tarfile.open(out, "w") as tar:
            for name in self._kept("", PathRules.NONE, None if wanted.get("") else wanted):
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
        for part in _parts(path):
            rule = self._deciding(name := posixpath.join(name, os.fsdecode(part.encode())), rule)
            if os.path.islink(self.folder / name):  # it is followed within the context, not on this machine
                break
            if not os.path.exists(self.folder / name):
                return f"there is no {path!r:.200} in the context"
        if self._ignored.selects(rule) and not any(self._beneath(name, rule)):
            return f".dockerignore excludes {path!r:.200}"
        return None

    def _named(self, source: str) -> Iterator[tuple[str, bool]]:
        """Each path that it names, with True, and each folder on the way, with False."""
        names = [""]
        for part in _parts(source):
            if "**" in part:
                break
            names = [posixpath.join(name, child) for name in names for child in self._matches(name, part)]
            if any(os.path.islink(self.folder / name) for name in names):  # which may lead anywhere in it
                names = [""]
                break
            yield from ((name, False) for name in names)
        yield from ((name, True) for name in names)

    def _matches(self, name: str, part: str) -> list[str]:
        found = [os.fsdecode(part.encode())]  # a mount's source is no pattern
        if has_wildcards(part) and os.path.isdir(folder := self.folder / name):
            fits = compile_glob(part).fullmatch
            with suppress(PermissionError):  # which packing reports, unless the folder is ignored
                found += (child for child in os.listdir(folder) if fits(_in_utf8(child)))
        return found

    def _deciding(self, name: str, above: int) -> int:
        return self._ignored.deciding(_in_utf8(name), above)

    def _kept(self, inside: str, above: int, wanted: Mapping[str, bool] | None) -> Iterator[str]:
        """`wanted` is from `_named`, or None for all."""
        for child in sorted((self.folder / inside).iterdir()):
            name = inside + child.name
            if wanted is not None and name not in wanted:
                continue
            rule = self._deciding(name, above)
            beneath = list(self._beneath(name, rule, None if wanted is None or wanted[name] else wanted))
            if beneath or not self._ignored.selects(rule):
                yield name
                yield from beneath

    def _beneath(self, name: str, rule: int, wanted: Mapping[str, bool] | None = None) -> Iterator[str]:
        path = self.folder / name
        if path.is_dir() and not path.is_symlink() and not self._ignored.selects_all_beneath(rule):
            yield from self._kept(f"{name}/", rule, wanted)


def _parts(path: str) -> list[str]:
    return [part for part in posixpath.normpath(f"/{path}").split("/") if part]


def _in_utf8(name: str) -> str:
    """Patterns are in UTF-8, whatever the locale makes of a file's name."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _rules(file: Path) -> Iterator[PathRule]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip() and not line.startswith("#"):
            try:
                yield PathRule.parse(line)
            except InvalidRequest as error:
                raise InvalidRequest(f"{file}, line {number}: {error}") from None
