"""Workers and their leases."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.errors import Conflict

from ..connection import LedgerSection, key, ms
from ..scheduling.view import ResourceVector


@dataclass(frozen=True)
class WorkerRegistration:
    """Who a worker is, and what it can run."""

    name: str
    home: str  # identifies its state folder
    process: str  # identifies this run of it
    capacity: ResourceVector
    vmm: str
    vmm_version: str
    accel: str
    lease_time: float
    quarantine_after: int
    quarantine_time: float
    address: str = ""  # at which servers reach its sandboxes
    compat: str = ""  # equal on workers that can resume each other's snapshots
    platform: str = ""  # the same, for people
    network: bool = False  # its guests have a NIC
    jail: tuple[str, ...] = ()  # the layers that confine its VMMs
    max_cpus: int = 255  # of one guest
    templates: Mapping[str, int] = field(default_factory=dict)  # the newest version of each stock one


class OwnedAttempt(NamedTuple):
    job: str
    cancel: bool
    preempt: bool = False
    changes: int = 0  # that its owner has made to a sandbox


class ResetSandbox(NamedTuple):
    """It keeps its room on the worker, which is to end one run of it and claim the next."""

    job: str
    attempt: int
    discarded: str  # the token of the run


class Renewal(NamedTuple):
    attempts: dict[str, OwnedAttempt]  # by token
    draining: bool
    resets: Sequence[ResetSandbox] = ()


class Workers(LedgerSection):
    async def register(self, worker: WorkerRegistration, lease: str) -> bool:
        """False while another worker holds the name."""
        fields = vars(worker) | {"network": int(worker.network), "jail": ",".join(worker.jail)}
        fields |= {"lease_time": ms(worker.lease_time), "quarantine_time": ms(worker.quarantine_time)}
        fields["templates"] = json.dumps(dict(worker.templates))
        del fields["capacity"]
        return bool(await self._run("leases/register", **fields, **worker.capacity._asdict(), lease=lease))

    async def renew(
        self,
        name: str,
        lease: str,
        *,
        consuming: bool = True,
        draining: bool = False,
        warm: Mapping[str, int] | None = None,
        bases: Sequence[str] = (),
        unused: Mapping[str, int] | None = None,
    ) -> Renewal | None:
        """`unused` has the MiB that attempts leave to others, by token. None once the lease is lost."""
        stock = json.dumps({"warm": warm or {}, "bases": bases})
        report = {"consuming": consuming, "draining": draining, "stock": stock, "unused": dict(unused or {})}
        found = await self._run("leases/renew", name=name, lease=lease, **report)
        if found is None:
            return None
        owned = {token: OwnedAttempt(**job) for token, job in found["attempts"].items()}
        return Renewal(owned, found["draining"], tuple(ResetSandbox(**each) for each in found["resets"]))

    async def report_cache(self, name: str, lease: str, sketch: str) -> bool:
        """Replace the sketch of what it has cached. False if the lease is lost."""
        asked = {"sketch": sketch, "sketch_id": secrets.token_hex(4)}
        return bool(await self._run("leases/report_cache", name=name, lease=lease, **asked))

    async def assigned(self, name: str) -> list[str]:
        """The ids of the jobs and sandboxes that it has."""
        return list(await self._call("SMEMBERS", key("assigned", name)))

    async def resign(self, name: str, lease: str) -> None:
        await self._run("leases/resign", name=name, lease=lease)

    async def drain(self, name: str, *, draining: bool) -> bool:
        """False if no such worker is online."""
        reply = await self._run("leases/drain", name=name, draining=draining)
        if reply == "stopping":
            raise Conflict(
                f"worker {name} was told to stop on its host, and exits when its jobs have ended; "
                "start it again there"
            )
        return bool(reply)

    async def expire(self, gap: float) -> list[str]:
        """Call this regularly: a pause longer than `gap` between calls counts as an outage of Redis."""
        return list(await self._run("leases/expire", gap=ms(gap)))
