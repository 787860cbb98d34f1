"""Lists, changes, searches and watches a sandbox's files, with its secrets masked."""

import asyncio
import base64
import hashlib
import math
import posixpath
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

from pydantic import BaseModel

from sandfleet.errors import (
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    Pending,
    QuotaExceeded,
    SandfleetError,
)
from sandfleet.models.guest.files import (
    FileChange,
    FileEntry,
    FileEvent,
    FileMatch,
    FilePage,
    FileQuery,
    ListQuery,
    NewWatcher,
    PageQuery,
    SandboxUser,
    SearchPage,
    SearchQuery,
    UserQuery,
    WatcherStatus,
    WatchQuery,
)
from sandfleet.models.spec.units import MIB
from sandfleet_store.runtime.aio import stop
from sandfleet_templates.agent.messages import MAX_PATH

from ...guest import Guest, GuestContext, GuestError
from ...guest.filesystem import FileRecord, FileRefusal, GuestMatch
from ...masking import Masks

if TYPE_CHECKING:
    from .session import CommandDefaults

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

MOST_WATCHES = 16
_AT_ONCE = 4  # each operation is a process in the guest
_PAGE_BYTES = 2 * MIB
_PAGE_TIME = 10.0
_ANSWER_WITHIN = 40.0  # a server gives up on its worker soon after
_ALIVE_EVERY = 3.0
_HOST_ONLY = {"path", "target", "user", "service", "id", "limit", "cursor", "wait"}
_CHOICES = {"kind", "target_kind", "written"}  # fields whose words are ours
_CUT_AT = (256, MAX_PATH)  # the lengths at which the agent cuts the name of a user, and a path
_ERRORS: dict[str, type[SandfleetError]] = {
    "ENOENT": NotFound,
    "EMFILE": QuotaExceeded,
    **dict.fromkeys(("EACCES", "EPERM", "EROFS"), Forbidden),
    **dict.fromkeys(("EEXIST", "ENOTEMPTY", "EISDIR", "EBUSY", "ENOSPC"), Conflict),
}


@dataclass
class _Cursor:
    """A place that the guest can go on from, and how many of the results after it were given already."""

    path: str = ""
    offset: int = 0
    line: int = 1
    given: int = 0

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if not text:
            return cls()
        *numbers, path = text.split(".")
        try:
            return cls(
                base64.urlsafe_b64decode(path + "==").decode(errors="surrogateescape"), *map(int, numbers)
            )
        except ValueError:
            raise InvalidRequest("cursor: is not the `next` of a page") from None

    def __str__(self) -> str:
        path = base64.urlsafe_b64encode(self.path.encode(errors="surrogateescape")).decode().rstrip("=")
        return f"{self.offset}.{self.line}.{self.given}.{path}"


