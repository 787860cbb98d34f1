"""Counts the Compose files under some folders that Sandfleet accepts. It counts plans: nothing is built.

python -m benchmarks.compose_files FOLDER...

Compose reads each file in a VM of the fleet that SANDFLEET_URL names, or of the embedded one.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from sandfleet import Client, InvalidRequest
from sandfleet.inspect._plan import default_service
from sandfleet.models.compose.project import ComposeProject


def verdict(fleet: Client, file: Path) -> tuple[str, list[str]]:
    from_sample = dict.fromkeys(re.findall(r"SAMPLE_METADATA_\w+", file.read_text()), "sample")
    found = fleet.check_compose(file, env=from_sample)
    if found.refusals:
        return "refused", [str(each) for each in found.refusals]
    if found.missing_files:
        return "accepted, but files are missing", [str(each) for each in found.missing_files]
    try:
        default_service(ComposeProject.parse(found.project))
    except InvalidRequest as error:
        return "accepted, but not as an Inspect task", [str(error)]
    return "accepted", []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    files = [file for each in parser.parse_args().folders for file in sorted(each.rglob("*compose*.y*ml"))]
    counts = Counter[str]()
    with Client() as fleet:
        for file in files:
            outcome, causes = verdict(fleet, file)
            counts[outcome] += 1
            print("\n    ".join([f"{file}: {outcome}", *causes]), flush=True)
    print(f"Of {len(files)} files:", *(f"{count} {name}" for name, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
