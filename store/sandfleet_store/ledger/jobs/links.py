"""Preview URLs, of which the ledger holds only hashes, and the time until which artifact links work."""

import json
import secrets
from datetime import UTC, datetime, timedelta

from sandfleet.errors import InvalidRequest
from sandfleet.models.links import Preview, PreviewRequest, preview_id

from ..accounts.audit import details
from ..accounts.space import quota_error
from ..connection import FORMAT, LedgerSection, key, ms

MOST_PREVIEWS = 1000  # of one sandbox


class Links(LedgerSection):
    async def create_preview(
        self, tenant: str, sandbox: str, request: PreviewRequest, actor: str
    ) -> tuple[str, Preview]:
        """Also returns the first label of its host name, which is its secret."""
        label, now = f"{request.port}-{secrets.token_hex(20)}", datetime.now(UTC)
        preview = Preview(
            id=preview_id(label),
            sandbox=sandbox,
            tenant=tenant,
            created_at=now,
            expires_at=now + timedelta(seconds=request.expires),
            **request.model_dump(exclude={"expires"}),
        )
        fields = preview.model_dump(mode="json")
        noted = {"preview": preview.id} | {name: fields[name] for name in ("port", "service", "expires_at")}
        reply = await self._run(
            "links/put_preview",
            id=preview.id,
            tenant=tenant,
            sandbox=sandbox,
            stored=json.dumps({"format": FORMAT, **fields}),
            keep=str(max(ms(request.expires), 1)),
            most=MOST_PREVIEWS,
            actor=actor,
            more=details(noted),
        )
        if isinstance(reply, dict):
            raise quota_error(reply, tenant)
        if not reply:
            raise InvalidRequest(
                f"sandbox {sandbox} has {MOST_PREVIEWS:,} preview URLs, which is the limit; revoke some"
            )
        return label, preview

    async def preview(self, id: str) -> Preview | None:
        stored = await self._call("GET", key("preview", id))
        return Preview.model_validate_json(stored) if stored else None

    async def previews(self, sandbox: str) -> list[Preview]:
        """Oldest first."""
        ids = await self._call("ZRANGE", key("previews", sandbox), 0, -1)
        stored = await self._call("MGET", *(key("preview", id) for id in ids)) if ids else []
        return sorted(map(Preview.model_validate_json, filter(None, stored)), key=lambda p: p.created_at)

    async def revoke_previews(self, tenant: str, sandbox: str, actor: str, id: str | None = None) -> None:
        """One, or all of the sandbox's. Each is announced with the topic `revoked:ID`."""
        await self._run("links/revoke_previews", tenant=tenant, sandbox=sandbox, actor=actor, id=id)

    async def note_artifact_link(
        self, tenant: str, job: str, sha256: str, expires_at: datetime, actor: str
    ) -> None:
        keep = ms((expires_at - datetime.now(UTC)).total_seconds())
        more = details({"sha256": sha256, "expires_at": expires_at.isoformat()})
        await self._run("links/note_artifact_link", tenant=tenant, job=job, keep=keep, actor=actor, more=more)

    async def any_valid(self) -> bool:
        """Whether somebody may yet come with a preview URL or an artifact link."""
        return bool(await self._run("links/any_valid"))
