"""Pack a build's folder as a tar, less what .dockerignore excludes."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import InvalidRequest
from ..models.local.textfile import read_text
from .packing import add_entry

_TOKEN = re.compile(r"\*\*/?|\*|\?|\[\^?(?:\\.|[^\]\\])+\]|\\.|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _glob(pattern: str) -> re.Pattern[str]:
    """As Go's filepath.Match reads it, with ** for any number of folders."""
    parts = [
        _WILDCARDS.get(token) or (token if token[0] == "[" and len(token) > 1 else re.escape(token[-1]))
        for token in _TOKEN.findall(pattern)
    ]
    if sum(part.endswith(("*", ")?")) for part in parts) > 8:
        raise InvalidRequest(f"the pattern {pattern!r:.100} has more than 8 wildcards")
    try:
        return re.compile("".join(parts), re.DOTALL)
    except re.error:
        raise InvalidRequest(f"the pattern {pattern!r:.100} has a wrong [range]") from None


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    keeps: bool


def _rules(file: Path) -> list[_Rule]:
    rules = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.startswith("#") and (text := line.strip().removeprefix("!").strip()):
            try:
                pattern = _glob(posixpath.normpath(text).lstrip("/"))
            except InvalidRequest as error:
                raise InvalidRequest(f"{file}, line {number}: {error}") from None
            rules.append(_Rule(pattern, line.strip().startswith("!")))
    return rules


def _kept(folder: Path, inside: str, rules: list[_Rule], above: int) -> Iterator[str]:
    """The last rule that matches a path or a folder above it decides. `above` is the latter's number."""
    for child in sorted((folder / inside).iterdir()):
        name = inside + child.name
        last = max([above, *(number for number, rule in enumerate(rules) if rule.pattern.fullmatch(name))])
        keep, is_folder = last < 0 or rules[last].keeps, child.is_dir() and not child.is_symlink()
        searched = is_folder and (keep or any(rule.keeps for rule in rules[last:]))
        beneath = list(_kept(folder, f"{name}/", rules, last)) if searched else []
        if keep or beneath:
            yield name
            yield from beneath


def pack_context(folder: Path, dockerfile: Path | None, out: Path) -> None:
    """A Dockerfile's own NAME.dockerignore goes before the folder's."""
    if not folder.is_dir():
        raise InvalidRequest(f"the context {folder} is not a folder")
    files = [*([Path(f"{dockerfile}.dockerignore")] if dockerfile else []), folder / ".dockerignore"]
    rules = next((_rules(file) for file in files if file.is_file()), [])
    with tarfile.open(out, "w") as tar:
        for name in _kept(folder, "", rules, -1):
            add_entry(tar, folder / name, name)
