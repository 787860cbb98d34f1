"""Checks single objects, and the parts that consist of them."""

import hashlib
import io
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Literal, NamedTuple

from sandfleet.errors import NotFound

from ..backends import Backends
from ..chunks import pack
from ..chunks.chunk_list import ChunkList
from ..ledger.backups.inventory import StoredPart
from ..objects import Corrupt
from ..runtime.aio import for_each_concurrently, in_bulk_thread
from ..secrets import cipher
from ..secrets.keys import Keyring

_PACKS_AT_ONCE = 4
_IN_MEMORY = 20 << 20


class Fault(NamedTuple):
    state: Literal["missing", "damaged"]
    object: str  # its key, or the record that the ledger lacks
    cause: str = ""
    slots: frozenset[int] | None = None  # of a pack whose other slots are sound


async def fault_of(key: str, read: Awaitable[object]) -> list[Fault]:
    """An outage is no fault of the object, and is raised."""
    try:
        await read
    except NotFound:
        return [Fault("missing", key)]
    except (Corrupt, ValueError, LookupError, TypeError) as error:
        return [Fault("damaged", key, str(error).partition("\n")[0][:300])]
    return []


class ObjectChecker:
    """With `quick`, it reads only the objects whose size is not the expected one."""

    def __init__(self, backends: Backends, *, quick: bool) -> None:
        self._store, self._inventory, self._keys = backends.store, backends.ledger.inventory, backends.keys
        self._catalog, self._uploads, self._quick = backends.ledger.parts, backends.ledger.uploads, quick
        self._keyring = Keyring(())
        self._known: dict[str, list[Fault]] = {}  # by the object of a part, which never changes
        self._sound: set[str] = set()  # parts, with their packs
        self._marks: dict[str, Callable[[], Awaitable[None]]] = {}  # by object
        self.objects = self.bytes = 0
        self.has_found_any = False  # of the objects that the ledger names, whose keys no other store has

    async def mark(self) -> None:
        """Tell the ledger which copies nothing new may rely on, and which it may again."""
        for mark in self._marks.values():
            await mark()

    async def upload(self, tenant: str, sha256: str) -> list[Fault]:
        if not (found := await self._inventory.upload(tenant, sha256)):
            return []
        if faults := await self.plain(found.object, found.size, sha256):
            self._marks[found.object] = partial(self._uploads.report_damage, tenant, sha256, found.object)
        elif found.is_marked and not self._quick:
            self._marks[found.object] = partial(self._uploads.report_found, tenant, sha256, found.object)
        return faults

    async def plain(self, key: str, size: int, sha256: str | None = None) -> list[Fault]:
        """Without a hash it may be longer, as a log is whose attempt has gone on."""

        async def read() -> None:
            digest, found = hashlib.sha256(), 0

            def take(chunk: bytes) -> None:
                nonlocal found
                digest.update(chunk)
                found += len(chunk)

            await self._read(key, take)
            if found < size:
                raise ValueError(f"it has {found} of its {size} bytes")
            if sha256 and digest.hexdigest() != sha256:
                raise ValueError("its bytes do not match its hash")

        return await self._check(key, size, read)

    async def parts(self, names: Iterable[str]) -> list[Fault]:
        return [fault for name in names if name not in self._sound for fault in await self._part(name)]

    async def _part(self, name: str) -> list[Fault]:
        if not (part := await self._inventory.part(name)):
            return [Fault("missing", f"the record of part {name}")]
        faults, by_pack = list(await self._object(name, part)), {}

        async def check(pack_name: str) -> None:
            if found := await self._part(pack_name):
                by_pack[pack_name] = found[0]

        await for_each_concurrently(_PACKS_AT_ONCE, check, set(part.packs) - self._sound)
        if not faults and any(fault.slots for fault in by_pack.values()):
            faults = await fault_of(part.object, self._drop_unused(name, part, by_pack))
        if not (faults := faults + sorted(by_pack.values())):
            self._sound.add(name)
        return faults

    async def _drop_unused(self, name: str, part: StoredPart, by_pack: dict[str, Fault]) -> None:
        """Damage to a chunk of a pack does not harm a part that needs only its other chunks."""
        stored = io.BytesIO(await self._store.get_bytes(part.object))
        chunks = ChunkList(b"".join(iter(cipher.Decrypting(stored, await self._keys.load(), name).read, b"")))
        used = {(chunk.pack.name, chunk.slot) for chunk in map(chunks.__getitem__, range(len(chunks)))}
        for pack_name, fault in list(by_pack.items()):
            if fault.slots and not any((pack_name, slot) in used for slot in fault.slots):
                del by_pack[pack_name]

    async def _object(self, name: str, part: StoredPart) -> list[Fault]:
        if (key := part.object) not in self._known:
            slots: set[int] = set()
            faults = await self._check(key, part.size, partial(self._decrypt, name, key, slots))
            self._known[key] = [fault._replace(slots=frozenset(slots) or None) for fault in faults]
            if faults:
                missing = faults[0].state == "missing"
                self._marks[key] = partial(self._catalog.report_damage, name, key, missing=missing)
            elif part.is_marked:
                self._marks[key] = partial(self._catalog.report_found, name, key)
        return self._known[key]

    async def _decrypt(self, name: str, key: str, bad_slots: set[int]) -> None:
        """The encryption covers every byte, and the name. What 0.1.0 stored may be too large to hold."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as stored:
            await self._read(key, stored.write)
            stored.seek(0)
            header = cipher.read_header(stored.read(cipher.HEADER_SIZE))
            if header.generation > self._keyring.newest:
                self._keyring = await self._keys.load()
            stored.seek(0)
            if header.magic == pack.MAGIC:
                bad_slots.update(await in_bulk_thread(_bad_slots, stored.read(), self._keyring, name))
            else:
                await in_bulk_thread(deque, iter(cipher.Decrypting(stored, self._keyring, name).read, b""), 0)
        if bad_slots:
            raise ValueError(f"{len(bad_slots)} of its chunks cannot be decrypted")

    async def _check(self, key: str, size: int, read: Callable[[], Awaitable[None]]) -> list[Fault]:
        self.objects += 1
        found = await self._store.stat(key) if self._quick else None
        faults = [] if found and found.size == size else await fault_of(key, read())
        self.has_found_any |= not any(fault.state == "missing" for fault in faults)
        return faults

    async def _read(self, key: str, take: Callable[[bytes], object]) -> None:
        async with aclosing(self._store.read(key)) as chunks:
            async for chunk in chunks:
                take(chunk)
                self.bytes += len(chunk)


def _bad_slots(stored: bytes, keyring: Keyring, name: str) -> list[int]:
    head, bad = pack.PackHead(stored, keyring, name), []
    for slot in range(head.slots):
        try:
            head.decrypt(slot, memoryview(stored)[slice(*head.span(slot, slot))])
        except ValueError:
            bad.append(slot)
    return bad
