"""Bring the files and inputs of a job or a sandbox into its guest, and a job's standard input."""

import hashlib
import posixpath
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Any

from sandfleet.errors import Forbidden, InvalidRequest, NotFound, Unavailable
from sandfleet.models.sandboxes import SandboxSpec
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.inputs import S3, UPLOAD, Input
from sandfleet.models.spec.job import JobSpec
from sandfleet_store.input_paths import absolute_path, path_conflict
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.objects import Corrupt, ObjectStore
from sandfleet_store.records import Records
from sandfleet_store.runtime.retries import RetryBackoff, retry_while_unavailable

from ...guest import GuestError, once
from ..vm import AttemptVm
from . import read_only
from .earlier_repositories import remove_earlier_repositories
from .graded_artifacts import ArtifactPlaces
from .parent_artifacts import ParentArtifacts

_MOST_OBJECTS = 10_000
_COPY_WITHIN = 3600.0  # or its timeout: a guest that trickles its inputs must not keep its VM for ever
_EMPTY_TAR = bytes(1024)
_Write = Callable[[Input, str, AsyncGenerator[bytes, None]], Awaitable[None]]


async def _after(offset: int, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Read from the start all the same, so that the hash covers what the guest got before its suspension."""
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk[offset:]
            offset = max(offset - len(chunk), 0)


async def _read(store: ObjectStore, key: str, sha256: str | None = None) -> AsyncGenerator[bytes, None]:
    """Stream an object through any outage of its store."""
    offset, digest, backoff = 0, hashlib.sha256(), RetryBackoff("reading an input")
    while True:
        try:
            async with aclosing(store.read(key, offset=offset)) as chunks:
                async for chunk in chunks:
                    offset += len(chunk)
                    digest.update(chunk)
                    yield chunk
            break
        except Unavailable as error:
            await backoff.wait(error)
    if sha256 and digest.hexdigest() != sha256:
        raise Corrupt(f"{store.uri(key)} is damaged: it does not match its SHA-256")


def read_upload(store: ObjectStore, claim: Claim[Any], source: str) -> AsyncGenerator[bytes, None]:
    sha256 = source.removeprefix(UPLOAD)
    return _read(store, claim.uploads[sha256], sha256)


class InputCopier:
    """A job's own mistakes raise GuestError. An upload that the fleet has lost raises something else."""

    def __init__(
        self,
        claim: Claim[JobSpec] | Claim[SandboxSpec],
        store: ObjectStore,
        refuse_unlisted_checkout: Callable[[str, str | None], Awaitable[None]],
        records: Records,
        notice: Callable[[str], None],
        spool: Path,
        scale: float,
        vm: AttemptVm,
    ) -> None:
        self._claim, self._store, self._spool, self._scale = claim, store, spool, scale
        self._refuse_unlisted_checkout, self._state = refuse_unlisted_checkout, vm.state
        self._machine, self._guest, self._context = vm.machine, vm.machine.guest, vm.defaults.context()
        self._parents = ParentArtifacts(claim.tenant, records, partial(_read, store), notice)
        self._keep_owner, self._notice = not claim.spec.user, notice
        self._graded: ArtifactPlaces | None = None
        self._touched: float | None = None  # one time for all, or make would take some files for outdated

    def stdin(self, offset: int = 0) -> AsyncGenerator[bytes, None] | None:
        given = spec.stdin if isinstance(spec := self._claim.spec, JobSpec) else None
        if given is None:
            return None
        if isinstance(given, str):
            return once(given.encode()[offset:])
        return _after(offset, self._upload(given.source))

    async def copy_in(self) -> None:
        """Read-only inputs cover the others. `files` come last, so that they can replace a file of those."""
        spec = self._claim.spec
        has_checkout = any(item.checkout and not item.read_only for item in spec.inputs)
        if has_checkout and not self._state.lists_checkouts:
            await self._refuse_unlisted_checkout(self._claim.tenant, spec.from_)
            self._state.lists_checkouts = self._guest.replaces_checkouts
        fixed = [item for item in spec.inputs if item.read_only]
        if fixed and self._machine.spare_path:
            raise GuestError("the VM that it starts from has read-only inputs, and can take no more")
        if cause := path_conflict(spec, None if self._context.service else self._context.cwd):
            raise GuestError(cause)
        timeout = spec.timeout if isinstance(spec, JobSpec) else 0
        async with AsyncExitStack() as stack:
            stack.enter_context(self._guest.deadline(max(timeout, _COPY_WITHIN * self._scale)))
            if self._claim.graded and isinstance(spec, GraderSpec) and spec.sees == "artifacts":
                found = await self._parents.of_graded(self._claim.graded.id)
                self._graded = ArtifactPlaces(found, spec.job_artifacts, self._context.cwd)
            await remove_earlier_repositories(self._guest, spec.inputs, self._context)
            if (has_checkout or self._graded) and self._guest.replaces_checkouts:
                await stack.enter_async_context(self._guest.placing(self._context.service))
            for item in spec.inputs:
                if not item.read_only:
                    await self._copy(item, str, self._write)
            if fixed:
                await self._mount(fixed)
            for path, text in spec.files.items():
                await self._write_file(path, once(text.encode()), 0o644)
            if self._claim.graded and self._graded:
                await self._place_graded(self._claim.graded.id, self._graded, fixed)

    async def _place_graded(self, job: str, places: ArtifactPlaces, fixed: list[Input]) -> None:
        for item in fixed:  # it hides all that is beneath it, as a file would
            places.give_way(item.path, is_folder=False)
        if remaining := places.remaining():
            async with aclosing(await self._parents.archive(job, remaining)) as chunks:
                # As a checkout, since the job may have put a file where the template has a folder.
                await self._guest.check_out(
                    self._context, "/", chunks, self._touched, keep_owner=self._keep_owner, replaces=True
                )
        if left_out := places.left_out:
            more = f" and {len(left_out) - 1:,} more" * (len(left_out) > 1)
            why = "in the way of the grader's own files, or a link that leads to no artifact"
            self._notice(f"left out the artifact {left_out[0]!r:.200}{more}: {why}")

    async def _mount(self, items: list[Input]) -> None:
        folder = self._spool / f"{self._claim.token}-inputs"
        async with read_only.open_drive(folder, self._claim.spec.disk) as (drive, image):
            for item in items:
                await self._copy(
                    item, lambda path: drive.name_for(absolute_path(path, self._context.cwd)), drive.add
                )
            await drive.finish()
            await self._guest.unpack(self._context, ".", once(_EMPTY_TAR))  # `cwd` is the user's own
            await self._machine.mount_read_only(image, read_only.MOUNT)

    async def _copy(self, item: Input, name_for: Callable[[str], str], write: _Write) -> None:
        """`name_for` gives what `write` calls a path in the guest."""
        if item.source.startswith(UPLOAD):
            await write(item, name_for(item.path), self._upload(item.source))
        elif not item.job:
            await self._copy_from_s3(item, name_for(item.path), write)
        elif opened := await self._parents.open(item):
            item, chunks = opened
            await write(item, name_for(item.path), chunks)

    def _upload(self, source: str) -> AsyncGenerator[bytes, None]:
        return read_upload(self._store, self._claim, source)

    async def _write(self, item: Input, path: str, chunks: AsyncGenerator[bytes, None]) -> None:
        guest, context, keep = self._guest, self._context, self._keep_owner
        if self._graded and item.archive:
            chunks = self._graded.giving_way(path, chunks)
        async with aclosing(chunks):
            if item.archive and item.touch:
                self._touched = await guest.check_out(
                    context, path, chunks, self._touched, keep_owner=keep, replaces=item.checkout
                )
            elif item.archive:
                await guest.unpack(context, path, chunks, keep_owner=keep)
            else:
                await self._write_file(path, chunks, 0o755 if item.executable else 0o644)

    async def _write_file(self, path: str, chunks: AsyncGenerator[bytes, None], mode: int) -> None:
        if self._graded:
            self._graded.give_way(path, is_folder=False)
        await self._guest.write_file(
            self._context, path, chunks, mode=mode, keep_mode=True, keep_owner=self._keep_owner
        )

    async def _copy_from_s3(self, item: Input, path: str, write: _Write) -> None:
        name, _, key = item.source.removeprefix(S3).partition("/")
        try:
            bucket = self._store.foreign(name)
            if not item.source.endswith("/"):
                await write(item, path, _read(bucket, key))
                return
            for found in await retry_while_unavailable("listing an input", lambda: _files_under(bucket, key)):
                await write(item, posixpath.join(path, found.removeprefix(key)), _read(bucket, found))
        except (NotFound, Forbidden, InvalidRequest) as error:
            raise GuestError(f"cannot read the input {item.source}: {error}") from None


async def _files_under(bucket: ObjectStore, prefix: str) -> list[str]:
    keys = []
    async with aclosing(bucket.list(prefix)) as objects:
        async for found in objects:
            if found.key.endswith("/"):  # the marker of a folder
                continue
            if {"", ".", ".."} & set(found.key.removeprefix(prefix).split("/")):
                raise InvalidRequest(f"the key {found.key!r} cannot be a file's path")
            keys.append(found.key)
            if len(keys) > _MOST_OBJECTS:
                raise InvalidRequest(f"it has more than {_MOST_OBJECTS} objects; pack them as an archive")
    if not keys:
        raise NotFound("there is no object under it")
    return keys
