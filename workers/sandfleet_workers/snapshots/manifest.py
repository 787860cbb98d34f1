"""What a snapshot consists of. Later releases must read this: add fields with defaults, and change none."""

import json
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from sandfleet_templates.models import Startup
from sandfleet_workers.parts.part import Part, PartDamaged
from sandfleet_workers.snapshots.errors import SnapshotIncompatible
from sandfleet_workers.vm.driver import PLATFORM, Shape

FORMAT = 1


class SnapshotHost(BaseModel, frozen=True, from_attributes=True):
    """The kind of host that made a snapshot."""

    vmm: str
    version: str
    accel: str
    cpu_model: str
    compat: str

    def __str__(self) -> str:
        return PLATFORM.format(self)


class SnapshotTemplate(BaseModel, frozen=True, from_attributes=True):
    name: str
    version: int
    digest: str
    env: dict[str, str]
    cwd: str
    user: str
    startup: Startup = Startup()
    identity: str = ""

    @property
    def shares_image(self) -> bool:
        return not self.identity

    @property
    def shares_base(self) -> bool:
        """A base snapshot in which a template's code has run is its tenant's alone."""
        return not (self.identity or self.startup.start)


class SnapshotManifest(BaseModel, frozen=True):
    """Lists every layer itself, so a snapshot needs its parents' parts but never their manifests."""

    format: Literal[1]
    host: SnapshotHost
    shape: Shape
    hostname: str
    kit: str  # its digest
    template: SnapshotTemplate
    synced: bool  # the guest wrote its page cache to the disk just before
    tools: Part | None  # this and the memory's parts are absent from a rescued disk
    image: Part
    disk: Annotated[tuple[Part, ...], Field(min_length=1)]  # a raw file, then layers, oldest first
    base_memory: Part | None  # without one, memory starts as zeros
    memory: tuple[Part, ...]  # layers, oldest first
    devices: Part | None
    channel: Part | None
    host_state: Part
    spare: Part | None = None
    spare_path: str | None = None  # where the guest has mounted it
    volumes: dict[
        int, Part
    ] = {}  # the stored files of each that it has mounted, by offset on the spare drive

    @classmethod
    def parse(cls, text: bytes, sha256: str) -> Self:
        try:
            if (version := json.loads(text)["format"]) > FORMAT:
                raise SnapshotIncompatible(
                    f"the snapshot has format {version}, and this worker reads up to format {FORMAT}; "
                    "upgrade Sandfleet on the worker"
                )
            return cls.model_validate_json(text).with_owners()
        except (ValueError, LookupError, TypeError) as error:
            raise PartDamaged("manifest", sha256, "it does not describe a snapshot") from error

    def with_owners(self) -> Self:
        """With `shared` only on what is the fleet's. Release 0.1.0 marked every image and every base so."""

        def owned(part: Part | None, may_share: bool) -> Part | None:
            return part and part.model_copy(update={"shared": part.shared and may_share})

        template = self.template
        disk = tuple(owned(part, template.shares_base) for part in self.disk)
        image, memory = (
            owned(self.image, template.shares_image),
            owned(self.base_memory, template.shares_base),
        )
        return self.model_copy(update={"image": image, "disk": disk, "base_memory": memory})

    @property
    def has_memory(self) -> bool:
        return self.devices is not None

    def parts(self, *, disk_only: bool = False) -> dict[str, Part]:
        """By their role, as error messages name it."""
        parts = {"image": self.image, "read-only input": self.spare, "host state": self.host_state}
        parts |= {f"disk layer {number}": part for number, part in enumerate(self.disk)}
        parts |= {f"volume {number}": part for number, part in enumerate(self.volumes.values())}
        if not disk_only:
            parts |= {"kit": self.tools, "device state": self.devices, "channel state": self.channel}
            layers = enumerate((self.base_memory, *self.memory))
            parts |= {f"memory layer {number}": part for number, part in layers}
        return {role: part for role, part in parts.items() if part}
