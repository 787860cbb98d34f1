"""The layers that a tenant's earlier builds made, by the key of their RUN step."""

from functools import partial

from sandfleet.models.units import MIB
from sandfleet_store.ledger.storage.templates import StepLayer, Templates
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings

from ...snapshots.errors import SnapshotDamaged
from ...snapshots.manifest import Part
from ...snapshots.part_cache import Pins
from ...snapshots.store import SnapshotStore

_WHAT = "the build's cache"


class LayerCache:
    def __init__(self, tenant: str, ledger: Templates, store: SnapshotStore, settings: Settings) -> None:
        self._tenant, self._ledger, self._store = tenant, ledger, store
        self._keep, self._capacity = settings.keep_uploads, settings.build_cache * MIB

    async def fetch(self, key: str, pins: Pins) -> Part | None:
        if not (found := await retry_while_unavailable(_WHAT, lambda: self._ledger.step(self._tenant, key))):
            return None
        part = Part(**found._asdict())
        try:
            await retry_while_unavailable(_WHAT, lambda: self._store.fetch_part(pins, "layer", part))
        except SnapshotDamaged:  # or collected
            return None
        return part

    async def add(self, key: str, pins: Pins, part: Part) -> bool:
        """False if the tenant has used up its share."""
        charge = partial(self._ledger.charge, self._tenant, part.size, self._keep)
        if await retry_while_unavailable(_WHAT, charge) > self._capacity:
            return False
        await retry_while_unavailable("storing a layer", lambda: self._store.upload_part(pins, "layer", part))
        remember = partial(self._ledger.keep_step, self._tenant, key, StepLayer(**dict(part)), self._keep)
        await retry_while_unavailable(_WHAT, remember)
        return True
