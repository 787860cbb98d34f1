"""A tenant's templates, beside the stock ones."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Path, Query, Response

from sandfleet.errors import Conflict, Forbidden, InvalidRequest, NotFound, QuotaExceeded
from sandfleet.models.dockerfile.plan import SCRATCH, parse
from sandfleet.models.network import Network
from sandfleet.models.policy import Policy
from sandfleet.models.results import JobStatus
from sandfleet.models.spec import MachineSpec
from sandfleet.models.templates import (
    TEMPLATE_NAME,
    BuildRequest,
    BuildSpec,
    Rollback,
    TemplateDetails,
    TemplateList,
    TemplateVersion,
    Warmth,
)
from sandfleet_store.ledger.accounts.tenants import DEFAULT
from sandfleet_store.ledger.storage.templates import VersionRecord
from sandfleet_store.policy import violation
from sandfleet_store.runtime.thread_time import measured
from sandfleet_templates import stock

from ...admission.policy import refuse_violation
from ...scheduling.wait_reasons import networkless
from ..auth import Admin, Member, Submitter
from ..paging import Cursor, NameCursor, page_of
from ..services import Services, Shared
from .jobs.submit import RequestId, admit

router = APIRouter(tags=["templates"], prefix="/templates")

Name = Annotated[str, Path(pattern=TEMPLATE_NAME)]
Number = Annotated[int | None, Query(ge=1, lt=10**9)]
V = TypeVar("V", bound=TemplateVersion)

_MOST_BASES = 32
_DEFAULTS = {"memory": 1024, "disk": 8192, "timeout": 3600.0}


def _stock(name: str) -> TemplateDetails:
    return TemplateDetails(name=name, version=stock.STOCK[name], stock=True)


def _warm_for(tenant: str, name: str) -> str:
    """Whose wish it is that keeps a template warm for this tenant. Empty for the operator's."""
    return "" if name in stock.STOCK and (tenant == DEFAULT or name not in stock.STARTUPS) else tenant


async def _with_warmth(context: Services, tenant: str, versions: Iterable[V]) -> list[V]:
    """Only a template's current version is kept warm."""
    wishes = await context.ledger.templates.warm()
    found = [(each, wishes.get((_warm_for(tenant, each.name), each.name))) for each in versions]
    return [
        each.model_copy(update={"warm": wish.count}) if wish and each.current else each
        for each, wish in found
    ]


def _check_own(name: str) -> None:
    if name in (*stock.STOCK, SCRATCH):
        raise Forbidden(f"{name} is a stock template, which nobody can change; choose another name")


async def _numbers(context: Services, tenant: str, name: str) -> list[int]:
    if not (numbers := await context.ledger.templates.numbers(tenant, name)):
        raise NotFound(f"tenant {tenant} has no template {name}")
    return numbers


async def _version(context: Services, tenant: str, name: str, number: int | None = None) -> VersionRecord:
    """By default the current one."""
    if found := await context.ledger.templates.find(tenant, name, number):
        return found
    await _numbers(context, tenant, name)
    raise NotFound(f"the template {name} has no version {number}")


async def _report(
    context: Services, tenant: str, name: str, number: int | None = None
) -> TemplateVersion | None:
    found = await context.ledger.templates.find(tenant, name, number)
    return found.report() if found else None


@router.get("")
async def list_templates(caller: Member, context: Shared, cursor: NameCursor = "") -> TemplateList:
    """The stock ones, and the current version of each of the tenant's. Read on while `next` is set."""
    names = [name for name in await context.ledger.templates.names(caller.tenant) if name > cursor]
    own, last = await page_of(names, partial(_report, context, caller.tenant))
    found = [*map(_stock, () if cursor else stock.STOCK), *own]
    return TemplateList(templates=await _with_warmth(context, caller.tenant, found), next=last)


@router.get("/{template}")
async def get_template(
    template: Name, caller: Member, context: Shared, version: Number = None
) -> TemplateDetails:
    """The current version or the given one, with its recipe and packages."""
    if template in stock.STOCK:
        stock.resolve(f"{template}@{version}" if version else template)
        found = _stock(template)
    else:
        found = await context.ledger.templates.details(
            await _version(context, caller.tenant, template, version)
        )
    return (await _with_warmth(context, caller.tenant, [found]))[0]


@router.get("/{template}/versions")
async def list_versions(
    template: Name, caller: Member, context: Shared, cursor: Cursor = None
) -> TemplateList:
    """Newest first. Read on while `next` is set."""
    last = None
    if template in stock.STOCK:
        found: list[TemplateVersion] = [_stock(template)]
    else:
        numbers = await _numbers(context, caller.tenant, template)
        older = [number for number in numbers if not cursor or number < int(cursor)]
        found, last = await page_of(older, partial(_report, context, caller.tenant, template))
    return TemplateList(templates=await _with_warmth(context, caller.tenant, found), next=last)


