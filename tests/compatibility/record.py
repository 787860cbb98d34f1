"""The record of the public interface, in `public/`. `python -m tests.compatibility.record` updates it."""

import re
import sys
from pathlib import Path

from tests.compatibility import surface

PUBLIC = Path(__file__).with_name("public")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_BOUND = re.compile(r"(needs \w+ ([<>])=?) (\S+)")


def parse(text):
    lines = (line.split(": ", 1) for line in text.splitlines())
    return {thing: set(facts.split("; ")) for thing, facts in lines}


def render(things):
    return "".join(f"{thing}: {'; '.join(sorted(facts))}\n" for thing, facts in sorted(things.items()))


def _implied(need, earlier):
    """Whether all callers that met the earlier needs meet this one."""
    if need.startswith("needs role "):
        roles = [
            set(each.split()[2].split("|")) for each in (need, *earlier) if each.startswith("needs role ")
        ]
        return any(each <= roles[0] for each in roles[1:])
    if not (new := _BOUND.fullmatch(need)):
        return need in earlier
    sign = 1 if new[2] == "<" else -1
    bounds = filter(None, map(_BOUND.fullmatch, earlier))
    return any(old[1] == new[1] and sign * float(old[3]) <= sign * float(new[3]) for old in bounds)


def announced(changelog):
    """The names that the newest release's table of changed names lists, each with an upgrade step."""
    newest = re.split(r"^## ", changelog, flags=re.MULTILINE)[1]
    table = newest.partition("\n### Changed public names\n")[2].partition("\n#")[0]
    rows = (line.split("|")[1:-1] for line in table.splitlines() if line.startswith("|"))
    return {name for names, _, step in rows if step.strip() for name in re.findall(r"`([^`]+)`", names)}


def breaks(recorded, today, announced=()):
    """The changes that a program written against the record would notice, less the announced ones."""
    found = []
    for thing, facts in sorted(recorded.items()):
        if thing in announced:
            continue
        if thing not in today:
            found.append(f"{thing} is gone")
            continue
        found += [
            f"{thing} has lost `{fact}`" for fact in sorted(facts - today[thing]) if fact[:6] != "needs "
        ]
        needs = sorted(fact for fact in today[thing] if fact[:6] == "needs ")
        found += [f"{thing} now {need}" for need in needs if not _implied(need, facts)]
    return found


def update(path, today, announced=()):
    """Write today's interface unless it breaks the record unannounced, and return how it does."""
    if not (broken := breaks(parse(path.read_text()) if path.exists() else {}, today, announced)):
        path.write_text(render(today))
    return broken


if __name__ == "__main__":
    listed = announced(CHANGELOG.read_text())
    refused = [
        each for area in surface.AREAS for each in update(PUBLIC / f"{area}.txt", surface.today(area), listed)
    ]
    advice = "These changes would break users' programs. Undo them, or list them in CHANGELOG.md:"
    sys.exit("\n  ".join([advice, *refused]) if refused else 0)
