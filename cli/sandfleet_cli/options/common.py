"""Arguments and flags of several commands, apart from those that describe a job."""

from typing import Annotated

import typer

from sandfleet import InvalidRequest
from sandfleet.models.units import parse_duration

Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Default: your own.")]


def duration(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise InvalidRequest(f"{flag}: {error}") from None
