"""`artifact-url`."""

from typing import Annotated

import typer

from sandfleet import Client

from ..console.output import Json, report
from ..options.common import option

commands = typer.Typer()


@commands.command("artifact-url", epilog="Example: sandfleet artifact-url $id report.html --expires 1d")
def artifact_url(
    job_id: Annotated[str, typer.Argument(metavar="ID", help="The job's id.")],
    path: Annotated[str, typer.Argument(metavar="PATH", help="As `sandfleet artifacts` lists it.")],
    expires: Annotated[str, option("TIME", "At most 30d.")] = "1h",
    json: Json = False,
) -> None:
    """Print an address at which anyone who has it gets one artifact."""
    url = Client().job(job_id).artifact_url(path, expires=expires)
    report({"url": url}, url, json)
