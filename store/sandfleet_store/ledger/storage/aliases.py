"""Each tenant's image aliases: a template's name, with or without a version, by an image's name."""

import json

from ..accounts.space import quota_error
from ..connection import FORMAT, LedgerSection, key


class Aliases(LedgerSection):
    async def exist(self, tenant: str) -> bool:
        return bool(await self._call("EXISTS", key("aliases", tenant)))

    async def images(self, tenant: str) -> list[str]:
        return sorted(await self._call("HKEYS", key("aliases", tenant)))

    async def find(self, tenant: str, image: str) -> str | None:
        stored = await self._call("HGET", key("aliases", tenant), image)
        return str(json.loads(stored)["template"]) if stored else None

    async def put(self, tenant: str, image: str, template: str, actor: str, most: int) -> bool:
        """False if the tenant has `most` others."""
        asked = {"image": image, "template": template, "actor": actor, "most": most}
        reply = await self._run("templates/put_alias", format=FORMAT, tenant=tenant, **asked)
        if isinstance(reply, dict):
            raise quota_error(reply, tenant)
        return bool(reply)

    async def remove(self, tenant: str, image: str, actor: str) -> None:
        await self._run("templates/remove_alias", tenant=tenant, image=image, actor=actor)
