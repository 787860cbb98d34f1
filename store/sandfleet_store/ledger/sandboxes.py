"""Sandboxes. Each is a record like a job's, placed like one, whose attempts are its runs between freezes."""

from typing import NamedTuple

from sandfleet._sandbox_models import SandboxState, SandboxStatus

from .connection import Connection, moment, ms
from .record import Record

_STATES: dict[str, SandboxState] = {
    "held": "held",
    "frozen": "frozen",
    "lost": "lost",
    "cancelled": "destroyed",
}


class Place(NamedTuple):
    """Where a sandbox runs. The token is that of this run, so a later one on the same worker differs."""

    sandbox: str
    token: str
    worker: str
    address: str


def place_of(record: Record) -> Place | None:
    fields = record.fields
    if record.state != "running" or "live" not in fields:
        return None
    return Place(record.id, fields["token"], fields["worker"], fields["address"])


def state_of(record: Record) -> SandboxState:
    """It counts as running until its freeze is durable."""
    return _STATES.get(record.state, "running" if "live" in record.fields else "queued")


def sandbox_status(record: Record, waiting: str | None = None) -> SandboxStatus:
    fields = record.fields
    moments = {"created_at": "created", "expires_at": "expires", "finished_at": "finished"}
    return SandboxStatus.model_validate(
        {
            **record.summary,
            **{name: fields.get(name) for name in ("id", "tenant", "vmm", "accel", "start")},
            **{name: moment(fields[field]) for name, field in moments.items() if field in fields},
            "state": state_of(record),
            "waiting": waiting,
            "reason": fields.get("reason") or None,
            "snapshot": fields.get("source"),
            "worker": fields.get("last_worker"),
        }
    )


class Sandboxes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def wake(self, record: Record, *, disk_only: bool = False) -> None:
        """Does nothing unless it is still in the state of `record`."""
        await self._connection.run("wake_sandbox", id=record.id, state=record.state, disk_only=disk_only)

    async def extend(self, sandbox: str, lifetime: float) -> None:
        await self._connection.run("extend_sandbox", id=sandbox, lifetime=ms(lifetime))

    async def end_lifetimes(self) -> None:
        await self._connection.run("end_lifetimes")

    async def go_live(self, sandbox: str, token: str, start: str) -> bool:
        return bool(await self._connection.run("go_live", id=sandbox, token=token, start=start))

    async def saved(self, sandbox: str, token: str, keep: float) -> bool:
        """The snapshot just published is its last, and is kept for `keep` seconds even once it is not."""
        return bool(await self._connection.run("save_sandbox", id=sandbox, token=token, keep=ms(keep)))

    async def frozen(self, sandbox: str, token: str, *, again: bool) -> bool:
        """With `again` it is queued at once, to go on at another worker."""
        return bool(await self._connection.run("save_sandbox", id=sandbox, token=token, again=again))
