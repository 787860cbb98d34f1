"""The fleet at one instant, as plain data for the scheduler's decisions."""

import json
import operator
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, Any, NamedTuple, Self

from pydantic import PlainValidator

from sandfleet.models.fleet import Resources, WorkerStatus

from ..connection import datetime_of
from ..storage.templates import ONCE_FREE

_WORKER_TEXTS = ("compat", "platform", "vmm", "vmm_version", "accel", "address", "last_fault", "sketch_id")
_TEMPLATES_OF_0_1_0 = '{"base": 1, "code": 1, "desktop": 1}'  # whose workers did not list theirs


class ResourceVector(NamedTuple):
    """An amount of each resource that placement counts. Sizes are MiB."""

    slots: int = 0
    cpus: int = 0
    memory: int = 0
    disk: int = 0

    @classmethod
    def read(cls, fields: dict[str, str], prefix: str = "") -> Self:
        return cls(*(int(fields.get(prefix + name, 0)) for name in cls._fields))

    def plus(self, other: "ResourceVector") -> "ResourceVector":
        return ResourceVector(*map(operator.add, self, other))

    def minus(self, other: "ResourceVector") -> "ResourceVector":
        return ResourceVector(*map(operator.sub, self, other))

    def holds(self, need: "ResourceVector") -> bool:
        return (
            self.slots >= need.slots
            and self.cpus >= need.cpus
            and self.memory >= need.memory
            and self.disk >= need.disk
        )

    def report(self) -> Resources:
        return Resources(**self._asdict())


# MiB. A file system keeps its journal when it grows, and growing takes time, so no base serves all sizes.
_DISK_CLASSES = (64, 256, 4096)
_MOST_GROWTH = 128 << 10


def disk_class(disk: int) -> int:
    """The least of the sizes that share a base snapshot with this one."""
    if disk >= _MOST_GROWTH:
        return disk - disk % _MOST_GROWTH
    return max((least for least in _DISK_CLASSES if least <= disk), default=disk)


def machine_kind(template: str, cpus: int, memory: int, disk: int, tenant: str = "") -> str:
    """Names VMs that can stand in for each other. A base snapshot goes by the name of its `disk_class`."""
    return f"{tenant and f'{tenant}:'}{template}/{cpus}/{memory}/{disk}"


class LaneKey(NamedTuple):
    priority: int
    tenant: str
    template: str
    cpus: int
    memory: int
    disk: int
    compat: str = ""  # of the workers that can resume its snapshot; empty where any worker will do
    network: bool = False

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    @lru_cache(4096)
    def decode(text: str) -> "LaneKey":
        return LaneKey(*json.loads(text))

    @property
    def need(self) -> ResourceVector:
        return ResourceVector(1, self.cpus, self.memory, self.disk)


StoredLane = Annotated[LaneKey, PlainValidator(LaneKey.decode)]


@lru_cache(2048)
def _kinds(key: LaneKey, tenant: str) -> tuple[str, str]:
    """Of its VMs and of their base. Placement asks for each host that fits."""
    shape = key.template, key.cpus, key.memory
    return machine_kind(*shape, key.disk, tenant), machine_kind(*shape, disk_class(key.disk), tenant)


class LaneHead(NamedTuple):
    """A job at the front of a lane."""

    id: str
    seq: int
    waited: float  # when its lane was read
    avoid: str | None = None  # the worker on which it last met a fault
    prefer: str | None = None  # the worker that made its snapshot
    sample: str = ""  # of the parts and packs that it starts from


class Preemptible(NamedTuple):
    """A running job that may be frozen."""

    id: str
    key: LaneKey
    worker: str
    ran: float  # seconds since it last started or resumed
    suspensions: int = 0
    asked: bool = False  # its worker has been told to freeze it


@dataclass(frozen=True)
class Lane:
    key: LaneKey
    length: int
    heads: list[LaneHead]
    read_at: int = 0


@dataclass(frozen=True)
class Share:
    """A tenant's claim on the fleet."""

    weight: int = 1
    used: ResourceVector = field(default_factory=ResourceVector)
    max_cpus: int | None = None
    max_memory: int | None = None
    turn: float = 0.0

    @classmethod
    def read(cls, fields: dict[str, str]) -> Self:
        rules = json.loads(fields["rules"])
        used, turn = ResourceVector.read(fields, "used_"), float(fields.get("turn", 0))
        return cls(rules["weight"], used, rules["max_cpus"], rules["max_memory"], turn)

    def has_room(self, cpus: int, memory: int) -> bool:
        """For a job of that size, beside those that run."""
        return (self.max_cpus is None or self.used.cpus + cpus <= self.max_cpus) and (
            self.max_memory is None or self.used.memory + memory <= self.max_memory
        )

    def allows(self, total: ResourceVector) -> bool:
        return (self.max_cpus is None or total.cpus <= self.max_cpus) and (
            self.max_memory is None or total.memory <= self.max_memory
        )