class SessionFiles:
    def __init__(self, guest: Guest, defaults: "CommandDefaults", masks: Masks) -> None:
        self._guest, self._defaults, self._masks = guest, defaults, masks
        self._turns, self._watches = asyncio.Semaphore(_AT_ONCE), 0

    async def entry(self, query: FileQuery) -> FileEntry:
        try:
            return _given(await self._ask("entry", query))
        except TimeoutError:
            raise _silent(query) from None

    async def change(self, do: str, change: FileChange, **fields: object) -> FileEntry | None:
        """Once begun it goes on in the guest, where a repeat joins it."""
        key = hashlib.sha256(f"{do} {change.model_dump_json()}".encode()).hexdigest()[:32]
        try:
            found = await self._ask(do, change, key=key, **fields)
        except TimeoutError:
            raise Pending(f"the {do} of {change.path!r:.200} is still under way; ask again") from None
        return found if do == "remove" else _given(found)

    async def entries(self, query: ListQuery) -> FilePage:
        records, cursor = await self._page("list", query)
        return FilePage(entries=[self._masked(each.entry) for each in records if each.entry], next=cursor)

    async def search(self, query: SearchQuery) -> SearchPage:
        records, cursor = await self._page("search", query, margin := self._masks.longest)
        return SearchPage(
            matches=[self._match(each.match, margin) for each in records if each.match],
            unreadable=[self._masks.text(each.unreadable) for each in records if each.unreadable],
            next=cursor,
        )

    async def watch(self, query: WatchQuery) -> AsyncGenerator[FileEvent, None]:
        """A failure is raised if it comes before the first event, and is otherwise told by the last."""
        if self._watches >= MOST_WATCHES:
            raise QuotaExceeded(f"the sandbox has {MOST_WATCHES} watches already; close one")
        self._watches += 1
        has_begun = False
        try:
            with self._explained("watch", query):
                async with aclosing(self._events(query)) as events:
                    async for event in events:
                        has_begun = True
                        yield event
            yield FileEvent(kind="end")
        except SandfleetError as error:
            if not has_begun:
                raise
            yield FileEvent(kind="end", error=str(error))
        finally:
            self._watches -= 1

    async def _events(self, query: WatchQuery) -> AsyncGenerator[FileEvent, None]:
        deadline = math.inf
        async with aclosing(self._records("watch", query)) as records:
            coming = asyncio.ensure_future(anext(records, None))
            try:
                while (left := deadline - time.monotonic()) > 0:
                    await asyncio.wait([coming], timeout=min(left, _ALIVE_EVERY))
                    if not coming.done():
                        yield FileEvent(kind="alive")
                        continue
                    if not (record := coming.result()):
                        return
                    coming = asyncio.ensure_future(anext(records, None))
                    if event := record.event:
                        if event.kind == "ready" and query.wait is not None:
                            deadline = min(deadline, time.monotonic() + query.wait)
                        yield self._event(event, record.entry)
            finally:
                await stop(coming)

    async def start_watcher(self, new: NewWatcher) -> WatcherStatus:
        with self._explained("watch", new):
            return await self._watcher(
                "start", new.id, new, **new.model_dump(exclude=_HOST_ONLY), path=new.path
            )

    async def take_events(self, id: str, key: str) -> WatcherStatus:
        with self._explained("read the watcher", FileQuery(path=id)):
            return await self._watcher("read", id, UserQuery(), key=key)

    async def stop_watcher(self, id: str) -> None:
        with self._explained("stop the watcher", FileQuery(path=id)):
            await _in_time(self._guest.watcher(self._defaults.context(), "stop", id), id)

    async def _watcher(self, do: str, id: str, who: FileQuery | UserQuery, **fields: object) -> WatcherStatus:
        try:
            async with asyncio.timeout(_ANSWER_WITHIN), self._turns:
                records = await self._guest.watcher(self._context(who), do, id, **fields)
        except TimeoutError:
            raise _silent(who if isinstance(who, FileQuery) else FileQuery(path=id)) from None
        events = [self._event(each.event, each.entry) for each in records if each.event]
        if not events:
            raise GuestError("the guest's answer is empty")
        changes = [each for each in events if each.kind not in ("ready", "alive", "end")]
        return WatcherStatus(id=id, path=events[0].path, events=changes, ended=events[-1].kind == "end")

    async def user(self, query: UserQuery) -> SandboxUser:
        return self._masked(await _in_time(self._guest.user(self._context(query)), "/etc/passwd"))

    async def _ask(self, do: str, query: FileQuery, **fields: object) -> FileEntry | None:
        found = None
        async with self._running(do, query, 0, **fields) as records:
            async for record in records:
                found = record.entry
        return found and self._masked(found)

    async def _page(self, do: str, query: PageQuery, margin: int = 0) -> tuple[list[FileRecord], str | None]:
        start, found, size = _Cursor.parse(query.cursor), list[FileRecord](), 0
        cursor, skip, ends = _Cursor.parse(query.cursor), start.given, time.monotonic() + _PAGE_TIME
        try:
            async with self._running(
                do, query, margin, mark=(start.path, start.offset, start.line)
            ) as records:
                async for record in records:
                    if record.mark:
                        pass
                    elif skip:
                        skip -= 1
                    elif len(found) == query.limit or size > _PAGE_BYTES:
                        break
                    else:
                        found.append(record)
                        size, cursor.given = size + record.size, cursor.given + 1
                    mark = (record.entry.path, 0, 1) if record.entry else record.mark
                    if mark and self._masks.text(mark[0]) == mark[0]:  # or the cursor would show a secret
                        cursor = _Cursor(*mark, given=skip)
                    if time.monotonic() > ends and cursor != start:
                        break
                else:
                    return found, None
        except TimeoutError:
            if cursor == start:
                raise _silent(query) from None
        return found, str(cursor)

    @asynccontextmanager
    async def _running(
        self, do: str, query: FileQuery, margin: int = 0, **fields: object
    ) -> AsyncIterator[AsyncIterator[FileRecord]]:
        """Raises TimeoutError."""
        began = time.monotonic()
        try:
            await asyncio.wait_for(self._turns.acquire(), _PAGE_TIME)
        except TimeoutError:
            raise Pending("the sandbox is busy with other calls on its files; ask again") from None
        try:
            with self._explained(do, query):
                async with (
                    asyncio.timeout(began + _ANSWER_WITHIN - time.monotonic()),
                    aclosing(self._records(do, query, margin, **fields)) as records,
                ):
                    yield records
        finally:
            self._turns.release()

    def _records(
        self, do: str, query: FileQuery, margin: int = 0, **fields: object
    ) -> AsyncGenerator[FileRecord, None]:
        own = query.model_dump(exclude=_HOST_ONLY)
        return self._guest.file_operation(
            self._context(query), do, query.path, margin=margin, **own, **fields
        )

    def _context(self, query: FileQuery | UserQuery) -> GuestContext:
        return self._defaults.in_service(query.service).context(user=query.user)

    @contextmanager
    def _explained(self, do: str, query: FileQuery) -> Iterator[None]:
        try:
            yield
        except FileRefusal as error:
            verb = {"entry": "look at", "mkdir": "make the folder"}.get(do, do)
            is_other = error.path and not error.path.rstrip("/").endswith(query.path.rstrip("/."))
            place = f"{self._masks.text(error.path)!r:.200}: " if is_other else ""
            hint = "; `recursive` removes it with its content" * ((do, error.code) == ("remove", "ENOTEMPTY"))
            text = f"cannot {verb} {query.path!r:.200}: {place}{error}{hint}"
            raise _ERRORS.get(error.code, InvalidRequest)(self._masks.text(text)) from None
        except GuestError as error:
            raise InvalidRequest(self._masks.text(str(error))).with_subcode(error.subcode) from None

    def _masked(self, found: M) -> M:
        if not self._masks:
            return found
        mask = self._masks.text
        update: dict[str, object] = {
            name: mask(value, is_cut=len(value) in _CUT_AT)
            for name, value in found
            if isinstance(value, str) and name not in _CHOICES
        }
        if isinstance(found, FileEntry):
            update["name"] = posixpath.basename(mask(found.path))  # a secret may have a slash
            update["xattrs"] = {mask(name): mask(value) for name, value in found.xattrs.items()}
        return found.model_copy(update=update)

    def _event(self, event: FileEvent, entry: FileEntry | None) -> FileEvent:
        return self._masked(event).model_copy(update={"entry": entry and self._masked(entry)})

    def _match(self, found: GuestMatch, margin: int) -> FileMatch:
        """A margin may hold the part of a secret that a cut has left, so it goes once the rest is masked."""
        text = self._masks.text(found.text)
        text = text[margin * found.cut[0] : max(len(text) - margin * found.cut[1], 0)]
        return FileMatch(path=self._masks.text(found.path), line=found.line, text=text)


def _given(entry: FileEntry | None) -> FileEntry:
    if entry is None:
        raise GuestError("the guest's answer is empty")
    return entry


async def _in_time(answer: Awaitable[T], subject: str) -> T:
    try:
        async with asyncio.timeout(_ANSWER_WITHIN):
            return await answer
    except TimeoutError:
        raise _silent(FileQuery(path=subject)) from None


def _silent(query: FileQuery) -> SandfleetError:
    return Conflict(
        f"the guest got no further with {query.path!r:.200} for {_ANSWER_WITHIN:g} s; "
        "a file system there may hang, or the guest may be overloaded"
    )
