"""Image aliases. An image's name has slashes, so it is never part of a route's path."""

from typing import Annotated

from fastapi import APIRouter, Query

from sandfleet.models.templates import LONGEST_IMAGE, AliasList, AliasRequest, ImageAlias

from ...image_aliases import AliasCatalog
from ..auth import Member, TemplateKeeper
from ..paging import page_of
from ..services import Shared

router = APIRouter(tags=["templates"], prefix="/aliases")

Image = Annotated[str, Query(max_length=LONGEST_IMAGE, description="An image's name, in any spelling")]


@router.get("")
async def list_aliases(
    caller: Member,
    services: Shared,
    image: Annotated[str | None, Query(description="Only the alias that applies to this name")] = None,
    cursor: Annotated[str, Query(max_length=LONGEST_IMAGE, description="The `next` of the page before")] = "",
) -> AliasList:
    """By image. Read on while `next` is set."""
    catalog = AliasCatalog(services.ledger, caller.tenant)
    if image is not None:
        alias = await catalog.find(image)
        return AliasList(aliases=[alias] if alias else [])
    names = [name for name in await services.ledger.aliases.images(caller.tenant) if name > cursor]
    aliases, last = await page_of(names, catalog.report)
    return AliasList(aliases=aliases, next=last)


@router.put("")
async def set_alias(request: AliasRequest, caller: TemplateKeeper, services: Shared) -> ImageAlias:
    """Have builds use a template wherever they name this image. This replaces the image's earlier alias."""
    catalog = AliasCatalog(services.ledger, caller.tenant)
    return await catalog.put(request.image, request.template, caller.name)


@router.delete("")
async def remove_alias(image: Image, caller: TemplateKeeper, services: Shared) -> ImageAlias:
    """The template stays, and the image is pulled again where it is named."""
    return await AliasCatalog(services.ledger, caller.tenant).remove(image, caller.name)
