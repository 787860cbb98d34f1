"""From a template's name to the version that a job keeps."""

import difflib
import re
from typing import NamedTuple

from sandfleet.errors import InvalidRequest
from sandfleet.models.templates import TEMPLATE_NAME
from sandfleet_store.ledger.storage.templates import VersionRecord
from sandfleet_templates import stock

from ..api.services import Services

_NAMES_SHOWN = 20


class PinnedTemplate(NamedTuple):
    ref: str
    version: VersionRecord | None = None  # a stock template has none


async def pin(context: Services, tenant: str, ref: str) -> PinnedTemplate:
    name, pinned, number = ref.partition("@")
    templates, known = context.ledger.templates, re.fullmatch(TEMPLATE_NAME[:-1] + "(@[1-9][0-9]{0,8})?", ref)
    if name in stock.STOCK:
        return PinnedTemplate("{}@{}".format(*stock.resolve(ref)))
    if known and (version := await templates.find(tenant, name, int(number) if pinned else None)):
        return PinnedTemplate(version.ref, version)
    names = [*stock.STOCK, *await templates.names(tenant)]
    if name in names:
        raise InvalidRequest(
            f"The template {name!r} has no version {number!r}. See `sandfleet template history`."
        )
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    shown = ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)
    raise InvalidRequest(f"There is no template {name!r}.{hint} The templates are: {shown}.")
