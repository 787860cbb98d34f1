"""Which names stand for stock templates."""

from sandfleet.errors import Forbidden
from sandfleet.models.dockerfile.plan import SCRATCH
from sandfleet_store.ledger.storage.templates import ONCE_FREE, Templates
from sandfleet_templates import stock


async def is_stock(templates: Templates, tenant: str, name: str) -> bool:
    """A tenant's template from before a stock one took its name keeps that name, until it is removed."""
    return name in stock.STOCK and not (name in ONCE_FREE and await templates.numbers(tenant, name))


async def check_not_stock(templates: Templates, tenant: str, name: str) -> None:
    if name == SCRATCH or await is_stock(templates, tenant, name):
        raise Forbidden(f"{name} is a stock template, which nobody can change; choose another name")
