"""The second step of admission: from a template's name to the version that a job keeps."""

import difflib
import re
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.grading import GraderSpec
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.machine import MachineSpec
from sandfleet.models.templates import TEMPLATE_NAME, BuildSpec
from sandfleet_store.ledger import Ledger
from sandfleet_templates import stock

from ..image_aliases import AliasCatalog
from ..stock_names import is_stock

M = TypeVar("M", bound=BaseModel)

_NAMES_SHOWN = 20


def sized_for(stack: dict[str, Any], asked: M) -> M:
    """With the size of a template's Compose stack, where it gives none."""
    names = {"cpus", "memory", "disk"} & stack.keys() - asked.model_fields_set
    return asked.model_copy(update={name: stack[name] for name in names}) if names else asked


class PinnedSpec(NamedTuple):
    spec: MachineSpec  # a build's, with its bases pinned
    template: str  # NAME@VERSION; for a build, the name of the one that it makes
    versions: dict[str, str]  # the ids of the tenant's own versions that it uses, by NAME@VERSION


class TemplatePins:
    """For one request, whose jobs all get the same version of a template."""

    def __init__(self, ledger: Ledger, tenant: str) -> None:
        self._templates, self._tags, self._tenant = ledger.templates, ledger.tags, tenant
        self._aliases = AliasCatalog(ledger, tenant)
        self._pinned: dict[str, str] = {}
        self._ids: dict[str, str] = {}  # a stock template has none
        self._stacks: dict[str, dict[str, Any]] = {}

    async def pin(self, spec: MachineSpec) -> PinnedSpec:
        template, used = spec.template, []
        if isinstance(spec, BuildSpec):
            bases = {name: await self._pin_base(ref) for name, ref in spec.bases.items()}
            spec, used = spec.model_copy(update={"bases": bases}), list(bases.values())
        elif spec.from_ is None and not (isinstance(spec, GraderSpec) and spec.sees != "artifacts"):
            # The others have inherited a pinned one.
            used = [template := await self._pin(await self._untagged(template))]
            spec = sized_for(stack := self._stacks.get(template, {}), spec)
            if stack and isinstance(spec, JobSpec) and spec.service not in (None, *stack["services"]):
                names = ", ".join(stack["services"])
                raise InvalidRequest(
                    f"{template} has no service {spec.service!r}. Its services are: {names}."
                )
        return PinnedSpec(spec, template, {ref: self._ids[ref] for ref in used if ref in self._ids})

    async def _pin_base(self, ref: str) -> str:
        """A name in a Dockerfile is an image's, so its alias comes before a template of that name."""
        alias = await self._aliases.find(ref)
        return await self._pin(alias.require() if alias else ref)

    async def _untagged(self, ref: str) -> str:
        """Not for a name in a Dockerfile, where a tag is an image's."""
        name, _, tag = ref.partition(":")
        if ref in self._pinned or not (tag and re.fullmatch(TEMPLATE_NAME, name)):
            return ref
        if found := await self._tags.find(self._tenant, name, tag):
            self._pinned[ref] = await self._pin(f"{name}@{found.version}")
        elif await self._templates.numbers(self._tenant, name):
            raise InvalidRequest(f"The template {name!r} has no tag {tag!r}. See `sandfleet template tags`.")
        return ref

    async def _pin(self, ref: str) -> str:
        if ref not in self._pinned:
            self._pinned[ref] = await self._look_up(ref)
        return self._pinned[ref]

    async def _look_up(self, ref: str) -> str:
        name, _, number = ref.partition("@")
        if await is_stock(self._templates, self._tenant, name):
            return stock.pinned(ref)
        valid = re.fullmatch(TEMPLATE_NAME[:-1] + "(@[1-9][0-9]{0,8})?", ref)
        if valid and (
            found := await self._templates.find(self._tenant, name, int(number) if number else None)
        ):
            self._ids[found.ref], self._stacks[found.ref] = found.id, found.stack
            return found.ref
        names = [*stock.STOCK, *await self._templates.names(self._tenant)]
        if name in names:
            raise InvalidRequest(
                f"The template {name!r} has no version {number!r}. See `sandfleet template history`."
            )
        nearest = difflib.get_close_matches(name.lower(), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        shown = ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)
        text = f"There is no template {name!r}.{hint} The templates are: {shown}."
        raise InvalidRequest(text).with_subcode("no_template")