@dataclass(frozen=True)
class WorkerRecord:
    name: str
    capacity: ResourceVector
    used: ResourceVector = field(default_factory=ResourceVector)
    state: str = "ready"
    warm: dict[str, int] = field(default_factory=dict)  # pooled VMs by kind
    bases: frozenset[str] = frozenset()  # the kinds whose snapshot it has
    network: bool = False  # its guests have a NIC
    compat: str = ""  # equal on workers that can resume each other's snapshots
    max_cpus: int = 255  # of one guest
    platform: str = ""
    vmm: str = ""
    vmm_version: str = ""
    accel: str = ""
    address: str = ""
    jail: tuple[str, ...] = ()
    last_fault: str | None = None
    sketch_id: str = ""  # changes with the sketch of its cache
    seen: int = 0  # when it last renewed its lease
    quarantined_until: int = 0
    stopping: bool = False
    templates: dict[str, int] = field(default_factory=dict)  # the newest version of each stock one

    @classmethod
    def read(cls, fields: dict[str, str], now: int) -> Self:
        stock = json.loads(fields["stock"])
        return cls(
            fields["name"],
            ResourceVector.read(fields),
            ResourceVector.read(fields, "used_"),
            _state(fields, now),
            stock.get("warm", {}),
            frozenset(stock.get("bases", ())),
            fields.get("network") == "1",
            max_cpus=int(fields.get("max_cpus", cls.max_cpus)),
            jail=tuple(filter(None, fields.get("jail", "").split(","))),
            seen=int(fields["seen"]),
            templates=json.loads(fields.get("templates", _TEMPLATES_OF_0_1_0)),
            stopping="stopping" in fields and "lease" in fields,
            quarantined_until=int(fields.get("quarantined", 0)),
            **{name: fields[name] for name in _WORKER_TEXTS if name in fields},
        )

    @cached_property
    def free(self) -> ResourceVector:
        return self.capacity.minus(self.used)

    def kind_of(self, key: LaneKey) -> str:
        """Of the VMs that would serve this lane here."""
        own, base = _kinds(key, key.tenant)
        return own if base in self.bases else _kinds(key, "")[0]

    def has_base(self, key: LaneKey) -> bool:
        return _kinds(key, key.tenant)[1] in self.bases or _kinds(key, "")[1] in self.bases

    def resumes(self, compat: str) -> bool:
        return not compat or compat == self.compat

    def knows(self, template: str) -> bool:
        """During an upgrade, a server may pin a version of a stock template that this worker cannot build."""
        name, _, version = template.partition("@")
        return name in ONCE_FREE or name not in self.templates or int(version or 0) <= self.templates[name]

    def suits(self, key: LaneKey) -> bool:
        equipped = key.cpus <= self.max_cpus and (self.network or not key.network)
        return equipped and self.resumes(key.compat) and self.knows(key.template)

    def report(self) -> WorkerStatus:
        warm = Counter[str]()
        for kind, count in self.warm.items():
            warm[kind.rpartition(":")[2]] += count
        return WorkerStatus.model_validate(
            {
                **vars(self),
                "capacity": self.capacity.report(),
                "used": self.used.report(),
                "warm": warm if self.state != "offline" else {},
                "seen_at": datetime_of(self.seen),
            }
        )


def _state(fields: dict[str, str], now: int) -> str:
    if "lease" not in fields or int(fields["seen"]) + int(fields["lease_time"]) <= now:
        return "offline"
    if "draining" in fields:
        return "draining"
    if int(fields.get("quarantined", 0)) > now:
        return "quarantined"
    return "ready" if fields["consuming"] == "1" else "stalled"


@dataclass(frozen=True)
class View:
    hosts: list[WorkerRecord]
    lanes: list[Lane]
    shares: dict[str, Share]  # of the tenants that have lanes
    floor: float = 0.0  # the turn of the tenant served last
    now: int = 0
    preemptible: list[Preemptible] = field(default_factory=list)  # less urgent than some queued job
    shared: bool = False  # the fleet has more than one tenant
    sketches: dict[str, bytes] = field(default_factory=dict)  # of the workers' caches

    @classmethod
    def read(cls, reply: dict[str, Any]) -> Self:
        now, samples = reply["now"], dict(reply["samples"])
        return cls(
            hosts=[
                WorkerRecord.read(fields, now) for _, fields in sorted(reply["workers"].items()) if fields
            ],
            lanes=[
                Lane(
                    LaneKey.decode(text),
                    lane["length"],
                    [_head(now, samples, head) for head in lane["heads"]],
                    now,
                )
                for text, lane in reply["lanes"].items()
            ],
            shares={name: Share.read(fields) for name, fields in reply["tenants"].items()},
            floor=reply["floor"],
            now=now,
            shared=reply["shared"],
            preemptible=[
                Preemptible(
                    job, LaneKey.decode(lane), worker, (now - int(since)) / 1000, int(times or 0), bool(asked)
                )
                for job, lane, worker, since, times, asked in reply["preemptible"]
            ],
        )


def _head(now: int, samples: dict[str, str], fields: list[str]) -> LaneHead:
    job_id, seq, queued, avoid, prefer, origin = fields
    waited = (now - int(queued)) / 1000
    return LaneHead(job_id, int(seq), waited, avoid or None, prefer or None, samples.get(origin, ""))
