"""Adds to snapshots and template versions what each takes in the object store."""

from typing import Annotated

from fastapi import Depends

from sandfleet_store.ledger.storage.costs import CostReader

from .middleware.calls import take_turn
from .services import Shared


async def _costs(services: Shared) -> CostReader:
    return CostReader(services.ledger.connection, take_turn)


Costs = Annotated[CostReader, Depends(_costs)]
