"""Makes an attempt's snapshots durable: uploads their parts, then records them in the ledger."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from sandfleet.errors import SandfleetError
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.ledger.storage.snapshots import Snapshots
from sandfleet_store.runtime.retries import RetryBackoff

from ..parts.part import Part, PartDamaged
from ..snapshots.local import LocalSnapshot
from ..snapshots.store import SnapshotStore, StoredSnapshot
from ..vm.driver import VmFault
from .stats import AttemptStats

log = structlog.get_logger()


@dataclass
class SnapshotPublisher:
    """A snapshot may be the only copy of somebody's work, so this retries through a full disk too."""

    _claim: Claim[Any]
    _stats: AttemptStats
    _store: SnapshotStore
    _ledger: Snapshots
    failure: str | None = None  # why the latest upload failed

    async def publish(self, snapshot: LocalSnapshot) -> str:
        """Return its id."""

        async def upload() -> StoredSnapshot:
            try:
                stored = await self._store.upload(snapshot)
            except (SandfleetError, VmFault) as error:
                self.failure = str(error)
                raise
            self.failure = None
            return stored

        name = await self._publish(upload)
        log.info("snapshot stored", snapshot=name, paused=round(snapshot.paused, 4))
        return name

    async def publish_image(self, part: Part, path: Path) -> None:
        """A template's version is a snapshot whose one part is its image."""

        async def upload() -> StoredSnapshot:
            name = await self._store.parts.upload_file(self._claim.tenant, "image", part, path)
            return StoredSnapshot(part.sha256, [name])

        await self._publish(upload)

    async def _publish(self, upload: Callable[[], Awaitable[StoredSnapshot]]) -> str:
        job, token = self._claim.job, self._claim.token
        name, backoff = self._ledger.new_id(), RetryBackoff("storing a snapshot")
        with self._stats.phase("upload"):
            while True:
                try:
                    stored = await upload()
                    log.debug("snapshot uploaded", snapshot=name)
                    reply = await self._ledger.publish(job, token, name, stored.manifest, stored.parts)
                    if reply != "missing":
                        return name
                except PartDamaged:
                    raise
                except (SandfleetError, VmFault) as error:
                    await backoff.wait(error)
