"""What the front remembers of a build, as labels of its job and of its image."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from sandfleet import TemplateVersion
from sandfleet.errors import InvalidRequest

# Of the job.
BUILD = "e2b.build"
TEMPLATE = "e2b.template"
LINES = "e2b.lines"  # a digit for the base and for each step: how many lines of the Dockerfile it has
# Of the image.
MARKS = "e2b.marks"

_NATIVE = uuid.UUID("6c1d0f0e-5a53-4f6b-9d0a-73616e64666c")


@dataclass(frozen=True)
class Marks:
    template: str = ""  # as a label is inherited, this says whose build `build` is
    build: str = ""
    size: dict[str, int] = field(default_factory=dict)  # of its sandboxes: `cpus`, `memory` and `disk`
    workdir: str = ""  # empty while it is the user's home
    env: tuple[tuple[str, str], ...] = ()  # as written, for the builds on top of it
    format: Literal[1] = 1

    @staticmethod
    def of(version: TemplateVersion) -> "Marks | None":
        """None unless the front has built it, or its base."""
        if (text := version.config.get("labels", {}).get(MARKS)) is None:
            return None
        try:
            found = _ADAPTER.validate_json(text)
        except ValidationError:
            raise InvalidRequest(
                f"the label {MARKS} of {ref_of(version)} is damaged, or from a newer version of Sandfleet; "
                "build it again"
            ) from None
        # A Dockerfile can set any label, and other fields of a sandbox would name files of this host.
        size = {name: value for name, value in found.size.items() if name in ("cpus", "memory", "disk")}
        return replace(found, size=size)

    def __str__(self) -> str:
        return _ADAPTER.dump_json(self).decode()


_ADAPTER = TypeAdapter(Marks)


def ref_of(version: TemplateVersion) -> str:
    return f"{version.name}@{version.version}"


def is_build_id(text: str) -> bool:
    try:
        return str(uuid.UUID(text)) == text
    except ValueError:
        return False


def build_id(version: TemplateVersion) -> str:
    """E2B's SDKs need a UUID, also for a version that was built in another way."""
    with suppress(InvalidRequest):  # one version's label must not hide the others
        marks = Marks.of(version)
        if marks and marks.template == version.name and is_build_id(marks.build):
            return marks.build
    return str(uuid.uuid5(_NATIVE, ref_of(version)))
