"""A scheduler's copy of the view, which it keeps up to date by reading only what has changed."""

import time
from dataclasses import replace
from itertools import islice

from ..connection import LedgerConnection, key
from .sketch import decode_sketch
from .view import Lane, LaneKey, Share, View, WorkerRecord

_READ_PER_SECOND = 100  # hosts and lanes, by whole reads
_LONGEST_TRUST = 30.0
_SKETCHES_AT_ONCE = 16


class Mirror:
    """Each script marks the workers, tenants and lanes that it changes.

    Nothing marks what time changes, or a tenant's new rules. So now and then all is read again, and until
    then `assign` refuses a choice that no longer holds.
    """

    def __init__(self, connection: LedgerConnection, depth: int) -> None:
        self._connection, self._depth = connection, depth
        self._hosts: dict[str, WorkerRecord] = {}
        self._lanes: dict[LaneKey, Lane] = {}
        self._shares: dict[str, Share] = {}
        self._sketches = _SketchMirror(connection)
        self._stamp = 0
        self._top = 0  # the highest priority of any lane
        self._trusted_until = 0.0

    def invalidate(self) -> None:
        """Read all of it next time."""
        self._trusted_until = 0.0

    async def view(self) -> View:
        """Its shares change with the next call."""
        since = self._stamp if time.monotonic() < self._trusted_until else None
        reply = await self._connection.run(
            "scheduling/read_view", depth=self._depth, since=since, top=self._top
        )
        news = View.read(reply)
        if reply["whole"]:
            self._hosts, self._lanes, self._shares, self._top = {}, {}, {}, 0
            size = len(news.hosts) + len(news.lanes)
            self._trusted_until = time.monotonic() + min(max(size / _READ_PER_SECOND, 1), _LONGEST_TRUST)
        self._stamp = reply["stamp"]
        self._take_in(news)
        if self._depth:  # only placement needs them
            await self._sketches.update(news.hosts, whole=reply["whole"])
        return replace(
            news,
            hosts=list(self._hosts.values()),
            lanes=list(self._lanes.values()),
            shares=self._shares,
            sketches=self._sketches.by_worker,
            preemptible=[job for job in news.preemptible if job.key.priority < self._top],
        )

    def _take_in(self, news: View) -> None:
        self._shares |= news.shares
        self._hosts |= {host.name: host for host in news.hosts}
        for lane in news.lanes:
            if lane.length:
                self._lanes[lane.key], self._top = lane, max(self._top, lane.key.priority)
            else:
                self._lanes.pop(lane.key, None)
        if any(not lane.length and lane.key.priority == self._top for lane in news.lanes):
            self._top = max((each.priority for each in self._lanes), default=0)


class _SketchMirror:
    """Reads a worker's sketch only when it has changed, and a few at a time. Meanwhile the old one serves."""

    def __init__(self, connection: LedgerConnection) -> None:
        self._connection = connection
        self.by_worker: dict[str, bytes] = {}
        self._ids: dict[str, str] = {}
        self._unread: dict[str, None] = {}  # in the order of their changes

    async def update(self, hosts: list[WorkerRecord], *, whole: bool) -> None:
        ids = dict.fromkeys(self._ids if whole else (), "") | {host.name: host.sketch_id for host in hosts}
        for name, sketch_id in ids.items():
            if not sketch_id:
                for each in (self.by_worker, self._ids, self._unread):
                    each.pop(name, None)
            elif sketch_id != self._ids.get(name):
                self._ids[name], self._unread[name] = sketch_id, None
        if names := list(islice(self._unread, _SKETCHES_AT_ONCE)):
            texts = await self._connection.call("MGET", *(key("sketch", name) for name in names))
            for name, text in zip(names, texts, strict=True):
                self._unread.pop(name, None)
                if text:
                    self.by_worker[name] = decode_sketch(text)
