"""Files and folders into and out of a sandbox. A transfer that breaks off starts again."""

import io
import json
import os
import posixpath
import shutil
import stat
import tarfile
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..errors import HostError, InvalidRequest, NotFound, Pending, SandfleetError, TooLarge, Unavailable
from ..keywords import Pathlike
from ..models.guest.processes import FileStatus, PathQuery, ReadQuery, UploadQuery
from ..models.results import Artifact
from ..models.spec.inputs import default_path
from ..transport.session import ApiSession, Retries
from . import inputs, packing
from .download_folder import DownloadFolder

Chunks = Iterable[bytes] | AsyncIterable[bytes]
Xattrs = Mapping[str, str] | None


class SandboxFiles:
    def __init__(self, session: ApiSession, sandbox_route: str, service: str | None = None) -> None:
        self._session, self._route, self._where = session, sandbox_route, {"service": service}

    async def stat(self, path: Pathlike) -> FileStatus:
        params = PathQuery.parse({"path": os.fspath(path), **self._where}).model_dump()
        return await self._session.fetch(FileStatus, "GET", f"{self._route}/stat", params=params)

    async def write(
        self, path: Pathlike, data: bytes | str, mode: int | None, user: str | None, xattrs: Xattrs
    ) -> None:
        content = inputs.as_bytes("data", data)
        await self._put(io.BytesIO(content), len(content), **_written(path, mode, user, xattrs))

    async def write_chunks(
        self,
        path: Pathlike,
        chunks: Chunks,
        mode: int | None,
        user: str | None,
        xattrs: Xattrs,
    ) -> None:
        """They can be sent only once, so a request that can be repeated first wakes the sandbox."""
        params = UploadQuery.parse(_written(path, mode, user, xattrs) | self._where).model_dump()
        await self.stat("/")
        async for _ in self._session.stream("PUT", f"{self._route}/files", params=params, content=chunks):
            pass

    async def _put(self, file: IO[bytes], size: int | None, **fields: Any) -> None:
        params = UploadQuery.parse(fields | self._where).model_dump()
        headers = {} if size is None else {"content-length": str(size)}
        await self._session.call("PUT", f"{self._route}/files", params=params, file=file, headers=headers)

    async def upload(self, source: Pathlike, path: Pathlike | None, user: str | None) -> None:
        local, name = Path(source).expanduser(), default_path(os.fspath(source))
        target, limit = name if path is None else os.fspath(path), await self._session.upload_limit()
        with ExitStack() as stack:
            if local.is_dir():
                pack = partial(packing.pack, packing.LocalInput(str(local), local, {}), limit, stack)
                packed = await self._session.transport.blocking(pack)
                return await self._put(packed.file, packed.size, path=target, archive=True, user=user)
            file = stack.enter_context(_open_regular(local))
            found = os.fstat(file.fileno())
            if found.st_size > limit:
                raise TooLarge(f"{local} is larger than the server's upload limit of {limit >> 20} MiB")
            if target.endswith("/") or await self._is_folder(target):
                target = posixpath.join(target, name)
            return await self._put(file, None, path=target, mode=f"{found.st_mode & 0o777:o}", user=user)

    async def _is_folder(self, path: str) -> bool:
        try:
            return (await self.stat(path)).kind == "folder"
        except NotFound:
            return False

    async def read(self, path: Pathlike, offset: int, length: int | None) -> bytes:
        buffer = io.BytesIO()
        await self._get(os.fspath(path), buffer, offset=offset, length=length)
        return buffer.getvalue()

    async def read_chunks(
        self, path: Pathlike, offset: int, length: int | None
    ) -> AsyncGenerator[bytes, None]:
        """After the first chunk it cannot start again, and the rest might be that of a changed file."""
        what = {"path": os.fspath(path), "offset": offset, "length": length, **self._where}
        params = ReadQuery.parse(what).model_dump(exclude_defaults=True)
        retries, has_begun = Retries(self._session), False
        while True:
            try:
                async with aclosing(
                    self._session.stream("GET", f"{self._route}/files", params=params)
                ) as body:
                    async for chunk in body:
                        has_begun = True
                        yield chunk
                return
            except (Unavailable, Pending) as error:
                if has_begun:
                    raise
                await retries.after(error)

    async def download(self, path: Pathlike, target: Pathlike, outside_links: bool) -> Path:
        remote, local, found = os.fspath(path), Path(target).expanduser(), await self.stat(path)
        if found.kind == "folder":
            await self._download_folder(remote, local, outside_links)
            return local
        if local.is_dir() or os.fspath(target).endswith(("/", os.sep)):
            local /= posixpath.basename(remote)
        if local.exists() and not local.is_file():
            raise InvalidRequest(f"{local} is there already, and is not a regular file")
        with DownloadFolder(local.parent).new_file(Artifact(path=local.name, mode=found.mode)) as file:
            await self._get(remote, file)
        return local

    async def _download_folder(self, path: str, root: Path, outside_links: bool) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            # On the disk that must hold the files anyway: the usual temporary folder may be memory.
            with tempfile.TemporaryFile(dir=root) as spool:
                await self._get(path, spool, archive=True)
                spool.seek(0)
                await self._session.transport.blocking(partial(unpack, spool, root, outside_links))
        except OSError as error:
            raise HostError(f"cannot write in {root}: {error.strerror}") from None

    async def _get(self, path: str, sink: IO[bytes], **what: object) -> None:
        params = ReadQuery.parse({"path": path, **self._where, **what}).model_dump(exclude_defaults=True)
        retries, limit = Retries(self._session), await self._session.upload_limit()
        while True:
            sink.seek(0)
            sink.truncate()
            try:
                async with aclosing(
                    self._session.stream("GET", f"{self._route}/files", params=params)
                ) as body:
                    async for chunk in body:
                        if sink.tell() + len(chunk) > limit:  # a guest could send for ever
                            raise TooLarge(f"{path} is larger than the server's limit of {limit >> 20} MiB")
                        await self._session.transport.blocking(partial(sink.write, chunk))
                return
            except (Unavailable, Pending) as error:
                await retries.after(error)


