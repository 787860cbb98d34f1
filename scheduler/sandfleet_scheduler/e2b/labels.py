"""What the front remembers of a sandbox or a snapshot, as labels beside the user's metadata."""

from collections.abc import Mapping

from sandfleet.errors import InvalidRequest

_PREFIX = "e2b."
TEMPLATE = "e2b.template"  # as the SDK named it
AUTO_RESUME = "e2b.auto_resume"
PUBLIC = "e2b.public"  # its ports need no token, if the operator allows that
HOST_MASK = "e2b.host_mask"
INTERNET = "e2b.internet"  # `allow_internet_access` was given
# Of snapshots.
SANDBOX = "e2b.sandbox"
NAME = "e2b.name"
DISK_ONLY = "e2b.disk_only"


def with_metadata(metadata: Mapping[str, str], own: Mapping[str, str | bool | None]) -> dict[str, str]:
    if taken := sorted(name for name in metadata if name.startswith(_PREFIX)):
        raise InvalidRequest(f"metadata: the name {taken[0]!r:.80} is reserved, as are all that start so")
    return {**metadata, **{name: "true" if value is True else value for name, value in own.items() if value}}


def metadata_of(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if not name.startswith(_PREFIX)}
