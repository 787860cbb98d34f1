"""Volumes and their versions. Claims mount them, and commits and freezes save them."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, Json

from sandfleet.errors import Conflict, NotFound

from ..connection import FORMAT, LedgerSection, ms


class VersionFacts(BaseModel, frozen=True):
    """What a server reads of a version's document. Workers know the rest."""

    size: int = 0
    files: int = 0


class VolumeRecord(BaseModel, frozen=True):
    name: str
    cache: bool
    number: int
    created: int
    used: int
    in_line: int  # its holder, and those who wait for it
    holder: str | None = None
    saved: int | None = None
    saved_by: str | None = None
    version: str | None = None
    document: Json[VersionFacts] = VersionFacts()


class NewVersion(NamedTuple):
    id: str
    document: str
    parts: Sequence[str]


StageReply = Literal["staged", "fenced", "missing"]


class Volumes(LedgerSection):
    async def read(self, tenant: str, names: Sequence[str]) -> dict[str, VolumeRecord]:
        found = dict(await self._run("volumes/read", tenant=tenant, names=names))
        return {name: VolumeRecord.model_validate(fields) for name, fields in found.items()}

    async def get(self, tenant: str, name: str) -> VolumeRecord:
        if found := await self.read(tenant, [name]):
            return found[name]
        raise NotFound(f"there is no volume {name!r:.80}")

    async def remove(self, tenant: str, name: str, actor: str) -> None:
        if holder := await self._run("volumes/remove", tenant=tenant, name=name, actor=actor):
            raise Conflict(f"the volume {name} is held by {holder}; wait for that to end, or end it")

    async def evict(self, tenant: str, keep: float) -> bool:
        """One step. The space of what it evicts is free once snapshots have been collected."""
        return bool(await self._run("volumes/evict", tenant=tenant, keep=ms(keep)))

    async def stage(self, job: str, token: str, versions: Mapping[str, NewVersion]) -> StageReply:
        """In place of all that the attempt has staged before."""
        given = {name: version._asdict() for name, version in versions.items()}
        reply: StageReply = await self._run(
            "volumes/stage", format=FORMAT, id=job, token=token, versions=given
        )
        return reply

    async def note_failure(self, sandbox: str, token: str, cause: str) -> None:
        await self._run(
            "volumes/stage", id=sandbox, token=token, failure=cause[:500].encode(errors="replace").decode()
        )
