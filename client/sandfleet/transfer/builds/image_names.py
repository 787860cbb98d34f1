"""What a name in a Dockerfile stands for: an alias's template, else a template, else an image to pull."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from ...errors import InvalidRequest, NotFound
from ...models.templates import ImageAlias, TemplateVersion


class TemplateNames(Protocol):
    async def templates(self) -> list[TemplateVersion]: ...
    async def template(self, ref: str) -> TemplateVersion: ...
    async def template_aliases(self, image: str | None = None) -> list[ImageAlias]: ...


async def to_pull(fleet: TemplateNames, names: Iterable[str]) -> list[str]:
    """The server resolves the other names, when it admits the build."""
    templates = {each.name for each in await fleet.templates()}
    images = [name for name in names if re.sub(r"@\d+$", "", name) not in templates]
    return [name for name in images if not await fleet.template_aliases(name)]


async def template_onbuild(fleet: TemplateNames, name: str) -> list[str]:
    """The ONBUILD instructions of the template that a name stands for."""
    with suppress(InvalidRequest, NotFound):  # the server says what is wrong with the name
        aliases = await fleet.template_aliases(name)
        return list(
            (await fleet.template(aliases[0].require() if aliases else name)).config.get("onbuild", ())
        )
    return []


async def as_template(fleet: TemplateNames, base: str) -> str:
    """A `base` is always a template. If an alias would take its name, it gets a version, as no image has."""
    if not await fleet.template_aliases(base):
        return base
    found = await fleet.template(base)
    return f"{found.name}@{found.version}"
