"""The record of every object under `parts/`: the parts of snapshots, and the packs that hold their chunks."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..connection import LedgerSection, key, ms
from .uploads import COMPLETE_WITHIN, ObjectStatus, new_object, object_status

_AT_ONCE = 1000  # names in one script


@dataclass(frozen=True)
class NewPart:
    name: str
    tenant: str  # empty for what all tenants share
    cached: bool = False  # it is a build's step, which stays for `keep_uploads` though no snapshot lists it
    packs: Sequence[str] | None = None  # for a list of chunks, those that it needs: none for only zeros
    chunks: Sequence[str] = ()  # for a pack, by slot


@dataclass(frozen=True)
class PartRecord:
    name: str
    object: str
    is_list: bool = False  # of chunks. Otherwise the object is the file itself, or a pack
    shared: bool = False
    payer: str = ""  # the tenant that it last counted against
    damaged: bool = False


class ChunkPlace(NamedTuple):
    pack: str
    slot: int
    slots: int  # of that pack


def part_in(copy: str) -> str:
    """The name of the part or pack that has the object with this key."""
    return copy.removeprefix("parts/").partition("-")[0]


class PartCatalog(LedgerSection):
    """Whatever a call returns is kept long enough to be used."""

    async def find(self, *names: str, cached: bool = False, check_packs: bool = False) -> PartRecord | None:
        """The first of these that is stored. With `check_packs`, a damaged pack makes its list damaged."""
        found = await self._run("parts/find", names=names, cached=cached, check_packs=check_packs)
        return PartRecord(**found) if found else None

    async def keep(self, names: Collection[str]) -> dict[str, str]:
        """The object of each of these that is stored."""
        found: dict[str, str] = {}
        for some in _batches(names):
            found |= await self._run("parts/keep", names=some)
        return found

    async def locate(self, chunks: Sequence[str]) -> list[ChunkPlace | None]:
        found = [each for some in _batches(chunks) for each in await self._run("parts/locate", chunks=some)]
        return [ChunkPlace(*each) if each else None for each in found]

    async def begin(self, name: str) -> str:
        """Return the key for a new object."""
        new = await new_object(self._connection, f"parts/{name}")
        await self._run("uploads/begin", object=new, complete_within=ms(COMPLETE_WITHIN))
        return new

    async def complete(self, part: NewPart, key: str, size: int, generation: int | None = None) -> bool:
        """False if the part is not stored with this object.

        Then another came first, its key is retired, or one of its packs has been collected.
        """
        stored = {"object": key, "size": str(size), "generation": generation}
        return bool(await self._run("parts/complete", **vars(part), **stored))

    async def report_damage(self, name: str, key: str, *, missing: bool = False) -> None:
        """A new copy of that part or pack may take its place, and no new file will rely on the pack."""
        await self._run("parts/report_damage", name=name, object=key, missing=missing)

    async def report_found(self, name: str, key: str) -> None:
        """Takes back a report that it is `missing`."""
        await self._run("parts/report_found", name=name, object=key)

    async def read_order(self, name: str) -> list[int]:
        """The numbers of the chunks that guests have read, in the order in which they first did."""
        return list(map(int, (await self._call("HGET", key("part", name), "order") or "").split()))

    async def set_read_order(self, name: str, numbers: Sequence[int]) -> None:
        await self._run("parts/set_read_order", name=name, order=" ".join(map(str, numbers)))

    async def status_of(self, name: str, copy: str) -> ObjectStatus:
        """What the object `copy` of that part is to the ledger."""
        return await object_status(self._connection, key("part", name), copy)

    async def replace(self, name: str, old: str, new: str, replicas: int | None) -> list[str]:
        """Point a part at another copy, and return those of the two objects that are now garbage."""
        run = self._connection.run_replicated
        return list(await run(replicas, "parts/replace", name=name, old=old, object=new))

    async def needed(self, names: Collection[str]) -> set[str]:
        """Those that a snapshot lists, and the shared and cached ones. This alone keeps none longer."""
        return {each for some in _batches(names) for each in await self._run("parts/read_needed", names=some)}


def _batches(names: Collection[str]) -> Iterator[list[str]]:
    listed = list(names)
    return (listed[start : start + _AT_ONCE] for start in range(0, len(listed), _AT_ONCE))
