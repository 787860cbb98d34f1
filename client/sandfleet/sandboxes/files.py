"""The calls of `Sandbox` and `AsyncSandbox` that list, change, search and watch files."""

import builtins
import math
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Iterator, Mapping
from contextlib import aclosing
from functools import cached_property
from typing import Any, TypeVar

from ..errors import InvalidRequest, NotFound, TooLarge, WaitTimeout
from ..keywords import Pathlike
from ..models.guest.files import (
    MOST_ENTRIES,
    FileChange,
    FileEntry,
    FileMatch,
    FilePage,
    FileQuery,
    ListQuery,
    MakeFolder,
    Move,
    NewWatcher,
    Remove,
    SandboxUser,
    SearchPage,
    SearchQuery,
    TakeEvents,
    UserQuery,
    WatcherStatus,
    WatchQuery,
)
from ..transport.connections import iter_sync, run_sync
from ..transport.session import ApiSession, deadline_after, route_of
from .watches import AsyncFileWatch, FileWatch

T = TypeVar("T")
Query = TypeVar("Query", bound=FileQuery)

_MOST_RESULTS, _MOST_BYTES = 1_000_000, 1 << 30  # a guest could go on for ever


class FileMatches(list[FileMatch]):
    """The lines that a search found. `unreadable` has the files and folders that it could not read."""

    unreadable: list[str]


def _query(kind: type[Query], path: Pathlike, **fields: object) -> Query:
    return kind.parse_given({"path": os.fspath(path), **fields})


