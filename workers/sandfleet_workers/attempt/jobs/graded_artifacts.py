"""Where a job's artifacts go in the new VM of its grader. No I/O here.

A job's root can make its guest send any path as an artifact. So one is placed only where the job's patterns
could have found it, and never in the way of the grader's own files.
"""

import posixpath
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from fnmatch import fnmatchcase

from sandfleet.models.results import Artifact
from sandfleet_store.input_paths import absolute_path
from sandfleet_templates.agent.files import patterns, tar
from sandfleet_templates.agent.server import CallRefused

from ...guest import GuestError


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _above(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)) != "/":
        yield path


def _could_find(pattern: str, cwd: str, path: str) -> bool:
    """Whether the path is a match, or lies beneath one."""
    start, parts = patterns.anchor(pattern, cwd)
    top, names = _names(start), _names(path)
    if names[: len(top)] != top:
        return False
    depths = {len(top)}
    for part in parts:
        if part == "**":
            depths = set(range(min(depths), len(names) + 1))
        else:
            left = (at for at in depths if at < len(names))
            depths = {at + 1 for at in left if names[at] == part or fnmatchcase(names[at], part)}
        if not depths:
            return False
    return True


def _place(artifact: Artifact, given: Sequence[str], cwd: str) -> str | None:
    """A VM that release 0.1.0 saved does not say which of its artifacts lie outside the working folder."""
    places = [posixpath.join(cwd, artifact.path)] * (not artifact.outside)
    if not f"/{artifact.path}/".startswith(f"{cwd}/"):
        places.append(f"/{artifact.path}")
    return next((path for path in places if any(_could_find(each, cwd, path) for each in given)), None)


class ArtifactPlaces:
    def __init__(self, artifacts: Iterable[Artifact], given: Sequence[str], cwd: str) -> None:
        """`given` are the job's patterns."""
        self._cwd = cwd = absolute_path(cwd, "/")
        self._at: dict[str, Artifact] = {}
        self._files: set[str] = set()  # the grader's, where an artifact has a folder
        self._folders: set[str] = set()
        self.left_out: list[str] = []
        for artifact in artifacts:
            if place := _place(artifact, given, cwd):
                self._at[place] = artifact
                self._folders.update(_above(place))
            else:
                self.left_out.append(artifact.path)

    def give_way(self, path: str, *, is_folder: bool) -> None:
        """The grader has something of its own there."""
        path = absolute_path(path, self._cwd)
        for folder in (path, *_above(path)) if is_folder else _above(path):
            if folder in self._at and self._at[folder].kind != "folder":
                self.left_out.append(self._at.pop(folder).path)
        if not is_folder and (path in self._at or path in self._folders):
            self._files.add(path)

    async def giving_way(
        self, folder: str, chunks: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        """Pass on an archive of the grader's, and give way to all that is in it."""
        reader, ended = tar.TarReader(), object()
        self.give_way(folder, is_folder=True)
        steps = self._read_names(reader, folder)
        async with aclosing(chunks):
            async for chunk in chunks:
                reader.buffer += chunk
                try:
                    if next(steps, ended) is ended:
                        reader.buffer.clear()
                except (CallRefused, ValueError) as error:
                    raise GuestError(f"cannot unpack into {folder}: {error}") from None
                yield chunk

    def _read_names(self, reader: tar.TarReader, folder: str) -> tar.Steps[None]:
        while member := (yield from reader.next_member()):
            self.give_way(f"{folder}/{member.name}", is_folder=member.kind == tar.FOLDER)
            left = member.size + -member.size % tar.BLOCK if member.kind in tar.FILES else 0
            while left:
                left -= len((yield from reader.take(min(left, len(reader.buffer) or 1))))

    def remaining(self) -> list[Artifact]:
        """With paths that start at /."""
        for place in list(self._at):
            if not self._files.isdisjoint((place, *_above(place))):
                self.left_out.append(self._at.pop(place).path)
        return [each.model_copy(update={"path": place.lstrip("/")}) for place, each in self._at.items()]
