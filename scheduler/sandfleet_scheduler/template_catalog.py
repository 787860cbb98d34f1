"""A tenant's templates, beside the stock ones."""

from typing import TypeVar

from sandfleet.errors import Conflict, Forbidden, NotFound, QuotaExceeded
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import TemplateDetails, TemplateVersion, Warmth
from sandfleet_store.ledger.accounts.tenants import DEFAULT, Tenant
from sandfleet_store.ledger.storage.costs import CostReader
from sandfleet_store.ledger.storage.templates import Templates, VersionRecord
from sandfleet_store.policy import violation
from sandfleet_templates import stock

from .admission.pin import sized_for
from .admission.policy import refuse_violation
from .stock_names import check_not_stock, is_stock

V = TypeVar("V", bound=TemplateVersion)


class TemplateCatalog:
    def __init__(self, templates: Templates, costs: CostReader, tenant: str) -> None:
        self._templates, self._costs, self._tenant = templates, costs, tenant

    async def numbers(self, name: str) -> list[int]:
        """Of its versions, newest first."""
        if await self._is_stock(name):
            return stock.versions(name)
        if not (numbers := await self._templates.numbers(self._tenant, name)):
            raise NotFound(f"tenant {self._tenant} has no template {name}")
        return numbers

    async def version(self, name: str, number: int | None = None) -> VersionRecord:
        """Of one of the tenant's own. By default the current one."""
        if found := await self._templates.find(self._tenant, name, number):
            return found
        await self.numbers(name)
        raise NotFound(f"the template {name} has no version {number}")

    async def report(self, name: str, number: int | None = None) -> TemplateVersion | None:
        if await self._is_stock(name):
            return await self.details(name, number)
        found = await self._templates.find(self._tenant, name, number)
        return await self.describe(found) if found else None

    async def describe(self, version: VersionRecord) -> TemplateVersion:
        return version.report(await self._costs.of(version.id))

    async def details(self, name: str, number: int | None = None) -> TemplateDetails:
        if not await self._is_stock(name):
            version = await self.version(name, number)
            return await self._templates.details(version, await self._costs.of(version.id))
        _, number = stock.resolve(f"{name}@{number}" if number else name)
        return TemplateDetails(name=name, version=number, current=number == stock.STOCK[name], stock=True)

    async def with_warmth(self, *versions: V) -> list[V]:
        """Only a template's current version is kept warm."""
        warm = await self._templates.warm()
        found = [(each, warm.get((self._warm_owner(each.name, each.stock), each.name))) for each in versions]
        return [
            each.model_copy(update={"warm": its.count}) if its and each.current else each
            for each, its in found
        ]

    async def _is_stock(self, name: str) -> bool:
        return await is_stock(self._templates, self._tenant, name)

    def _warm_owner(self, name: str, of_stock: bool) -> str:
        """Whose setting keeps a template warm for this tenant. Empty for the operator's."""
        shared = of_stock and (self._tenant == DEFAULT or name not in stock.STARTUPS)
        return "" if shared else self._tenant

    async def keep_warm(self, name: str, warmth: Warmth, tenant: Tenant, *, is_operator: bool) -> Warmth:
        if not await self._is_stock(name):
            warmth = sized_for((await self.version(name)).stack, warmth)
        most = None
        if owner := self._warm_owner(name, await self._is_stock(name)):
            like, most = MachineSpec(**warmth.model_dump(exclude={"count"})), tenant.rules.max_warm_shapes
            refuse_violation(tenant, violation(tenant.rules.policy, like, name) if warmth.count else None)
        elif not is_operator:
            raise Forbidden(f"all tenants share the warm VMs of {name}, so only an operator can set them")
        if not await self._templates.keep_warm(owner, name, warmth, most):
            raise QuotaExceeded(
                f"tenant {owner} keeps as many templates warm as its `max_warm_shapes` of {most} allows; "
                "run `sandfleet template warm NAME 0` for another, or ask the operator to raise it"
            )
        return warmth

    async def roll_back(self, name: str, number: int | None, actor: str) -> TemplateVersion:
        await check_not_stock(self._templates, self._tenant, name)
        current = (await self.version(name)).version
        earlier = (each for each in await self.numbers(name) if each < current)
        if (number := number or next(earlier, None)) is None:
            raise Conflict(f"the template {name} has no version before {current}")
        chosen = await self.version(name, number)
        if not await self._templates.choose(self._tenant, chosen, actor):
            raise NotFound(f"{chosen.ref} has just been removed")
        current_now = (await self.describe(chosen)).model_copy(update={"current": True})
        return (await self.with_warmth(current_now))[0]

    async def remove(self, name: str, number: int | None, actor: str) -> None:
        if not await self._templates.remove(self._tenant, name, number, actor):
            raise Conflict(f"{name}@{number} is the current version; roll back first, or remove the template")