class AsyncFileCalls:
    _session: ApiSession
    _route: str

    async def _waking(self, call: Awaitable[T]) -> T:
        raise NotImplementedError

    async def _change(self, action: str, change: FileChange) -> Any:
        return await self._waking(
            self._session.call(
                "POST", f"{self._route}/{action}", body=change.model_dump(exclude_defaults=True)
            )
        )

    async def _pages(
        self, action: str, query: FileQuery, field: str, limit: int | None
    ) -> AsyncGenerator[Mapping[str, Any], None]:
        if limit is not None and not (isinstance(limit, int) and limit >= 1):
            raise InvalidRequest("limit: must be 1 or more")
        params, left, results, size = query.model_dump(), limit or math.inf, 0, 0
        while left > 0:
            params["limit"] = min(left, MOST_ENTRIES)
            page = await self._waking(self._session.call("GET", f"{self._route}/{action}", params=params))
            yield page
            if (cursor := page["next"]) is None:
                return
            params["cursor"], left, results = cursor, left - len(page[field]), results + len(page[field])
            if (size := size + len(str(page))) > _MOST_BYTES or (results >= _MOST_RESULTS and not limit):
                raise TooLarge(f"{query.path!r:.200} has too many {field} to hold; give a `limit`")

    async def list(
        self,
        path: Pathlike = ".",
        *,
        depth: int = 1,
        limit: int | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> builtins.list[FileEntry]:
        """What is in a folder, in the order of the names. A greater `depth` goes into the folders in it."""
        query = _query(ListQuery, path, depth=depth, user=user, service=service)
        pages = self._pages("list", query, "entries", limit)
        return [entry async for page in pages for entry in FilePage.model_validate(page).entries]

    async def walk(
        self, path: Pathlike = ".", *, depth: int = 2048, user: str | None = None, service: str | None = None
    ) -> AsyncGenerator[FileEntry, None]:
        """As `list`, but it holds only a page of the entries at a time, and by default goes to any depth."""
        query = _query(ListQuery, path, depth=depth, user=user, service=service)
        async with aclosing(self._pages("list", query, "entries", None)) as pages:
            async for page in pages:
                for entry in page["entries"]:
                    yield FileEntry.model_validate(entry)

    async def entry(
        self, path: Pathlike, *, user: str | None = None, service: str | None = None
    ) -> FileEntry:
        """What is at a path, as `list` shows it. Unlike `stat` it does not follow a link."""
        params = _query(FileQuery, path, user=user, service=service).model_dump()
        return await self._waking(
            self._session.fetch(FileEntry, "GET", f"{self._route}/entry", params=params)
        )

    async def mkdir(
        self,
        path: Pathlike,
        *,
        exist_ok: bool = True,
        as_root: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileEntry:
        """Make a folder, with any that are missing above it."""
        change = _query(MakeFolder, path, exist_ok=exist_ok, as_root=as_root, user=user, service=service)
        return FileEntry.model_validate(await self._change("mkdir", change))

    async def move(
        self,
        path: Pathlike,
        target: Pathlike,
        *,
        as_root: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileEntry:
        """Give a file or folder the path `target`. It replaces a file there, and missing folders are made."""
        change = _query(Move, path, target=os.fspath(target), as_root=as_root, user=user, service=service)
        return FileEntry.model_validate(await self._change("move", change))

    async def remove(
        self, path: Pathlike, *, recursive: bool = False, user: str | None = None, service: str | None = None
    ) -> None:
        """Remove a file, a link or an empty folder; or with `recursive`, a folder and all that is in it."""
        await self._change("remove", _query(Remove, path, recursive=recursive, user=user, service=service))

    async def search(
        self,
        pattern: str,
        path: Pathlike = ".",
        *,
        glob: str | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        limit: int | None = None,
        timeout: float | None = 300.0,
        user: str | None = None,
        service: str | None = None,
    ) -> FileMatches:
        """The lines that match a regular expression, in a text file or in all beneath a folder."""
        how = {"glob": glob, "literal": literal, "ignore_case": ignore_case}
        query = _query(SearchQuery, path, pattern=pattern, user=user, service=service, **how)
        found, deadline = FileMatches(), deadline_after(timeout)
        found.unreadable = []
        async with aclosing(self._pages("search", query, "matches", limit)) as pages:
            async for each in pages:
                page = SearchPage.model_validate(each)
                found += page.matches
                found.unreadable += page.unreadable
                if page.next and len(found) != limit and time.monotonic() > deadline:
                    raise WaitTimeout(
                        f"the search has not ended after {timeout:g} s; narrow its path or glob"
                    )
        return found

    async def watch(
        self,
        path: Pathlike = ".",
        *,
        recursive: bool = True,
        entries: bool = False,
        timeout: float | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> AsyncFileWatch:
        """Start to watch a folder. The events end after `timeout` seconds, or when the folder is gone."""
        query = _query(
            WatchQuery, path, recursive=recursive, entries=entries, wait=timeout, user=user, service=service
        )
        watch = AsyncFileWatch(self._session, f"{self._route}/watch", query)
        await self._waking(anext(watch, None))
        return watch

    async def start_watcher(
        self,
        path: Pathlike = ".",
        *,
        recursive: bool = True,
        entries: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> WatcherStatus:
        """Watch a folder with no open request. Its events wait in the sandbox, also through a freeze."""
        new = _query(NewWatcher, path, recursive=recursive, entries=entries, user=user, service=service)
        route = f"{self._route}/watchers"
        return await self._waking(self._session.fetch(WatcherStatus, "POST", route, body=new.model_dump()))

    async def take_events(self, watcher: str, *, key: str | None = None) -> WatcherStatus:
        """The watcher with this id, with its events since the last such call. This does not wait for any.

        After a call that failed, this handle's next one gets its events. So does any with the same `key`.
        """
        route, key = f"{self._watcher(watcher)}/take", key or self._failed_takes.get(watcher)
        taking = TakeEvents.parse({"key": key} if key else {})
        self._failed_takes.pop(watcher, None)
        try:
            body = taking.model_dump()
            return await self._waking(self._session.fetch(WatcherStatus, "POST", route, body=body))
        except NotFound:
            raise
        except BaseException:
            self._failed_takes[watcher] = taking.key
            raise

    @cached_property
    def _failed_takes(self) -> dict[str, str]:
        """Their keys, by watcher."""
        return {}

    async def stop_watcher(self, watcher: str) -> None:
        """End the watcher with this id, and discard its events."""
        await self._waking(self._session.call("DELETE", self._watcher(watcher)))

    def _watcher(self, id: str) -> str:
        return self._route + route_of("watcher", "watchers", id).removeprefix("/v1")

    async def user(self, name: str | None = None, *, service: str | None = None) -> SandboxUser:
        """A user's numbers and home folder, by default those of the sandbox's own user."""
        params = UserQuery.parse({"user": name, "service": service}).model_dump()
        return await self._waking(
            self._session.fetch(SandboxUser, "GET", f"{self._route}/user", params=params)
        )


class FileCalls:
    _async: AsyncFileCalls

    def list(
        self,
        path: Pathlike = ".",
        *,
        depth: int = 1,
        limit: int | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> builtins.list[FileEntry]:
        """What is in a folder, in the order of the names. A greater `depth` goes into the folders in it."""
        return run_sync(self._async.list(path, depth=depth, limit=limit, user=user, service=service))

    def walk(
        self, path: Pathlike = ".", *, depth: int = 2048, user: str | None = None, service: str | None = None
    ) -> Iterator[FileEntry]:
        """As `list`, but it holds only a page of the entries at a time, and by default goes to any depth."""
        return iter_sync(self._async.walk(path, depth=depth, user=user, service=service))

    def entry(self, path: Pathlike, *, user: str | None = None, service: str | None = None) -> FileEntry:
        """What is at a path, as `list` shows it. Unlike `stat` it does not follow a link."""
        return run_sync(self._async.entry(path, user=user, service=service))

    def mkdir(
        self,
        path: Pathlike,
        *,
        exist_ok: bool = True,
        as_root: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileEntry:
        """Make a folder, with any that are missing above it."""
        return run_sync(
            self._async.mkdir(path, exist_ok=exist_ok, as_root=as_root, user=user, service=service)
        )

    def move(
        self,
        path: Pathlike,
        target: Pathlike,
        *,
        as_root: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> FileEntry:
        """Give a file or folder the path `target`. It replaces a file there, and missing folders are made."""
        return run_sync(self._async.move(path, target, as_root=as_root, user=user, service=service))

    def remove(
        self, path: Pathlike, *, recursive: bool = False, user: str | None = None, service: str | None = None
    ) -> None:
        """Remove a file, a link or an empty folder; or with `recursive`, a folder and all that is in it."""
        run_sync(self._async.remove(path, recursive=recursive, user=user, service=service))

    def search(
        self,
        pattern: str,
        path: Pathlike = ".",
        *,
        glob: str | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        limit: int | None = None,
        timeout: float | None = 300.0,
        user: str | None = None,
        service: str | None = None,
    ) -> FileMatches:
        """The lines that match a regular expression, in a text file or in all beneath a folder.

        `glob` is for files' names, such as `*.py`, or for their paths beneath `path`, such as `src/**/*.py`.
        """
        how: dict[str, Any] = {"glob": glob, "literal": literal, "ignore_case": ignore_case, "limit": limit}
        return run_sync(self._async.search(pattern, path, timeout=timeout, user=user, service=service, **how))

    def watch(
        self,
        path: Pathlike = ".",
        *,
        recursive: bool = True,
        entries: bool = False,
        timeout: float | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> FileWatch:
        """Start to watch a folder. The events end after `timeout` seconds, or when the folder is gone.

        After an event of the kind `missed`, as after a freeze, list the folder to learn what has changed.
        """
        watching = self._async.watch(
            path, recursive=recursive, entries=entries, timeout=timeout, user=user, service=service
        )
        return FileWatch(run_sync(watching))

    def start_watcher(
        self,
        path: Pathlike = ".",
        *,
        recursive: bool = True,
        entries: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> WatcherStatus:
        """Watch a folder with no open request. Its events wait in the sandbox, also through a freeze."""
        how = {"recursive": recursive, "entries": entries}
        return run_sync(self._async.start_watcher(path, user=user, service=service, **how))

    def take_events(self, watcher: str, *, key: str | None = None) -> WatcherStatus:
        """The watcher with this id, with its events since the last such call. This does not wait for any.

        After a call that failed, this handle's next one gets its events. So does any with the same `key`.
        """
        return run_sync(self._async.take_events(watcher, key=key))

    def stop_watcher(self, watcher: str) -> None:
        """End the watcher with this id, and discard its events."""
        run_sync(self._async.stop_watcher(watcher))

    def user(self, name: str | None = None, *, service: str | None = None) -> SandboxUser:
        """A user's numbers and home folder, by default those of the sandbox's own user."""
        return run_sync(self._async.user(name, service=service))
