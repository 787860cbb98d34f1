"""A tenant's image aliases: which template stands in for the name of a container image."""

import re
from contextlib import suppress

from sandfleet.errors import InvalidRequest, NotFound, TooLarge
from sandfleet.models.dockerfile.plan import SCRATCH
from sandfleet.models.templates import LONGEST_IMAGE, ImageAlias
from sandfleet_store.ledger import Ledger
from sandfleet_templates import stock

from .stock_names import is_stock

MAX_ALIASES = 10_000
_REFERENCE = re.compile(r"([^@]+?)(?::(\w[\w.-]{0,127}))?(?:@(sha\d+:[0-9a-f]{64,128}))?", re.ASCII)
_REGISTRY = re.compile(r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]+)?")
_PATH = re.compile(r"[a-z0-9]+(?:(?:[./]|__?|-+)[a-z0-9]+)*")


def normalized(image: str) -> str | None:
    """The shortest spelling with a tag or a digest that Docker takes for the same image, if it names one."""
    from docker_image.reference import Reference  # slow to load, and most fleets have no aliases

    if len(image) > LONGEST_IMAGE or not (parts := _REFERENCE.fullmatch(image)):
        return None
    name, tag, digest = parts.groups()
    registry, path = place = Reference.split_docker_domain(name)
    if not (_REGISTRY.fullmatch(registry) and _PATH.fullmatch(path)):
        return None
    spellings = path.rpartition("/")[2], path, f"{registry}/{path}"
    shortest = next(each for each in spellings if Reference.split_docker_domain(each) == place)
    whole = f"{shortest}@{digest}" if digest else f"{shortest}:{tag or 'latest'}"
    return whole if len(whole) <= LONGEST_IMAGE else None


def _checked(image: str) -> str:
    if name := normalized(image):
        return name
    raise InvalidRequest(f"{image!r:.200} is not the name of an image, such as python:3.12")


class AliasCatalog:
    def __init__(self, ledger: Ledger, tenant: str) -> None:
        self._aliases, self._templates, self._tenant = ledger.aliases, ledger.templates, tenant

    async def find(self, image: str) -> ImageAlias | None:
        """The alias that applies to an image's name, however that is spelled."""
        if image == SCRATCH or not await self._aliases.exist(self._tenant) or not (name := normalized(image)):
            return None
        return await self.report(name)

    async def report(self, name: str) -> ImageAlias | None:
        template = await self._aliases.find(self._tenant, name)
        return await self._resolve(name, template) if template else None

    async def put(self, image: str, template: str, actor: str) -> ImageAlias:
        if (name := _checked(image)) == f"{SCRATCH}:latest":
            raise InvalidRequest(f"{SCRATCH} always means an empty image, so it cannot have an alias")
        if not (alias := await self._resolve(name, template)).resolved:
            raise NotFound(
                f"tenant {self._tenant} has no template {template}; `sandfleet template list` shows them"
            )
        if not await self._aliases.put(self._tenant, name, template, actor, MAX_ALIASES):
            raise TooLarge(
                f"tenant {self._tenant} has {MAX_ALIASES:,} image aliases, which is the limit; "
                "remove some with `sandfleet template unalias`"
            )
        return alias

    async def remove(self, image: str, actor: str) -> ImageAlias:
        if not (alias := await self.report(name := _checked(image))):
            raise NotFound(f"the image {name} has no alias; `sandfleet template aliases` lists them")
        await self._aliases.remove(self._tenant, name, actor)
        return alias

    async def _resolve(self, image: str, template: str) -> ImageAlias:
        name, _, number = template.partition("@")
        resolved = None
        if await is_stock(self._templates, self._tenant, name):
            with suppress(InvalidRequest):
                resolved = stock.pinned(template)
        elif found := await self._templates.find(self._tenant, name, int(number) if number else None):
            resolved = found.ref
        return ImageAlias(image=image, template=template, resolved=resolved)
