"""The layers that a tenant's earlier builds made, by the key of their RUN step."""

from functools import partial

from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.storage.templates import StepLayer, Templates
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings

from ...parts.part import Part, PartDamaged
from ...parts.pins import Pins
from ...parts.store import PartStore

_WHAT = "the build's cache"


class LayerCache:
    def __init__(self, tenant: str, ledger: Templates, store: PartStore, settings: Settings) -> None:
        self._tenant, self._ledger, self._store = tenant, ledger, store
        self._keep, self._capacity = settings.keep_uploads, settings.build_cache * MIB

    async def fetch(self, key: str, pins: Pins) -> Part | None:
        if not (found := await retry_while_unavailable(_WHAT, lambda: self._ledger.step(self._tenant, key))):
            return None
        part = Part(sha256=found.sha256, size=found.size)
        try:
            await retry_while_unavailable(_WHAT, partial(self._store.fetch, pins, "layer", part))
        except PartDamaged:  # or collected
            return None
        return part

    async def add(self, key: str, pins: Pins, part: Part) -> bool:
        """False if the tenant has used up its share."""
        charge = partial(self._ledger.charge, self._tenant, part.size, self._keep)
        if await retry_while_unavailable(_WHAT, charge) > self._capacity:
            return False
        upload = partial(self._store.upload, pins, "layer", part, cached=True)
        layer = StepLayer(part.sha256, part.size, await retry_while_unavailable("storing a layer", upload))
        remember = partial(self._ledger.keep_step, self._tenant, key, layer, self._keep)
        await retry_while_unavailable(_WHAT, remember)
        return True
