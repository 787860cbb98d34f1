"""A volume's version. Later releases must read this: add fields with defaults, and change none."""

import json
from typing import Literal, Self

from pydantic import BaseModel

from sandfleet.errors import HostError
from sandfleet_workers.parts.part import Part

FORMAT = 1


class VolumeVersion(BaseModel, frozen=True):
    format: Literal[1] = 1
    image: Part  # a read-only ext4 file system, laid out as a template's is
    size: int  # of its files
    files: int
    mark: str | None = None  # by which the guest that saved it can tell what has changed since
    secrets: Part | None = None  # a `VolumeSecrets`, if its files may hold the value of a secret

    @classmethod
    def parse(cls, name: str, document: str) -> Self:
        if json.loads(document)["format"] > FORMAT:
            raise HostError(
                f"the volume {name} was saved by a newer version of Sandfleet; upgrade this worker"
            )
        return cls.model_validate_json(document)
