"""`key rotate`: add a key to the keyring, and encrypt all that is stored again with it.

Each part is copied to a new object, which takes the old one's place in one step of the ledger. So a reader,
the collector and an interruption all meet either the old object or the new one, whole.
"""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from sandfleet.errors import HostError, NotFound

from ..backends import Backends
from ..chunks import pack
from ..ledger import Ledger
from ..ledger.storage.parts import part_in
from ..objects import Corrupt, ObjectStore
from ..runtime.aio import for_each_concurrently
from . import cipher
from .keys import Keyring

OVERLAP = 7 * 86400.0
_AT_ONCE = 4
_PAGE = 500


@dataclass
class RotationReport:
    overlap_ends: datetime  # until when webhooks are signed with the old secrets too
    secrets: int = 0
    parts: int = 0
    in_backups: int = 0  # old objects that stay for as long as a backup is kept
    damaged: list[str] = field(default_factory=list)  # the objects that could not be read, with the cause


async def rotate(
    backends: Backends, overlap: float = OVERLAP, progress: Callable[[RotationReport], None] = lambda _: None
) -> RotationReport:
    """After an interruption, the next call goes on with the same key."""
    rotation = await backends.keys.rotate(overlap)
    done = RotationReport(max(rotation.overlaps.values()))
    for tenant in await backends.ledger.tenants.all():
        done.secrets += await backends.vault.reseal(tenant.name)
        await backends.ledger.audit.note(
            tenant.name, "key.rotated", tenant.name, "operator", overlap_ends=done.overlap_ends.isoformat()
        )
    keyring, replicas = await backends.keys.load(), backends.settings.replicas
    await _PartReencrypter(backends.ledger, backends.store, replicas, keyring, done, progress).reencrypt_all()
    await backends.keys.finish(rotation)
    return done


@dataclass
class _PartReencrypter:
    _ledger: Ledger
    _store: ObjectStore
    _replicas: int | None
    _keyring: Keyring
    _done: RotationReport
    _progress: Callable[[RotationReport], None]

    async def reencrypt_all(self) -> None:
        """The ledger takes no more parts under an older key, so one pass meets all that matter."""
        page = []
        async with aclosing(self._store.list("parts/")) as objects:
            async for found in objects:
                page.append(found.key)
                if len(page) == _PAGE:
                    await for_each_concurrently(_AT_ONCE, self._reencrypt, page)
                    page = []
        await for_each_concurrently(_AT_ONCE, self._reencrypt, page)

    async def _reencrypt(self, name: str) -> None:
        part = part_in(name)
        try:
            if (header := await self._header(name)).generation >= self._keyring.newest:
                return
            status = await self._ledger.parts.status_of(part, name)
            if status == "current":
                for unused in await self._replace(part, name, header):
                    await self._delete(unused)
                self._done.parts += 1
                self._progress(self._done)
            elif status == "garbage":
                await self._delete(name)
            else:  # it may be all that is left of a snapshot, if Redis is not the one of this store
                await self._header(name)  # the collector may just have deleted it
                raise ValueError("the ledger has no record of it")
        except NotFound:
            pass  # collected meanwhile
        except (ValueError, Corrupt) as error:
            self._done.damaged.append(f"{self._store.uri(name)}: {error}")

    async def _header(self, name: str) -> cipher.Header:
        return cipher.read_header(await self._store.read_range(name, 0, cipher.HEADER_SIZE))

    async def _replace(self, part: str, old: str, header: cipher.Header) -> list[str]:
        """Return the objects that are no longer needed."""
        encrypt_again = pack.encrypt_again if header.magic == pack.MAGIC else cipher.encrypt_again
        with tempfile.TemporaryDirectory(prefix="sandfleet-rotation-") as folder:
            source, target = Path(folder, "old"), Path(folder, "new")
            try:
                with open(source, "xb") as file:
                    async with aclosing(self._store.read(old)) as chunks:
                        async for chunk in chunks:
                            await asyncio.to_thread(file.write, chunk)
                await asyncio.to_thread(encrypt_again, source, target, self._keyring, part)
            except OSError as error:
                raise HostError(
                    f"cannot copy a part in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room, and run this again"
                ) from None
            new = await self._ledger.parts.begin(part)
            await self._store.put_file(new, target)
        # The old object goes at once, so a failover must not bring its name back.
        return await self._ledger.parts.replace(part, old, new, self._replicas)

    async def _delete(self, name: str) -> None:
        if await self._ledger.backups.defer(name):
            self._done.in_backups += 1
            return
        await self._store.delete(name)
        await self._ledger.uploads.deleted(name)
