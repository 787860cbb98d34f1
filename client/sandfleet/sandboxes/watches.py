"""The changes in a sandbox's folder, as a stream that reconnects."""

import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Self

from ..errors import Conflict, Pending, Unavailable
from ..models.guest.files import FileEvent, WatchQuery
from ..transport.connections import run_sync
from ..transport.session import ApiSession, Retries, deadline_after


class AsyncFileWatch:
    """`FileWatch` for asyncio. Read it with `async for`."""

    def __init__(self, session: ApiSession, route: str, query: WatchQuery) -> None:
        self._session, self._route, self._query = session, route, query
        self._events = self._follow()
        self.path = query.path  # absolute once it has begun

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        return await anext(self._events)

    async def close(self) -> None:
        """Stop watching, which lets the sandbox freeze again."""
        await self._events.aclose()

    async def _follow(self) -> AsyncGenerator[FileEvent, None]:
        """Its first event is `ready`. Each later connection begins with `missed` instead."""
        retries, deadline = Retries(self._session), None
        while True:
            params = self._query.model_dump(exclude_defaults=True)
            if deadline and deadline < math.inf:
                params["wait"] = max(deadline - time.monotonic(), 0)
            try:
                async with aclosing(self._session.lines(self._route, params)) as lines:
                    async for line in lines:
                        retries.reset()
                        event = FileEvent.model_validate_json(line)
                        if event.error:
                            raise Conflict(event.error)
                        if event.kind == "end":
                            return
                        if event.kind == "ready" and deadline is None:
                            deadline, self.path = deadline_after(self._query.wait), event.path
                            yield event
                        elif event.kind == "ready":
                            yield event.model_copy(update={"kind": "missed"})
                        elif event.kind != "alive":
                            yield event
                raise Unavailable("the watch broke off")
            except (Unavailable, Pending) as error:
                await retries.after(error)


class FileWatch:
    """The changes in a folder since `watch` returned. Iterate over it, and close it or use `with`."""

    def __init__(self, watch: AsyncFileWatch) -> None:
        self._async, self.path = watch, watch.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        try:
            return run_sync(self._async.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """Stop watching, which lets the sandbox freeze again."""
        run_sync(self._async.close())
