"""What the host can ask of a guest."""

import math
import os
import socket
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator, Mapping, Sequence, Set
from contextlib import aclosing, asynccontextmanager, closing, contextmanager

from sandfleet.models.guest.files import SandboxUser
from sandfleet_workers.guest import old_agent
from sandfleet_workers.guest.artifacts import ArtifactChecker, GuestArtifact, receive_entries
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.channel import Channel
from sandfleet_workers.guest.connection import GuestConnection
from sandfleet_workers.guest.context import GuestContext
from sandfleet_workers.guest.errors import GuestError
from sandfleet_workers.guest.facts import GuestCounters, receive_facts
from sandfleet_workers.guest.files import (
    GuestStat,
    receive_content,
    receive_opening,
    receive_stat,
    receive_time,
)
from sandfleet_workers.guest.filesystem import FileRecord, receive_batch, receive_records
from sandfleet_workers.guest.heartbeat import HeartbeatPolicy
from sandfleet_workers.guest.process import GuestProcess
from sandfleet_workers.guest.state import ChannelState

_TELLS_PIDS = 8
_HAS_VOLUMES = 5  # the first revision of the agent that has
_HAS_SERVICES = 6
_HAS_FILE_OPERATIONS = 7
_HAS_WATCHERS = 9  # and counters, users, `xattrs`, `entries` and `as_root`


