"""Unpacks a tar stream into the image."""

import os
import stat
import time
from typing import IO

from .. import messages
from ..server import AgentCall, CallRefused, Request
from ..system.users import GuestUser
from . import repositories, tar
from .checkouts import InputPlacement, current_placement
from .tar import Member, Steps
from .writing import enter_context, make_folders, write_all


class Extractor:
    """Folders that were there before keep their owner and mode, so that unpacking into /tmp is safe.

    With `now`, all gets that time instead of the archive's, but a file that is there unchanged keeps its own.
    """

    def __init__(
        self,
        root: str,
        owner: GuestUser,
        now: float | None = None,
        *,
        keep_owner: bool = False,
        placement: InputPlacement | None = None,
        checkout: bool = False,
    ) -> None:
        self._now, self._owner, self._keep_owner = now, owner, keep_owner
        self._placement, self._checkout = placement, checkout
        self._root = os.path.normpath(root)
        if placement and checkout:
            placement.open_checkout(self._root)
        self._made = set(make_folders(self._root, owner))
        self._reader = tar.TarReader()
        self._steps = self._extract()
        self._complete = False

    def feed(self, data: bytes) -> None:
        if not self._complete:
            self._reader.buffer += data
            next(self._steps, None)

    def finish(self) -> None:
        if not self._complete:
            raise CallRefused("the archive is cut short")

    def close(self) -> None:
        self._steps.close()

    def _extract(self) -> Steps[None]:
        folders = {}
        markers: list[str] = []
        while member := (yield from self._reader.next_member()):
            path = self._place(member.name)
            member = member._replace(mtime=self._now) if self._now else member
            try:
                yield from self._put(path, member)
            except OSError as error:
                raise CallRefused(f"{member.name[:1000]}: {error.strerror}") from None
            if member.kind == tar.FOLDER:
                folders[path] = member
            if os.path.basename(path) in repositories.MARKERS and len(markers) < repositories.MAX_MARKERS:
                markers.append(path)
        for path, member in folders.items():  # last, since filling a folder changes its time
            if path in self._made:
                os.chmod(path, member.mode)
                os.utime(path, (member.mtime, member.mtime))
        if not self._owner.uid:
            repositories.trust(filter(_is_roots, repositories.find(markers)))
        self._complete = True

    def _place(self, name: str) -> str:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise CallRefused(f"the archive's {name!r} leads out of the folder")
        return os.path.join(self._root, *parts)

    def _put(self, path: str, member: Member) -> Steps[None]:
        is_folder = member.kind == tar.FOLDER
        if self._placement and self._checkout:
            self._placement.check_out(self._root, path, is_folder=is_folder)
        elif self._placement:
            self._placement.protect(path)
        self._made.update(make_folders(path if is_folder else os.path.dirname(path), self._owner))
        if is_folder:
            return
        try:
            found = os.lstat(path)
        except FileNotFoundError:
            found = None
        if self._now and found and _may_be_same(found, member):
            with open(path, "rb") as old:
                yield from self._make(path, member, found, old)
        else:
            yield from self._make(path, member, found)

    def _make(
        self, path: str, member: Member, found: os.stat_result | None, old: IO[bytes] | None = None
    ) -> Steps[None]:
        if found:
            os.unlink(path)
        if member.kind == tar.HARD_LINK:
            os.link(self._place(member.target), path, follow_symlinks=False)
            return
        same = False
        if member.kind == tar.LINK:
            os.symlink(member.target, path)
        elif member.kind in tar.FILES:
            same = yield from self._copy(path, member.size, old)
        else:
            raise CallRefused(f"the archive's {member.name!r} is not a file, a folder or a link")
        if found and self._keep_owner:
            os.lchown(path, found.st_uid, found.st_gid)
        else:
            os.lchown(path, self._owner.uid, self._owner.gid)
        if member.kind != tar.LINK:
            os.chmod(path, member.mode)
        if found and same:
            os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
        else:
            os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)

    def _copy(self, path: str, size: int, old: IO[bytes] | None) -> Steps[bool]:
        """Return whether `old` has the same content."""
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            left = size
            while left:
                data = yield from self._reader.take(min(left, len(self._reader.buffer) or 1))
                write_all(fd, data)
                left -= len(data)
                if old and old.read(len(data)) != data:
                    old = None
        finally:
            os.close(fd)
        yield from self._reader.take(-size % tar.BLOCK)
        return old is not None


def _is_roots(folder: str) -> bool:
    return os.path.isdir(folder) and not os.stat(folder).st_uid


def _may_be_same(found: os.stat_result, member: Member) -> bool:
    return member.kind in tar.FILES and stat.S_ISREG(found.st_mode) and found.st_size == member.size


class Unpack(AgentCall):
    _extractor: Extractor | None = None

    def start(self, request: Request) -> None:
        self.subject = f"unpack into {request['path']}"
        owner, now = enter_context(request), None
        if "touch" in request:
            now = request["touch"] or time.time()
            self.send(messages.DATA, repr(now).encode())
        self._extractor = Extractor(
            os.path.join(os.getcwd(), request["path"]),
            owner,
            now,
            keep_owner=request["keep_owner"],
            placement=current_placement(self.server),
            checkout=request.get("checkout", False),
        )

    def on_data(self, data: bytes) -> None:
        assert self._extractor
        self._extractor.feed(data)
        self.consumed(len(data))

    def on_end(self) -> None:
        assert self._extractor
        self._extractor.finish()
        self.finish()

    def abandon(self) -> None:
        if self._extractor:
            self._extractor.close()
