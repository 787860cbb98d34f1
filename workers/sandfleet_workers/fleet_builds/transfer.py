"""A build as parts in the store."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from sandfleet.errors import HostError
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.ledger.storage.shared_builds import NewSharedBuild, SharedBuild
from sandfleet_store.runtime.aio import in_thread

from ..network.packages.upstreams import tool_defaults
from ..parts.part import Part
from ..parts.pins import Pins
from ..parts.store import PartStore
from .local import IMAGE, Buildable, LocalBuild


class SharedBuildDocument(BaseModel):
    """What the ledger keeps of a build for workers. Every later release reads it."""

    format: Literal[1] = 1
    parts: dict[str, Part]  # by role
    registries: dict[str, str] = {}  # see `tool_defaults.excerpts`


def document_of(build: SharedBuild) -> SharedBuildDocument:
    try:
        return SharedBuildDocument.model_validate_json(build.document)
    except ValidationError:
        raise HostError(
            f"{build.key} was published by a newer version of Sandfleet; upgrade this worker"
        ) from None


async def upload(store: PartStore, what: Buildable, local: LocalBuild, *, repair: bool) -> NewSharedBuild:
    """Straight from the cache. With `repair`, what the store claims to have already is read back too."""
    parts, names = {}, []
    for role, path in local.files.items():
        parts[role] = part = await Pins(store.cache, FLEET).identify(path, shared=True)
        names.append(await store.upload_file(FLEET, role, part, path))
        if repair:
            await store.repair(part, path)
    registries = {} if what.is_kit else await in_thread(tool_defaults.excerpts, local.files[IMAGE])
    document = SharedBuildDocument(parts=parts, registries=registries).model_dump_json()
    return NewSharedBuild(what.key, local.digest, document, names, what.is_kit)
