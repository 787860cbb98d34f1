"""An attempt's artifacts: spooled here, so that the VM can go while the object store takes its time."""

import hashlib
import json
import shutil
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from sandfleet.models.results import Artifact, SkippedArtifact
from sandfleet.models.spec.job import JobSpec
from sandfleet.models.spec.units import MIB
from sandfleet_store.ledger.accounts.space import Accounts
from sandfleet_store.ledger.leases.attempts import Claim
from sandfleet_store.objects import ObjectStore
from sandfleet_store.records import artifact_key
from sandfleet_store.runtime.aio import for_each_concurrently, in_thread
from sandfleet_store.runtime.retries import retry_while_unavailable
from sandfleet_store.runtime.settings import Settings

from ...guest import Guest, GuestArtifact, GuestContext
from ...guest.artifacts import CLASH
from ...masking import Masker, Masks

# A longer list goes to the object store instead of Redis.
_LONGEST_INLINE = 16 * 1024
_UPLOADS_AT_ONCE = 8
_MAX_AUDITED = 1000
_WITHHELD = "withheld: it contains a secret"


class Artifacts:
    def __init__(
        self, claim: Claim[JobSpec], store: ObjectStore, accounts: Accounts, spool: Path, settings: Settings
    ) -> None:
        self._claim, self._store, self._accounts, self._settings = claim, store, accounts, settings
        self._folder = spool / claim.token
        self._found: list[Artifact] = []
        self._skipped: list[SkippedArtifact] = []

    async def close(self) -> None:
        if self._claim.spec.artifacts:
            await in_thread(partial(shutil.rmtree, self._folder, ignore_errors=True))

    async def collect(self, guest: Guest, context: GuestContext, masks: Masks) -> None:
        self._folder.mkdir()
        entries = guest.collect(
            context,
            self._claim.spec.artifacts,
            max_entries=self._settings.max_artifact_files,
            max_bytes=self._settings.max_artifacts * MIB,
        )
        async with aclosing(entries):
            async for entry in entries:
                path, target = masks.text(entry.path), entry.target and masks.text(entry.target)
                content = await self._spool(entry, Masker(masks)) if entry.kind == "file" else {}
                if entry.kind == "skipped":
                    if self._found and self._found[-1].path == path and entry.reason != CLASH:
                        self._found.pop()  # the guest could not read it to its end
                    reason = masks.text(entry.reason or "")
                    self._skipped.append(SkippedArtifact(path=path, reason=reason, missing=entry.missing))
                elif content is None or (path, target) != (entry.path, entry.target):
                    self._skipped.append(SkippedArtifact(path=path, reason=_WITHHELD, missing=True))
                else:
                    content |= {"outside": entry.outside or None}
                    self._found.append(
                        Artifact(path=path, kind=entry.kind, mode=entry.mode, target=target, **content)
                    )

    def for_audit(self) -> dict[str, Any]:
        files = [each.model_dump(include={"path", "size", "sha256"}) for each in self._found if each.sha256]
        withheld = [each.path for each in self._skipped if each.reason == _WITHHELD]
        more = max(len(files) - _MAX_AUDITED, 0) + max(len(withheld) - _MAX_AUDITED, 0)
        return {
            "files": files[:_MAX_AUDITED],
            "withheld": withheld[:_MAX_AUDITED],
            "more_files": more or None,
        }

    async def _spool(self, entry: GuestArtifact, masker: Masker) -> dict[str, Any] | None:
        """None for a file that contains a secret."""
        digest, draft, batch = hashlib.sha256(), self._folder / "draft", bytearray()

        def keep(last: bool) -> None:
            digest.update(batch)
            masker.feed(bytes(batch))
            with draft.open("ab") as file:
                file.write(batch)
            batch.clear()
            if last:
                masker.flush()
            if masker.found:
                draft.unlink()
            elif last:
                draft.replace(self._folder / digest.hexdigest())

        async for chunk in entry.chunks():
            batch += chunk
            if len(batch) >= MIB:
                await in_thread(keep, False)
        await in_thread(keep, True)
        if masker.found:
            return None
        sha256 = digest.hexdigest()
        uri = self._store.uri(artifact_key(self._claim.prefix, sha256))
        return {"size": entry.size, "sha256": sha256, "uri": uri}

    async def store(self) -> dict[str, Any]:
        """Return the result's fields that list them."""
        sizes = {artifact.sha256: artifact.size for artifact in self._found if artifact.sha256}
        listing = {
            "artifacts": [artifact.model_dump(exclude_none=True) for artifact in self._found],
            "skipped_artifacts": [skipped.model_dump() for skipped in self._skipped],
        }
        inline = len(text := json.dumps(listing)) <= _LONGEST_INLINE
        if size := sum(sizes.values()) + (0 if inline else len(text)):
            count = partial(self._accounts.count_artifacts, self._claim.job, self._claim.token, size)
            await retry_while_unavailable("counting artifacts", count)
        await for_each_concurrently(_UPLOADS_AT_ONCE, self._store_file, sizes)
        if inline:
            return listing
        key = f"{self._claim.prefix}artifacts-v1.json"
        await retry_while_unavailable(
            "storing an artifact", lambda: self._store.put_bytes(key, text.encode())
        )
        return {"artifact_list": key}

    async def _store_file(self, sha256: str) -> None:
        key, path = artifact_key(self._claim.prefix, sha256), self._folder / sha256
        await retry_while_unavailable(
            "storing an artifact", lambda: self._store.put_file(key, path, sha256=sha256)
        )
