"""Templates, their versions and their builds."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response

from sandfleet.errors import NotFound
from sandfleet.models.results import JobStatus
from sandfleet.models.templates import (
    TAG_NAME,
    TEMPLATE_NAME,
    BuildRequest,
    Rollback,
    TagList,
    TagRequest,
    TemplateDetails,
    TemplateList,
    TemplateTag,
    TemplateVersion,
    Warmth,
)
from sandfleet_templates import stock

from ...stock_names import check_not_stock
from ...template_catalog import TemplateCatalog
from ..auth import Admin, Member, Submitter
from ..costs import Costs
from ..headers import RequestId, creates
from ..paging import Cursor, NameCursor, page_of
from ..services import Admission, Shared

router = APIRouter(tags=["templates"], prefix="/templates")

Name = Annotated[str, Path(pattern=TEMPLATE_NAME)]
Tag = Annotated[str, Path(pattern=TAG_NAME)]
Number = Annotated[int | None, Query(ge=1, lt=10**9)]


async def _catalog(caller: Member, services: Shared, costs: Costs) -> TemplateCatalog:
    return TemplateCatalog(services.ledger.templates, costs, caller.tenant)


Catalog = Annotated[TemplateCatalog, Depends(_catalog)]
_TAGS_IN_A_PAGE = 500


@router.get("")
async def list_templates(
    caller: Member, catalog: Catalog, services: Shared, cursor: NameCursor = ""
) -> TemplateList:
    """The stock ones, and the current version of each of the tenant's. Read on while `next` is set."""
    own = await services.ledger.templates.names(caller.tenant)
    first = [] if cursor else [name for name in stock.STOCK if name not in own]
    found, last = await page_of([*first, *(name for name in own if name > cursor)], catalog.report)
    return TemplateList(templates=await catalog.with_warmth(*found), next=last)


@router.get("/{template}")
async def get_template(template: Name, catalog: Catalog, version: Number = None) -> TemplateDetails:
    """The current version or the given one, with its recipe and packages."""
    return (await catalog.with_warmth(await catalog.details(template, version)))[0]


@router.get("/{template}/versions")
async def list_versions(template: Name, catalog: Catalog, cursor: Cursor = None) -> TemplateList:
    """Newest first. Read on while `next` is set."""
    older = [number for number in await catalog.numbers(template) if not cursor or number < int(cursor)]
    found, last = await page_of(older, partial(catalog.report, template))
    return TemplateList(templates=await catalog.with_warmth(*found), next=last)


@router.post("/{template}/builds", **creates(JobStatus, "The build that this repeats"))
async def build_template(
    template: Name,
    request: BuildRequest,
    caller: Submitter,
    admission: Admission,
    services: Shared,
    response: Response,
    sandfleet_request_id: RequestId = None,
) -> JobStatus:
    """Queue a build or an import, as a job. When that succeeds, its `built` is the new current version."""
    job, new = await admission.build(template, request, sandfleet_request_id, caller.maker)
    response.status_code = 201 if new else 200
    return await services.records.status(job)


@router.post("/{template}/rollback")
async def roll_back(
    template: Name, caller: Submitter, catalog: Catalog, services: Shared, request: Rollback | None = None
) -> TemplateVersion:
    """Make another version the current one. Name the version if you may repeat the request."""
    await services.ledger.templates.check_maker(caller.tenant, template, caller.maker)
    return await catalog.roll_back(template, request.version if request else None, caller.name)


@router.get("/{template}/tags")
async def list_tags(
    template: Name,
    caller: Member,
    catalog: Catalog,
    services: Shared,
    cursor: Annotated[str, Query(max_length=128, description="The `next` of the page before")] = "",
) -> TagList:
    """By name. Read on while `next` is set."""
    await catalog.numbers(template)
    rest = [each for each in await services.ledger.tags.of(caller.tenant, template) if each.tag > cursor]
    page = rest[:_TAGS_IN_A_PAGE]
    return TagList(tags=page, next=page[-1].tag if len(rest) > len(page) else None)


@router.put("/{template}/tags/{tag}")
async def set_tag(
    template: Name,
    tag: Tag,
    caller: Submitter,
    catalog: Catalog,
    services: Shared,
    request: TagRequest | None = None,
) -> TemplateTag:
    """Have `NAME:TAG` stand for a version. A tag that another version has moves."""
    await check_not_stock(services.ledger.templates, caller.tenant, template)
    await services.ledger.templates.check_maker(caller.tenant, template, caller.maker)
    chosen = await catalog.version(template, request.version if request else None)
    return await services.ledger.tags.put(caller.tenant, template, tag, chosen.version, caller.name)


@router.delete("/{template}/tags/{tag}")
async def remove_tag(template: Name, tag: Tag, caller: Submitter, services: Shared) -> TemplateTag:
    """Its version stays."""
    await services.ledger.templates.check_maker(caller.tenant, template, caller.maker)
    if not (found := await services.ledger.tags.find(caller.tenant, template, tag)):
        raise NotFound(f"there is no tag {template}:{tag}")
    await services.ledger.tags.remove(caller.tenant, template, tag, caller.name)
    return found


@router.put("/{template}/warm")
async def keep_warm(
    template: Name, request: Warmth, caller: Admin, catalog: Catalog, services: Shared
) -> Warmth:
    """Have every worker keep so many VMs of its current version ready."""
    tenant = await services.ledger.tenants.known(caller.tenant)
    return await catalog.keep_warm(template, request, tenant, is_operator=caller.is_operator)


@router.delete("/{template}")
async def remove_template(
    template: Name, caller: Submitter, catalog: Catalog, services: Shared, version: Number = None
) -> TemplateList:
    """All versions, or one that is not current. Work that is pinned to them is not harmed.

    The answer lists what was removed, as far as it fits in a page.
    """
    await check_not_stock(services.ledger.templates, caller.tenant, template)
    await services.ledger.templates.check_maker(caller.tenant, template, caller.maker)
    if version:
        removed = [await catalog.describe(await catalog.version(template, version))]
    else:
        removed, _ = await page_of(await catalog.numbers(template), partial(catalog.report, template))
    await catalog.remove(template, version, caller.name)
    return TemplateList(templates=removed)
