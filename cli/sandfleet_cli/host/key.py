"""`key rotate`."""

from typing import Annotated

import typer

from sandfleet import HostError

from ..console.output import Json, local_time, notice, report
from ..installation import require_whole_product
from ..options.common import duration, group

commands = group("key", "Manage the fleet key.", "sandfleet key rotate")


@commands.command(
    epilog="Example: SANDFLEET_OLD_FLEET_KEY=$old SANDFLEET_FLEET_KEY=$new sandfleet key rotate"
)
def rotate(
    overlap: Annotated[
        str, typer.Option(metavar="TIME", help="How long webhooks are signed with the old secrets too.")
    ] = "7d",
    json: Json = False,
) -> None:
    """Encrypt all that is stored with a new key, and let no fleet key but SANDFLEET_FLEET_KEY open the fleet.

    Needs a server's settings. First restart all servers and workers with both keys.
    docs/guides/operate.md has all the steps.
    """
    require_whole_product("`sandfleet key rotate`")
    import asyncio

    from sandfleet_store.backends import open_backends
    from sandfleet_store.runtime.settings import Settings
    from sandfleet_store.secrets import rotation

    seconds = duration("--overlap", overlap)

    def progress(so_far: rotation.RotationReport) -> None:
        if so_far.parts % 100 == 0:
            notice(f"encrypted {so_far.parts} parts of snapshots so far")

    async def run() -> rotation.RotationReport:
        async with open_backends(Settings.load()) as fleet:
            return await rotation.rotate(fleet, seconds, progress)

    done = asyncio.run(run())
    summary = (
        f"rotated, and encrypted {done.secrets} secrets and {done.parts} parts of snapshots anew\n"
        "every tenant has a new webhook secret, which `sandfleet tenant webhook-secret NAME` prints; "
        f"the old ones sign too until {local_time(done.overlap_ends)}"
    )
    if done.in_backups:
        summary += (
            f"\n{done.in_backups} objects under the old key stay for the backups in `sandfleet backup --list`"
        )
    report(vars(done) | {"overlap_ends": done.overlap_ends.isoformat()}, summary, json)
    if done.damaged:
        raise HostError(
            f"{len(done.damaged)} objects keep their old key. Run this again, in case a read went wrong. "
            "No snapshot can use those that stay listed, so delete them unless you mean to recover them:\n"
            + "\n".join(done.damaged[:20])
        )
