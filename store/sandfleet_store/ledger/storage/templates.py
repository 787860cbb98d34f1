"""Tenants' templates. A version is a hidden snapshot with one part, its image, and is collected like one."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from sandfleet.errors import Forbidden
from sandfleet.models.templates import TemplateDetails, TemplateVersion, Warmth

from ..connection import LedgerSection, datetime_of, key, ms
from .costs import StorageCost

ONCE_FREE = frozenset({"data", "docker", "e2b", "e2b-code"})
"""The names of stock templates that an earlier release let tenants give to their own."""


@dataclass(frozen=True)
class VersionRecord:
    name: str
    version: int
    id: str
    current: bool
    build: str
    created: str
    document: str  # JSON with `format`, `digest`, `size`, `config` and `startup`: all that a worker needs

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def stack(self) -> dict[str, Any]:
        """The `services`, `cpus`, `memory` and `disk` of one that runs a Compose stack. Otherwise empty."""
        return json.loads(self.document).get("startup", {}).get("stack") or {}

    def report(self, cost: StorageCost) -> TemplateVersion:
        own = {"created_at": datetime_of(self.created), **cost._asdict()}
        return TemplateVersion.model_validate({**vars(self), **json.loads(self.document), **own})


class StepLayer(NamedTuple):
    """The part that holds what a build's step changed."""

    sha256: str
    size: int = 0
    name: str | None = None  # of its record, if that is not `sha256`


class Templates(LedgerSection):
    async def names(self, tenant: str) -> list[str]:
        return sorted(await self._connection.hash("templates", tenant))

    async def find(self, tenant: str, name: str, version: int | None = None) -> VersionRecord | None:
        found = await self._run(
            "templates/read_version", tenant=tenant, name=name, version=version and str(version)
        )
        return VersionRecord(**found) if found else None

    async def check_maker(self, tenant: str, name: str, maker: str | None) -> None:
        """Refuse a template of which `maker` did not build all versions. None may change any."""
        if (
            maker
            and await self._call("HEXISTS", key("templates", tenant), name)
            and await self._call("HGET", key("template_makers", tenant), name) != maker
        ):
            raise Forbidden(
                f"this needs a token with the role `templates`, as another token made the template {name}"
            )

    async def numbers(self, tenant: str, name: str) -> list[int]:
        """Of a template's versions, newest first."""
        return sorted(map(int, await self._connection.hash("versions", tenant, name)), reverse=True)

    async def details(self, version: VersionRecord, cost: StorageCost) -> TemplateDetails:
        more = json.loads(await self._call("HGET", key("snapshot", version.id), "details") or "{}")
        return TemplateDetails.model_validate({**version.report(cost).model_dump(), **more})

    async def choose(self, tenant: str, version: VersionRecord, actor: str) -> bool:
        """Make it the current one. False if it has been removed."""
        asked = {"name": version.name, "version": str(version.version), "actor": actor}
        return bool(await self._run("templates/choose_version", tenant=tenant, **asked))

    async def remove(self, tenant: str, name: str, version: int | None, actor: str) -> bool:
        """One version, or all. False if that one is current."""
        asked = {"name": name, "version": version and str(version), "actor": actor}
        return bool(await self._run("templates/remove_versions", tenant=tenant, **asked))

    async def keep_warm(self, tenant: str, name: str, warmth: Warmth, most: int | None = None) -> bool:
        """False if the tenant keeps `most` other templates warm.

        The operator's setting for a stock template has no tenant. A count of 0 stays, to overrule `prewarm`.
        """
        if warmth.count or not tenant:
            asked = {"name": name, "warmth": warmth.model_dump_json(), "most": most}
            return bool(await self._run("templates/keep_warm", tenant=tenant, **asked))
        await self._call("HDEL", key("warm"), f"{tenant}/{name}")
        return True

    async def warm(self) -> dict[tuple[str, str], Warmth]:
        """By tenant and name."""
        found = await self._connection.hash("warm")
        return {field.partition("/")[::2]: Warmth.model_validate_json(text) for field, text in found.items()}

    async def step(self, tenant: str, step: str) -> StepLayer | None:
        """None unless that step of a build has run before."""
        found = await self._call("GET", key("step", tenant, step))
        layer = json.loads(found or "{}")
        return StepLayer(layer["sha256"], layer["size"], layer.get("name")) if layer else None

    async def charge(self, tenant: str, size: int, period: float) -> int:
        """Add to the bytes of steps that it has had cached in this period, and return the sum."""
        name = key("step_bytes", tenant)
        both = ("INCRBY", name, size), ("PEXPIRE", name, max(ms(period), 1), "NX")
        return int((await self._connection.write(*both))[0])

    async def keep_step(self, tenant: str, step: str, layer: StepLayer, keep: float) -> None:
        fields = {name: value for name, value in layer._asdict().items() if value is not None}
        asked = {"step": step, "part": json.dumps(fields), "keep": str(max(ms(keep), 1))}
        await self._run("templates/keep_step", tenant=tenant, **asked)

    async def existing(self, ids: Iterable[str]) -> set[str]:
        """Of these versions. A removed one stays for as long as a job or a sandbox is pinned to it."""
        asked = list(ids)
        with self._connection.redis() as redis:
            pipeline = redis.pipeline(transaction=False)
            for each in asked:
                pipeline.exists(key("snapshot", each))
            return set(compress(asked, await pipeline.execute()))
