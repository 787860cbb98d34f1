"""The files and variables that a project's texts name. This only chooses what Compose gets to see."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import yaml
from dotenv.parser import parse_stream

_Role = Literal["other", "services", "files", "variables", "text"]
_ROLES: dict[str, _Role] = {
    "services": "services",
    **dict.fromkeys(("include", "extends", "env_file", "label_file"), "files"),
    **dict.fromkeys(("environment", "args"), "variables"),
    **dict.fromkeys(("labels", "service", "required", "format", "depends_on"), "text"),
}
_NULLS = ("", "~", "null", "Null", "NULL")
_NAME = re.compile(r"\$\{?(\w+)")
_BARE_NAME = re.compile(r"^[ \t]*(?:export[ \t]+|-[ \t]+)?(\w+)[ \t:]*$", re.M)
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.M)
_ASSIGNED = re.compile(r"\s*(?:export\s+)?(\w*)\s*(:?)")
_INNERMOST = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)([-?+])([^${}]*))?\})")
_MOST_NESTED = 5


class References(NamedTuple):
    files: list[str]  # as they are written
    variables: set[str]


def references(text: str) -> References:
    """Of a Compose file or a file of variables. Comments name nothing."""
    roots: list[yaml.Node] = []
    with suppress(yaml.YAMLError, RecursionError):  # Compose judges that
        roots = list(yaml.compose_all(text.replace("\t", " "), yaml.BaseLoader))
    if not any(isinstance(root, yaml.MappingNode) for root in roots):
        return References([], _in_lines(text))
    found = References([], set())
    for role, value in _scalars(roots):
        found.variables.update(interpolated(value), [value] if role == "variables" else ())
        if role == "files" and "\0" not in value and len(value) < 256:
            found.files.append(value)
    return found


def interpolated(text: str) -> set[str]:
    """The variables whose values would be put into it."""
    names = set(_NAME.findall(text.replace("$$", " ")))
    return names | {"HOME"} if "~" in text else names


def expanded(name: str, value_of: Callable[[str], str | None]) -> str:
    """A file's name, with its variables filled in."""

    def fill(found: re.Match[str]) -> str:
        plain, braced, colon, operator, other = found.groups()
        value = value_of(plain or braced)
        is_set = bool(value) if colon else value is not None
        if operator == "+":
            return other if is_set else ""
        return other if operator == "-" and not is_set else value or ""

    for _ in range(_MOST_NESTED):
        name = _INNERMOST.sub(fill, name)
    return name.replace("\0", "")[:256]


def only_these(env_file: str, names: Collection[str]) -> str:
    """Without its comments and its other variables. Every line keeps its number."""
    kept = []
    for binding in parse_stream(io.StringIO(env_file)):
        assigned = _ASSIGNED.match(text := binding.original.string)
        assert assigned
        is_broken = binding.error and not assigned[2]  # Compose also takes `NAME: value`
        kept.append(text if is_broken or (assigned[1] and assigned[1] in names) else "\n" * text.count("\n"))
    return "".join(kept)


def _in_lines(text: str) -> set[str]:
    text = _COMMENT_LINE.sub("", text)
    return interpolated(text) | set(_BARE_NAME.findall(text))


def _scalars(roots: list[yaml.Node]) -> Iterator[tuple[_Role, str]]:
    pending: list[tuple[yaml.Node, _Role]] = [(root, "other") for root in roots]
    seen = set(pending)  # aliases share nodes
    while pending:
        node, role = pending.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [_entry(key, value, role) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(item, role) for item in node.value]
        else:
            yield role, node.value
        pending += [child for child in children if child not in seen]
        seen.update(children)


def _entry(key: yaml.Node, value: yaml.Node, role: _Role) -> tuple[yaml.Node, _Role]:
    """What matters of one entry of a mapping, and as what."""
    name, is_scalar = key.value if isinstance(key.value, str) else "", isinstance(value, yaml.ScalarNode)
    if name == "<<" or role == "text":
        return value, role
    if role == "services":  # which may have any name
        return value, "other"
    if role == "variables":
        is_null = isinstance(value, yaml.ScalarNode) and not value.style and value.value in _NULLS
        return (key, role) if is_null else (value, "text")
    return value, "text" if name == "extends" and is_scalar else _ROLES.get(name, role)