async def as_async(chunks: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    for chunk in chunks:
        yield chunk


def _written(path: Pathlike, mode: int | None, user: str | None, xattrs: Xattrs) -> dict[str, Any]:
    octal, text = None if mode is None else f"{mode:o}", json.dumps(dict(xattrs)) if xattrs else None
    return {"path": os.fspath(path), "mode": octal, "user": user, "xattrs": text}


def _open_regular(path: Path) -> IO[bytes]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidRequest(f"{path} is neither a file nor a folder")
        return path.open("rb")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None


def unpack(archive: IO[bytes], root: Path, outside_links: bool = False) -> None:
    """Take files, folders and links from a guest's tar. Nothing is written outside `root`."""
    target, paths = DownloadFolder(root, outside_links=outside_links), []
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                entry = Artifact(
                    path=member.name.removeprefix("./"), mode=member.mode, target=member.linkname
                )
                paths.append(entry.path)
                if member.issym():
                    target.add_link(entry)
                elif member.isdir() and entry.path != ".":
                    target.add_folder(entry)
                elif member.islnk() or member.issparse():  # either could fill the disk from a few bytes
                    raise tarfile.TarError(f"{member.name!r} is a hard link or sparse")
                elif member.isreg() and (content := tar.extractfile(member)):
                    with target.noting_refusals(), target.new_file(entry) as file:
                        shutil.copyfileobj(content, file, 1024 * 1024)
            archive.seek(tar.offset)  # `tarfile` takes a missing or damaged header for the end
            if archive.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.TarError("it is cut short")
        target.finish(paths)
    except (tarfile.TarError, ValueError) as error:
        raise SandfleetError(f"refusing the folder that the sandbox sent: {error}") from None
