"""How many of the Dockerfiles beneath some folders `sandfleet template build --check` accepts.

    python -m benchmarks.dockerfiles FOLDER...

Each is checked for its last stage, with no arguments. Every refusal is printed with its file and line.
"""

import argparse
import re
from pathlib import Path

from sandfleet import InvalidRequest, check_build

_NAME = re.compile(r"(Docker|Container)file([.-].+)?|.+\.[Dd]ockerfile")
_OTHER_KINDS = (".dockerignore", ".template", ".j2", ".md", ".go", ".py")


def refusals(file):
    try:
        return check_build(dockerfile=file).refusals
    except InvalidRequest as error:  # it is not text, or too large
        return [error]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    counts = []
    for folder in parser.parse_args().folders:
        named = (path for path in sorted(folder.rglob("*")) if _NAME.fullmatch(path.name) and path.is_file())
        found = {path: refusals(path) for path in named if not path.name.endswith(_OTHER_KINDS)}
        for path, problems in found.items():
            for problem in problems:
                print(f"{path}: {problem}")
        counts.append((str(folder), sum(not problems for problems in found.values()), len(found)))
    counts.append(("all", sum(row[1] for row in counts), sum(row[2] for row in counts)))
    for name, accepted, total in counts:
        print(f"{name}: {accepted} of {total} accepted ({accepted / max(total, 1):.1%})")


if __name__ == "__main__":
    main()
