"""Goes through all of a fleet's records, the most valuable kinds first.

The fleet may collect a record, and delete its objects, between two of our reads. So a record with faults is
read and checked again, and only a fault that both find is reported: its object was gone or damaged before the
ledger said, the second time, that it is needed.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

from sandfleet.errors import HostError, SandfleetError
from sandfleet.models.audit import ChainVerifier

from ..backends import Backends
from ..ledger.jobs.record import kind_of
from ..records import archive_key
from ..runtime.aio import for_each_concurrently, in_bulk_thread
from ..usage.segments import Segment
from .jobs import JobChecker
from .objects import Fault, ObjectChecker, fault_of

_AT_ONCE = 4
_Check = Callable[[str, str], Awaitable[list[Fault]]]


@dataclass(frozen=True)
class DamagedRecord:
    kind: str
    tenant: str | None  # None for what the fleet shares
    name: str
    faults: list[Fault]


class Verifier:
    """What it has found so far stands if `run` is cancelled.

    With `marks`, the ledger learns what it has found, unless the store seems to be the wrong one.
    """

    def __init__(self, backends: Backends, *, quick: bool, marks: bool = True) -> None:
        self._backends, self._ledger, self._inventory = backends, backends.ledger, backends.ledger.inventory
        self._quick, self._marks = quick, marks
        self.objects = ObjectChecker(backends, quick=quick)
        self._jobs = JobChecker(backends, self.objects)
        self._problems: dict[tuple[str, str | None, str], DamagedRecord] = {}
        self.records = 0

    @property
    def problems(self) -> list[DamagedRecord]:
        return list(self._problems.values())

    @property
    def doubts_store(self) -> bool:
        """It has none of the objects that were looked for, so `store_url` may be at fault."""
        return self.objects.objects > 0 and not self.objects.has_found_any

    async def run(self) -> None:
        await self._check_all()
        if self._marks and not self.doubts_store:
            await self.objects.mark()
            await self._ledger.backups.note_verdict(len(self._problems), quick=self._quick)

    async def _check_all(self) -> None:
        tenants, inventory = [tenant.name for tenant in await self._ledger.tenants.all()], self._inventory
        check: _Check
        for kind, index, check in (
            ("sandbox", "sandboxes", self._job),
            ("volume", "volumes", self._volume),
            ("snapshot", "snapshots", self._snapshot),
        ):
            for tenant in tenants:
                async for names in inventory.members(index, tenant):
                    await self._check(
                        kind, tenant, [each.removeprefix(f"{tenant}:") for each in names], check
                    )
        for tenant in tenants:
            await self._check("template", tenant, await self._versions(tenant), self._template)
            await self._check("secret", tenant, await self._backends.vault.names(tenant), self._secret)
        builds = [f"{key} (build {id})" for id, (key, _) in (await inventory.shared_builds()).items()]
        await self._check("shared build", "", builds, self._shared_build)
        for kind, record, check in (
            ("upload", "upload", self.objects.upload),
            ("build step", "step", self._step),
        ):
            async for names in inventory.named(record):
                for tenant, owned in groupby(sorted(names), lambda name: name.partition(":")[0]):
                    await self._check(kind, tenant, [each.partition(":")[2] for each in owned], check)
        async for ids in inventory.named("job"):  # graders are in no index
            found = await self._ledger.jobs.read(
                None, ids, without=("spec", "summary", "result", "grade_result")
            )
            jobs = sorted((each.tenant, id) for id, each in found.items() if each and not each.sandbox)
            for tenant, theirs in groupby(jobs, itemgetter(0)):
                await self._check("job", tenant, [id for _, id in theirs], self._job)
        for tenant in tenants:
            await self._check("audit", tenant, [tenant], self._trail)
            await self._check("usage", tenant, await self._backends.usage.objects(tenant), self._usage)
            await self._archive(tenant)

    async def _check(self, kind: str, tenant: str, names: Iterable[str], check: _Check) -> None:
        async def check_one(name: str) -> None:
            if first := {fault.object for fault in await check(tenant, name)}:
                again = dict.fromkeys(await check(tenant, name))
                self._report(kind, tenant, name, [fault for fault in again if fault.object in first])
            self.records += 1

        await for_each_concurrently(_AT_ONCE, check_one, names)

    def _report(self, kind: str, tenant: str, name: str, faults: list[Fault]) -> None:
        if faults:
            self._problems[kind, tenant, name] = DamagedRecord(kind, tenant or None, name, faults)

    async def _stored(self, *snapshots: str) -> list[Fault]:
        faults = []
        for each in snapshots:
            parts = await self._inventory.parts_of(each)
            lost = [Fault("missing", f"the record of {each}")]
            faults += lost if parts is None else await self.objects.parts(parts)
        return faults

    async def _job(self, tenant: str, job: str) -> list[Fault]:
        if not (record := await self._ledger.jobs.find(tenant, job)):
            return []
        held = [] if record.done else await self._inventory.held_by(job)
        return await self._stored(*held) + await self._jobs.output(record)

    async def _volume(self, tenant: str, name: str) -> list[Fault]:
        found = (await self._ledger.volumes.read(tenant, [name])).get(name)
        return await self._stored(found.version) if found and found.version else []

    async def _snapshot(self, tenant: str, snapshot: str) -> list[Fault]:
        """A hidden one is checked with the job or the template that holds it."""
        found = await self._ledger.snapshots.find(snapshot)
        return await self._stored(snapshot) if found and found.visible else []

    async def _versions(self, tenant: str) -> list[str]:
        templates = self._ledger.templates
        names = await templates.names(tenant)
        return [f"{name}@{number}" for name in names for number in await templates.numbers(tenant, name)]

    async def _template(self, tenant: str, ref: str) -> list[Fault]:
        name, _, number = ref.partition("@")
        found = await self._ledger.templates.find(tenant, name, int(number))
        return await self._stored(found.id) if found else []

    async def _secret(self, tenant: str, name: str) -> list[Fault]:
        found, keyring = await self._backends.vault.find(tenant, [name]), await self._backends.keys.load()
        try:
            for each in found.values():
                each.value(keyring)
        except HostError:
            return [Fault("damaged", f"the record of {name}", "it does not decrypt")]
        return []

    async def _shared_build(self, _: str, name: str) -> list[Fault]:
        found = (await self._inventory.shared_builds()).get(name.rpartition(" ")[2].rstrip(")"))
        return await self.objects.parts(found[1]) if found else []

    async def _step(self, tenant: str, step: str) -> list[Fault]:
        """A step may outlast its layer's record, and then it simply runs again."""
        layer = await self._ledger.templates.step(tenant, step)
        name = layer and (layer.name or layer.sha256)
        return await self.objects.parts([name]) if name and await self._inventory.part(name) else []

    async def _usage(self, tenant: str, key: str) -> list[Fault]:
        """The ledger has no size of a segment, so even a quick check reads it."""

        async def read() -> None:
            stored = await self._backends.store.get_bytes(key)
            with _as_damage():
                await in_bulk_thread(Segment.decode, stored, key)

        faults = await fault_of(key, read())
        return faults if faults and key in await self._backends.usage.objects(tenant) else []

    async def _trail(self, tenant: str, _: str) -> list[Fault]:
        head = (await self._ledger.audit.pending(tenant, 1))[0]
        faults: list[Fault] = []

        async def read() -> None:
            seen = head.first - 1
            for part in await self._backends.trail.parts(tenant, head):
                if seen < head.seq and part.first > seen + 1:
                    faults.append(
                        Fault("missing", f"audit/{tenant}/", f"events {seen + 1} to {part.first - 1}")
                    )
                seen = max(seen, part.last)
            if seen < head.seq:
                faults.append(Fault("missing", f"audit/{tenant}/", f"events {seen + 1} to {head.seq}"))
            if not (faults or self._quick):
                await self._follow_chain(tenant, ChainVerifier(head))

        faults += await fault_of(f"audit/{tenant}/", read())
        is_expiring = (await self._ledger.audit.pending(tenant, 1))[0].first != head.first
        return [] if is_expiring else faults

    async def _follow_chain(self, tenant: str, chain: ChainVerifier) -> None:
        async with aclosing(self._backends.trail.read(tenant)) as parts:
            async for lines in parts:
                with _as_damage():
                    for line in lines.splitlines():
                        chain.add(line)
        with _as_damage():
            chain.finish()

    async def _archive(self, tenant: str) -> None:
        absent: set[str] = set()
        async for lists in self._inventory.members("archives", tenant):
            for name in lists:
                jobs: list[str] = []
                await self._check("archive", tenant, [name], partial(self._jobs.listed, jobs=jobs))
                for kind, some in groupby(sorted(set(jobs)), kind_of):
                    await self._check(kind, tenant, list(some), partial(self._jobs.archived, absent=absent))
        for job in await self._jobs.unexplained(tenant, absent):
            self._report(kind_of(job), tenant, job, [Fault("missing", archive_key(tenant, job))])


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except SandfleetError as error:
        raise ValueError(str(error)) from None