@router.post(
    "/{template}/builds",
    status_code=201,
    responses={200: {"model": JobStatus, "description": "The build that this repeats"}},
)
async def build_template(
    template: Name,
    request: BuildRequest,
    caller: Submitter,
    context: Shared,
    response: Response,
    sandfleet_request_id: RequestId = None,
) -> JobStatus:
    """Queue a build or an import, as a job. When that succeeds, its `built` is the new current version."""
    _check_own(template)
    recipe, policy = request.recipe, (await context.tenant(caller.tenant)).rules.policy
    plan = await asyncio.to_thread(measured(partial(parse, recipe.dockerfile, recipe.args, recipe.target)))
    if len(plan.outside) > _MOST_BASES:
        raise InvalidRequest(f"a Dockerfile may name {_MOST_BASES} templates and images")
    fields = {name: min(usual, getattr(policy, name) or usual) for name, usual in _DEFAULTS.items()}
    fields |= {name: value for name, value in request if value is not None}
    if request.network is None and any(step.name == "RUN" for step in plan.steps):
        fields["network"] = await _registries(context, policy)
    bases = {name: name for name in plan.outside if name not in recipe.images}
    own = {"command": f"sandfleet template build {template}", "template": template, "preemptible": False}
    accepted = await admit(
        context, caller, BuildSpec.parse({**fields, **own, "bases": bases}), sandfleet_request_id
    )
    if isinstance(accepted, str):
        response.status_code, accepted = 200, await context.records.get(caller.tenant, accepted)
    return await context.records.status(accepted)


async def _registries(context: Services, policy: Policy) -> Network:
    """A fleet whose workers can give no network can still build what needs none."""
    if networkless((await context.view()).hosts):
        return Network()
    return Network(packages=["pypi", "npm", "apt"] if policy.registries is None else policy.registries)


@router.post("/{template}/rollback")
async def roll_back(
    template: Name, caller: Submitter, context: Shared, request: Rollback | None = None
) -> TemplateVersion:
    """Make another version the current one. Name the version if you may repeat the request."""
    _check_own(template)
    current = await _version(context, caller.tenant, template)
    earlier = (
        number for number in await _numbers(context, caller.tenant, template) if number < current.version
    )
    if (number := (request and request.version) or next(earlier, None)) is None:
        raise Conflict(f"the template {template} has no version before {current.version}")
    chosen = await _version(context, caller.tenant, template, number)
    if not await context.ledger.templates.choose(caller.tenant, chosen, caller.name):
        raise NotFound(f"{chosen.ref} has just been removed")
    now_current = chosen.report().model_copy(update={"current": True})
    return (await _with_warmth(context, caller.tenant, [now_current]))[0]


@router.put("/{template}/warm")
async def keep_warm(template: Name, request: Warmth, caller: Admin, context: Shared) -> Warmth:
    """Have every worker keep so many VMs of its current version ready."""
    if template not in stock.STOCK:
        await _numbers(context, caller.tenant, template)
    if not (owner := _warm_for(caller.tenant, template)):
        if not caller.is_operator:
            raise Forbidden(f"all tenants share the warm VMs of {template}, so only an operator can set them")
        await context.ledger.templates.keep_warm(owner, template, request)
        return request
    tenant = await context.tenant(owner)
    like, most = MachineSpec(**request.model_dump(exclude={"count"})), tenant.rules.max_warm_shapes
    refuse_violation(tenant, violation(tenant.rules.policy, like, template) if request.count else None)
    if not await context.ledger.templates.keep_warm(owner, template, request, most):
        raise QuotaExceeded(
            f"tenant {owner} keeps as many templates warm as its `max_warm_shapes` of {most} allows; "
            "run `sandfleet template warm NAME 0` for another, or ask the operator to raise it"
        )
    return request


@router.delete("/{template}")
async def remove_template(
    template: Name, caller: Submitter, context: Shared, version: Number = None
) -> TemplateList:
    """All versions, or one that is not current. Work that is pinned to them is not harmed.

    The answer lists what was removed, as far as it fits in a page.
    """
    _check_own(template)
    if version:
        removed = [(await _version(context, caller.tenant, template, version)).report()]
    else:
        numbers = await _numbers(context, caller.tenant, template)
        removed, _ = await page_of(numbers, partial(_report, context, caller.tenant, template))
    if not await context.ledger.templates.remove(caller.tenant, template, version, caller.name):
        raise Conflict(
            f"{template}@{version} is the current version; roll back first, or remove the template"
        )
    return TemplateList(templates=removed)
