"""The gateway's part of a snapshot."""

from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sandfleet.errors import HostError
from sandfleet.models.results import NetworkReport


class GatewayState(BaseModel):
    format: Literal[1] = 1
    names: list[tuple[str, str]] = []  # each with its synthetic address
    cursor: int = 0
    connections: list[tuple[str, int, int]] = []  # the address and port connected to, and the guest's port
    setup: str = ""  # the digest of the files that the guest was given
    job: str = ""
    report: NetworkReport | None = None  # that job's so far, which goes on if the same job resumes

    @classmethod
    def load(cls, saved: bytes) -> Self:
        try:
            return cls.model_validate_json(saved)
        except ValidationError:
            raise HostError("The snapshot's network state is damaged or from a newer Sandfleet.") from None
