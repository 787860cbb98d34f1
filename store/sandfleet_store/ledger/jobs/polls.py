"""The polls of the E2B front's watchers whose events have not reached a client.

E2B's SDKs send no key with a poll, and their next one may come to another server.
"""

import secrets
from typing import NamedTuple

from ..connection import LedgerSection, key

MOST_POLLS = 256  # of a sandbox
_KEEP = 86400


class WatcherPoll(NamedTuple):
    key: str  # with which the sandbox gives the same events again
    gap_is_told: bool = False  # the client has heard that changes were missed


class WatcherPolls(LedgerSection):
    async def begin(self, sandbox: str, watcher: str) -> WatcherPoll:
        """The unanswered one, or else a new one."""
        return await self._note(sandbox, watcher, secrets.token_hex(8), replace=False)

    async def note_gap_told(self, sandbox: str, watcher: str, poll: WatcherPoll) -> None:
        await self._note(sandbox, watcher, f"{poll.key} told", replace=True)

    async def end(self, sandbox: str, watcher: str) -> None:
        await self._call("HDEL", key("polls", sandbox), watcher)

    async def _note(self, sandbox: str, watcher: str, poll: str, *, replace: bool) -> WatcherPoll:
        fields = {"sandbox": sandbox, "watcher": watcher, "poll": poll, "most": MOST_POLLS, "keep": _KEEP}
        found, _, told = (await self._run("links/note_poll", replace=replace, **fields)).partition(" ")
        return WatcherPoll(found, bool(told))
