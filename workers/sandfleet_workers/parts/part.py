"""An immutable file, known by its content."""

from typing import Annotated

from pydantic import BaseModel, Field

from sandfleet_workers.vm.driver import DataDamaged


class Part(BaseModel, frozen=True):
    """Named by the SHA-256 of its packed form. It is stored: add fields with defaults, and change none."""

    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    size: int
    shared: bool = False  # it is the fleet's, and holds nothing of a tenant's
    listed: bool = False  # it is named by the hashes of its chunks instead, and only ever read lazily


class PartDamaged(DataDamaged):
    def __init__(self, role: str, sha256: str, cause: object) -> None:
        super().__init__(
            f"the stored {role} (part {sha256}) is damaged: {cause}; use another snapshot or version"
        )
        self.part = sha256
