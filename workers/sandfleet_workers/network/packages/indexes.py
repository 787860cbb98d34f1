"""Documents that change upstream. Each is kept in a form that later requests can read line by line."""

import asyncio
import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from sandfleet.models.spec.units import MIB

from .errors import PackageError, PackageMissing, PackageUnavailable
from .file_cache import CachedFile, CacheDraft, FileCache
from .tasks import SingleFlight, off_loop
from .upstreams.client import Upstream, UpstreamResponse

FRESH_FOR = 60.0
# How long a request waits for a refresh when it has an old copy, and for how long none waits after that.
_REFRESH_WAIT = 5.0
_DOWN_FOR = 30.0
_WITHIN = 110.0
_REMEMBERED = 50_000
_CONDITIONS = {"etag": "if-none-match", "last-modified": "if-modified-since"}
# What a parser raises when a document is not of the shape that it expects.
MALFORMED = (ValueError, TypeError, KeyError, AttributeError, AssertionError, RecursionError)


@dataclass(frozen=True)
class IndexFormat:
    accept: str
    largest: int
    condense: Callable[[BinaryIO, UpstreamResponse], Iterable[bytes]]


def load_json(file: BinaryIO, each: Callable[[dict[str, Any]], Any] = lambda found: found) -> Any:
    """The parser is C, and would keep the interpreter from the event loop if it never called Python."""
    return json.load(file, object_hook=each)


def dump_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class IndexCache:
    def __init__(self, store: FileCache, flights: SingleFlight) -> None:
        self._store = store
        self._flights = flights
        self._checked: OrderedDict[str, float] = OrderedDict()
        self._down_until: dict[str, float] = {}

    async def open(self, upstream: Upstream, path: str, kind: IndexFormat) -> CachedFile:
        key = f"index {upstream.key}{path}"
        old = self._store.open(key)
        if old and time.monotonic() < self._checked.get(key, -FRESH_FOR) + FRESH_FOR:
            return old
        if old:
            old.file.close()
        refresh = partial(self._refresh, upstream, path, kind, key, old.facts if old else {})
        if not old:
            await self._flights.join(key, refresh)
        elif time.monotonic() < self._down_until.get(upstream.key, 0):
            with suppress(PackageUnavailable):
                self._flights.join(key, refresh).cancel()  # it goes on without us
        else:
            try:
                await asyncio.wait_for(self._flights.join(key, refresh), _REFRESH_WAIT)
            except (PackageUnavailable, TimeoutError):
                self._down_until[upstream.key] = time.monotonic() + _DOWN_FOR
        return self._store.require(key)

    async def _refresh(
        self, upstream: Upstream, path: str, kind: IndexFormat, key: str, facts: dict[str, str]
    ) -> None:
        headers = {"accept": kind.accept, "accept-encoding": "gzip"}
        headers |= {_CONDITIONS[name]: value for name, value in facts.items()}
        try:
            with closing(self._store.draft()) as raw:
                async with asyncio.timeout(_WITHIN), upstream.get(f"./{path}", headers) as answer:
                    async for chunk in answer.chunks(unpack=not answer.unchanged):
                        if raw.size + len(chunk) > kind.largest:
                            raise PackageError(
                                f"the index at {upstream.title} is over {kind.largest // MIB}M"
                            )
                        await off_loop(partial(raw.write, chunk))
                if not answer.unchanged:
                    try:
                        await off_loop(partial(self._condense, raw, answer, kind, key), raw.size)
                    except MALFORMED:
                        raise PackageUnavailable(
                            f"{upstream.title} sent something that is not an index"
                        ) from None
        except PackageMissing:
            self._store.remove(key)
            raise
        except TimeoutError:
            raise PackageUnavailable(f"{upstream.title} did not send the index in {_WITHIN:g} s") from None
        self._down_until.pop(upstream.key, None)
        self._checked[key] = time.monotonic()
        self._checked.move_to_end(key)
        if len(self._checked) > _REMEMBERED:
            self._checked.popitem(last=False)

    def _condense(self, raw: CacheDraft, answer: UpstreamResponse, kind: IndexFormat, key: str) -> None:
        raw.file.seek(0)
        with closing(self._store.draft()) as draft:
            for piece in kind.condense(raw.file, answer):
                draft.write(piece)
                # Relative links grow when they are made absolute.
                if draft.size > 2 * kind.largest:
                    raise ValueError("too large")
            draft.keep(key, {name: answer.headers[name] for name in _CONDITIONS if name in answer.headers})
