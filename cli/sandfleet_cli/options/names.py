"""The arguments that name a worker or a tenant."""

import re
from typing import Annotated

import typer

from sandfleet import InvalidRequest
from sandfleet.models.fleet import NAME


def _checked(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InvalidRequest(f"{name!r:.70} is not a name: use up to 63 letters, digits, dots, - and _")
    return name


Name = Annotated[str, typer.Argument(callback=_checked)]
Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Default: your own.")]
