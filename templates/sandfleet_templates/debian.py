"""Gets Debian's packages through mmdebstrap."""

from collections.abc import Sequence
from pathlib import Path

from sandfleet_templates import process, system
from sandfleet_templates.parts import Progress

SUITE = "bookworm"


def extract(packages: Sequence[str], tree: Path, mirror: str | None, progress: Progress) -> None:
    progress("Downloading")
    process.run(
        [
            system.program("mmdebstrap"),
            "--mode=chrootless",
            "--variant=extract",
            "--include=" + ",".join(packages),
            SUITE,
            tree,
            *([mirror] if mirror else []),
        ]
    )
