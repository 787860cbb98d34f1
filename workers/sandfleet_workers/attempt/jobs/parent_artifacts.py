"""The artifacts of other jobs that a job takes as `job://` inputs."""

import posixpath
import tarfile
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from sandfleet.errors import NotFound
from sandfleet.models.results import Artifact, JobStatus
from sandfleet.models.spec.inputs import Input, split_job_source
from sandfleet_store.records import Records, artifact_key
from sandfleet_store.runtime.aio import for_each_concurrently
from sandfleet_store.runtime.retries import retry_while_unavailable

from ...guest import GuestError

ReadObject = Callable[[str, str], AsyncGenerator[bytes, None]]  # by its key and hash

_KINDS = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}
_AT_ONCE, _SMALL = 16, 256 << 10  # so many small files are fetched together, or each would cost a round trip


class _ParentJob(NamedTuple):
    status: JobStatus
    prefix: str


class ParentArtifacts:
    def __init__(
        self, tenant: str, records: Records, read: ReadObject, notice: Callable[[str], None]
    ) -> None:
        self._tenant, self._records, self._read, self._notice = tenant, records, read, notice
        self._last: _ParentJob | None = None
        self._now = int(time.time())  # one time for all, or make would take some files for outdated

    async def open(self, item: Input) -> tuple[Input, AsyncGenerator[bytes, None]] | None:
        """The input as a file or an archive, and its bytes. None if a failed parent did not leave it."""
        job, path = split_job_source(item.source)
        status, prefix = await self._parent(job)
        found = [each for each in status.artifacts if _is_within(each.path, path)]
        if found and status.export not in (None, "approved"):
            raise GuestError(f"cannot read the input {item.source}: its export is {status.export}")
        if problem := _lack(status, path, found):
            if status.state == "succeeded":
                raise GuestError(f"cannot read the input {item.source}: {problem}")
            self._notice(f"job {job} is {status.state}, and {problem}")
        if not found:
            return None
        if (top := found[0]).path == path and top.kind != "folder":
            if not top.sha256:
                raise GuestError(f"cannot read the input {item.source}: it is a link; take its folder")
            executable = item.executable or bool(top.mode & 0o100)
            is_in_folder = posixpath.basename(item.path) in ("", ".", "..") and not item.archive
            place = posixpath.join(item.path, posixpath.basename(path)) if is_in_folder else item.path
            return item.model_copy(update={"executable": executable, "path": place}), self._content(
                prefix, top
            )
        return item.model_copy(update={"archive": True}), self._archive(prefix, path, found)

    async def of_graded(self, job: str) -> Sequence[Artifact]:
        """What the job that a grader grades has left, even if its export is held."""
        status, _ = await self._parent(job)
        if problem := _lack(status, "", status.artifacts):
            self._notice(f"the job has ended, and {problem}")
        return status.artifacts

    async def archive(self, job: str, found: Sequence[Artifact]) -> AsyncGenerator[bytes, None]:
        return self._archive((await self._parent(job)).prefix, "", found)

    async def _parent(self, job: str) -> _ParentJob:
        if not (self._last and self._last.status.id == job):
            self._last = await retry_while_unavailable(
                "reading a job's artifacts", partial(self._look_up, job)
            )
        return self._last

    async def _look_up(self, job: str) -> _ParentJob:
        try:
            record = await self._records.get(self._tenant, job)
            log = record.log(record.attempts)
            return _ParentJob(await self._records.status(record), log.prefix if log else "")
        except NotFound as error:
            raise GuestError(f"cannot read the artifacts of job {job}: {error}") from None

    def _content(self, prefix: str, file: Artifact) -> AsyncGenerator[bytes, None]:
        assert file.sha256
        return self._read(artifact_key(prefix, file.sha256), file.sha256)

    async def _archive(self, prefix: str, top: str, found: Sequence[Artifact]) -> AsyncGenerator[bytes, None]:
        small: dict[str, bytes] = {}

        async def fetch(file: Artifact) -> None:
            small[file.path] = b"".join([chunk async for chunk in self._content(prefix, file)])

        entries = [each for each in found if each.path != top]
        for start in range(0, len(entries), _AT_ONCE):
            some = entries[start : start + _AT_ONCE]
            await for_each_concurrently(_AT_ONCE, fetch, [each for each in some if 0 < each.size <= _SMALL])
            for each in some:
                yield self._header(each, top) + small.pop(each.path, b"")
                if each.size > _SMALL:
                    async with aclosing(self._content(prefix, each)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                if padding := -each.size % tarfile.BLOCKSIZE:
                    yield bytes(padding)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _header(self, artifact: Artifact, top: str) -> bytes:
        info = tarfile.TarInfo(artifact.path.removeprefix(f"{top}/"))
        info.type, info.mode, info.mtime = _KINDS[artifact.kind], artifact.mode, self._now
        info.size, info.linkname = artifact.size, artifact.target or ""
        return info.tobuf(encoding="utf-8")


def _is_within(path: str, top: str) -> bool:
    return not top or f"{path}/".startswith(f"{top}/")


def _lack(parent: JobStatus, path: str, found: Sequence[Artifact]) -> str | None:
    for each in parent.skipped_artifacts:
        if each.missing and _is_within(each.path, path):
            return f"its artifact {each.path} is missing: {each.reason}"
    return None if found else f"it has no artifact {path}" if path else "it has no artifacts"
