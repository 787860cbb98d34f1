"""Names for versions of a tenant's templates."""

from sandfleet.errors import NotFound, QuotaExceeded
from sandfleet.models.templates import TemplateTag

from ..accounts.space import quota_error
from ..connection import LedgerSection, datetime_of, key

MOST_TAGS = 1000


def _parse(tag: str, stored: str) -> TemplateTag:
    version, created = stored.split()
    return TemplateTag.model_validate({"tag": tag, "version": version, "created_at": datetime_of(created)})


def _too_many(name: str) -> QuotaExceeded:
    return QuotaExceeded(f"the template {name} can have at most {MOST_TAGS} tags; remove some")


class TemplateTags(LedgerSection):
    async def of(self, tenant: str, name: str) -> list[TemplateTag]:
        return [_parse(*each) for each in sorted((await self._connection.hash("tags", tenant, name)).items())]

    async def find(self, tenant: str, name: str, tag: str) -> TemplateTag | None:
        stored = await self._call("HGET", key("tags", tenant, name), tag)
        return _parse(tag, stored) if stored else None

    async def check_room(self, tenant: str, name: str, tags: list[str]) -> None:
        """For a build, which gives its tags when it ends, and is then too late to refuse."""
        present = set(await self._call("HKEYS", key("tags", tenant, name))) if tags else set()
        if len(present.union(tags)) > max(MOST_TAGS, len(present)):
            raise _too_many(name)

    async def put(self, tenant: str, name: str, tag: str, version: int, actor: str) -> TemplateTag:
        asked = {"name": name, "tag": tag, "version": str(version), "actor": actor, "most": MOST_TAGS}
        reply = await self._run("templates/put_tag", tenant=tenant, **asked)
        if isinstance(reply, dict):
            raise quota_error(reply, tenant)
        if reply is None:
            raise NotFound(f"the template {name} has no version {version}")
        if not reply:
            raise _too_many(name)
        return _parse(tag, reply)

    async def remove(self, tenant: str, name: str, tag: str, actor: str) -> None:
        await self._run("templates/remove_tag", tenant=tenant, name=name, tag=tag, actor=actor)