class Guest:
    """Any number of calls may run at once. Once the guest has failed, each raises that failure."""

    def __init__(
        self,
        sock: socket.socket,
        state: ChannelState | None = None,
        policy: HeartbeatPolicy | None = None,
        *,
        login: bool = False,
    ) -> None:
        """Take over a socket to a booting guest, or to one restored to the moment when `state` was saved.

        With `login`, commands get USER and LOGNAME. A container's image expects neither.
        """
        self._login = login
        self.channel = Channel(sock, state, policy or HeartbeatPolicy())

    @property
    def replaces_checkouts(self) -> bool:
        return self.channel.revision > 0

    async def write_file(
        self,
        context: GuestContext,
        path: str,
        chunks: AsyncIterable[bytes],
        *,
        mode: int = 0o644,
        keep_mode: bool = False,
        keep_owner: bool = False,
        xattrs: Mapping[str, str] | None = None,
    ) -> None:
        """The file is replaced only once all of its content has arrived, and may `keep` what it had."""
        keep = {"keep_mode": keep_mode, "keep_owner": keep_owner}
        if not self.channel.revision and (keep_mode or keep_owner):
            context, path, mode = await old_agent.keep_attributes(self, context, path, mode, **keep)
            keep = dict.fromkeys(keep, False)
        if more := {"xattrs": dict(xattrs)} if xattrs else {}:
            self._require(_HAS_WATCHERS, "`xattrs`")
        with closing(self._open("write", context, path=path, mode=mode, **keep, **more)) as call:
            await call.feed(chunks)
            await call.answer()

    async def unpack(
        self, context: GuestContext, path: str, chunks: AsyncIterable[bytes], *, keep_owner: bool = False
    ) -> None:
        """Unpack a plain tar stream into the folder `path`, keeping modes, times and links."""
        with closing(self._open("unpack", context, path=path, keep_owner=keep_owner)) as call:
            await call.feed(chunks)
            await call.answer()

    async def check_out(
        self,
        context: GuestContext,
        path: str,
        chunks: AsyncIterable[bytes],
        when: float | None,
        *,
        keep_owner: bool = False,
        replaces: bool = False,
    ) -> float:
        """Unpack, and date what is new or changed `when`, by default the guest's now. Return that time.

        Within `placing`, it may be a part of a checkout that `replaces` the earlier one at `path`.
        """
        fields = {"touch": when, "keep_owner": keep_owner, "checkout": replaces}
        with closing(self._open("unpack", context, path=path, **fields)) as call:
            await call.feed(chunks)
            return await receive_time(call)

    @asynccontextmanager
    async def placing(self, service: str | None = None) -> AsyncIterator[None]:
        """At the end, what earlier checkouts brought and those within lack is removed."""
        with closing(self.channel.open({"op": "place", **self._in(service)})) as call:
            yield
            call.end_input()
            async for _ in receive_content(call):
                pass

    async def stat(self, context: GuestContext, path: str) -> GuestStat | None:
        """Follow links, and return None if nothing is there."""
        with closing(self._open("stat", context, path=path)) as call:
            return await receive_stat(call)

    def read_file(
        self, context: GuestContext, path: str, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        part = {"offset": offset, "length": length} if offset or length is not None else {}
        if part:
            self._require(_HAS_FILE_OPERATIONS, "a read with `offset` or `length`")
        return self._read("read", **self._fields(context), path=path, **part)

    async def file_operation(
        self, context: GuestContext, do: str, path: str, *, margin: int = 0, **fields: object
    ) -> AsyncGenerator[FileRecord, None]:
        """List, change, search or watch, with the permissions of the context's user."""
        self._require(_HAS_FILE_OPERATIONS, f"`{do}`")
        for name in filter(fields.get, ("entries", "as_root")):
            self._require(_HAS_WATCHERS, f"`{name}`")
        with closing(self._open("files", context, do=do, path=path, margin=margin, **fields)) as call:
            async with aclosing(receive_records(call, margin)) as records:
                async for record in records:
                    yield record

    async def watcher(self, context: GuestContext, do: str, id: str, **fields: object) -> list[FileRecord]:
        """`start`, `read` or `stop` one. The first record of the first two is the event `ready`."""
        self._require(_HAS_WATCHERS, "watchers")
        with closing(self._open("watcher", context, do=do, id=id, **fields)) as call:
            return await receive_batch(call)

    async def user(self, context: GuestContext) -> SandboxUser:
        self._require(_HAS_WATCHERS, "`user`")
        with closing(self._open("user", context)) as call:
            return await receive_facts(call, SandboxUser)

    async def counters(self) -> GuestCounters:
        self._require(_HAS_WATCHERS, "`metrics`")
        with closing(self.channel.open({"op": "counters"})) as call:
            return await receive_facts(call, GuestCounters)

    def _require(self, revision: int, what: str) -> None:
        if self.channel.revision < revision:
            raise GuestError(
                f"this VM was saved by an earlier release, whose agent lacks {what}; "
                "freeze it and resume it with `disk_only`, which boots its files afresh"
            )

    def pack(self, context: GuestContext, path: str) -> AsyncGenerator[bytes, None]:
        """A folder's content as a plain tar stream. The guest makes it, so it is untrusted."""
        return self._read("pack", **self._fields(context), path=path)

    async def _read(self, op: str, **fields: object) -> AsyncGenerator[bytes, None]:
        with closing(self.channel.open({"op": op, **fields})) as call:
            async for chunk in receive_content(call):
                yield chunk

    def changes(self, without: Sequence[str]) -> AsyncGenerator[bytes, None]:
        """All that differs from its image, as a container's layer. It is untrusted."""
        return self._read("changes", without=list(without))

    def mount_changes(self, folder: int) -> AsyncGenerator[bytes, None]:
        """As `changes`, for that folder of a build step's drive."""
        return self._read("changes", mount=folder)

    async def begin_step(self, mounts: Sequence[Mapping[str, object]], *, offline: bool) -> None:
        """Give a build's step its mounts. An `offline` one loses its network device."""
        await self.channel.request({"op": "begin_step", "mounts": list(mounts), "offline": offline})

    async def end_step(self) -> None:
        """Remove the mounts, and the mount points that were made for them."""
        await self.channel.request({"op": "end_step"})

    async def connect(self, port: int, service: str | None = None) -> GuestConnection:
        """Raise GuestError if nothing listens at that port of the guest's loopback, or of the service."""
        request = {"op": "connect", "port": port, **self._in(service)}
        return await GuestConnection.opened(self.channel.open(request))

    @property
    def tells_pids(self) -> bool:
        return self.channel.revision >= _TELLS_PIDS

    async def spawn(
        self,
        context: GuestContext,
        argv: list[str],
        *,
        env: Mapping[str, str],
        pids: int,
        stdin: AsyncIterable[bytes] | None = None,
        interactive: bool = False,
        terminal: tuple[int, int] | None = None,
        tell_pid: bool = False,
    ) -> GuestProcess:
        """Start a command, without waiting for the guest: a refusal comes from `output` and `wait`.

        With `interactive`, or on a `terminal` of so many rows and columns, its input stays open for `write`.
        """
        fields: dict[str, object] = {"stdin": interactive or stdin is not None}
        if terminal:
            fields = {"terminal": terminal}
            env = {"TERM": "xterm", **env}
        if self._login and not context.service:
            fields["login"] = True
        if tell_pid:
            fields["tell_pid"] = True
        call = self._open("spawn", context, argv=argv, env=dict(env), pids=pids, **fields)
        call.state.input_ended = not (interactive or terminal or stdin is not None)
        return GuestProcess(call, stdin)

    def prime(
        self, context: GuestContext, argv: list[str], *, env: Mapping[str, str], pids: int
    ) -> GuestProcess:
        """Start a command whose writes nothing else sees. Only in a guest that booted this release's kit."""
        fields = {"argv": argv, "env": dict(env), "pids": pids, "stdin": False, "login": self._login}
        call = self._open("prime", context, **fields)
        call.state.input_ended = True
        return GuestProcess(call, None)

    def process(self, number: int, *, stdin: AsyncIterable[bytes] | None = None) -> GuestProcess:
        """Reattach to a command of the saved state. `stdin` is its input from `input_offset` on."""
        return GuestProcess(self.channel.calls[number], stdin)

    def drop_calls(self, keep: Set[int]) -> None:
        """Cancel every other open call. After a restore, nobody is left to finish those."""
        for number in self.channel.calls.keys() - keep:
            self.channel.calls[number].close()

    async def collect(
        self, context: GuestContext, patterns: list[str], *, max_entries: int, max_bytes: int
    ) -> AsyncGenerator[GuestArtifact, None]:
        """Yield what the globs match, folders with all that is in them."""
        checker = ArtifactChecker(patterns, max_entries, max_bytes, context.cwd)
        with closing(self._open("collect", context, patterns=patterns, max_bytes=max_bytes)) as call:
            async for entry in receive_entries(call, checker):
                yield entry

    async def mount_spare(self, path: str) -> None:
        await self.channel.request({"op": "mount", "path": path})

    async def mount_volumes(
        self, context: GuestContext, home: str | None, mounts: Sequence[Mapping[str, object]]
    ) -> None:
        if self.channel.revision < _HAS_VOLUMES:
            raise GuestError(
                "the VM that it starts from is too old for volumes; `disk_only` boots its files afresh"
            )
        await self.channel.request(
            {"op": "volumes", **self._fields(context), "home": home, "mounts": list(mounts)}
        )

    async def remount_volumes(self) -> None:
        """Those that a kept disk had. Only for a guest that booted this release's kit."""
        await self.channel.request({"op": "volumes"})

    @asynccontextmanager
    async def commands_held(self) -> AsyncIterator[None]:
        """No command runs within. Only for a guest that has mounted volumes."""
        with closing(self.channel.open({"op": "hold"})) as call:
            call.state.is_hold = True
            await receive_opening(call)
            yield

    def release_commands(self) -> None:
        """For a guest that was saved within `commands_held`."""
        self.drop_calls({number for number, call in self.channel.calls.items() if not call.state.is_hold})

    @asynccontextmanager
    async def volume_changes(
        self, id: str, since: str | None, mark: str | None
    ) -> AsyncIterator[tuple[bool, AsyncIterator[bytes]]]:
        """Whether it knows the mark `since`, and an untrusted archive of all since that or the mount."""
        with closing(
            self.channel.open({"op": "volume_changes", "id": id, "since": since, "mark": mark})
        ) as call:
            yield await receive_opening(call) == b"1", receive_content(call)

    async def unmount_machine_id(self) -> None:
        """Let a build's step remove the file, as it can under Docker."""
        await self.channel.request({"op": "unmount", "path": "/etc/machine-id"})

    async def prepare_build_step(self) -> None:
        """Leave a newly booted guest only with what a build's step finds under Docker."""
        await self.unmount_machine_id()
        await self.channel.request({"op": "build"})

    async def grow_disk(self, size: int) -> None:
        """Grow its writable file system to `size` MiB. Only for a guest that booted this release's kit."""
        await self.channel.request({"op": "grow", "size": size << 20})

    async def sync(self, *, own_disk: bool = False) -> None:
        """Wait until all that was written so far is on the guest's disk."""
        await self.channel.request({"op": "sync"} | ({"own_disk": True} if own_disk else {}))

    async def ping(self) -> None:
        """Wait until the agent answers."""
        await self.channel.request({"op": "settle", "time": time.time_ns()})

    def settle(self, name: str | None = None) -> None:
        """Have the clock and fresh entropy set before any later request is served.

        With `name`, the guest also gets that host name and a new machine id.
        """
        request = {"op": "settle", "time": time.time_ns(), "entropy": os.urandom(32).hex()}
        if name:
            request |= {"name": name, "machine_id": uuid.uuid4().hex}
        self.channel.notify(request)

    @contextmanager
    def held(self) -> Iterator[ChannelState]:
        """Suspend the channel while the VM is saved, and give the state that belongs to that snapshot.

        A stopped VMM still moves data, and so changes the guest's memory, when its socket is used.
        """
        self.channel.detach()
        try:
            yield self.channel.save()
        finally:
            self.channel.attach()

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Limit how long the guest may keep its transfers waiting, all together."""
        self.channel.deadlines.allowance = seconds
        try:
            yield
        finally:
            self.channel.deadlines.allowance = math.inf

    def _open(self, op: str, context: GuestContext, **fields: object) -> GuestCall:
        return self.channel.open({"op": op, **self._fields(context), **fields})

    def _fields(self, context: GuestContext) -> dict[str, str]:
        return {"cwd": context.cwd, "user": context.user, **self._in(context.service)}

    def _in(self, service: str | None) -> dict[str, str]:
        if service and self.channel.revision < _HAS_SERVICES:  # it would serve the request in the VM itself
            raise GuestError(
                f"cannot enter the service {service}: this VM was saved by an earlier release; "
                "start it with `disk_only`, or from a template"
            )
        return {"service": service} if service else {}
