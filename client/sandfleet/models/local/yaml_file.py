"""YAML in which `no`, `8080` and `1.10` stay text as typed. A model converts what it must."""

import re
from pathlib import Path

import yaml
from yaml.reader import ReaderError

from ...errors import InvalidRequest
from .textfile import invisible_cause

# Aliases let a few lines stand for a tree of any size.
_MOST_VALUES = 100_000
_DEEPEST = 100
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
# Under these, even `null` or nothing at all is text.
_ALL_TEXT = ("env", "labels", "files", "command")
# libyaml takes these tabs for indentation, though no value follows them.
_STRAY_TABS = re.compile(r"^\t[ \t]*(?=#|$)", re.MULTILINE)
# It refuses these too, though YAML allows them: after a list's dash, and after spaces on an empty line.
_ALLOWED_TABS = re.compile(r"(?<=-)\t+|\t[ \t]*(?=[#\n])")


def parse_yaml(text: str, path: Path) -> object:
    left = _MOST_VALUES

    def value(node: yaml.Node, all_text: bool) -> object:
        nonlocal left
        if (left := left - 1) < 0:
            raise InvalidRequest(f"{path} has more than {_MOST_VALUES} values")
        if node.tag.startswith("!"):  # `PASSWORD: !abc` would be empty
            raise InvalidRequest(
                f"{path}, line {node.start_mark.line + 1}: YAML takes a word that starts with ! for a tag; "
                "put the value in quotes"
            )
        if isinstance(node, yaml.SequenceNode):
            return [value(item, all_text) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL and not all_text else node.value
        found: dict[str, object] = {}
        for key, item in node.value:
            where = f"{path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE:
                raise InvalidRequest(f"{where}: a key must be a plain name; `<<` merges are not supported")
            if key.value in found:
                raise InvalidRequest(f"{where}: {key.value!r} is given twice")
            inside = key.value in _ALL_TEXT and not isinstance(item, yaml.ScalarNode)
            found[key.value] = value(item, all_text or inside)
        return found

    # A last line without its newline must not change the value of a block of text.
    text = _STRAY_TABS.sub("", text.removesuffix("\n")) + "\n"
    try:
        root = _compose(text)
        return root and value(root, False)
    except yaml.MarkedYAMLError as error:
        line, at = (mark.line + 1, mark.index) if (mark := error.problem_mark) else (1, 0)
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if text.startswith("\t", at):
            cause = "it has a tab where only spaces may stand"
        elif "nesting depth" in cause:
            cause = "it is nested too deeply"
        elif "alias" in cause:
            cause += "; put a value that starts with * in quotes"
        cause += invisible_cause(text)
    except ReaderError as error:
        line, cause = text.encode().count(b"\n", 0, error.position) + 1, str(error).splitlines()[0]
    except RecursionError:
        raise InvalidRequest(f"{path} is nested too deeply") from None
    raise InvalidRequest(f"{path}, line {line}: not valid YAML: {cause}")


def _compose(text: str) -> yaml.Node | None:
    """With libyaml, since PyYAML's own scanner refuses the tabs that YAML allows between tokens."""
    while True:
        try:
            _check_depth(text)
        except yaml.MarkedYAMLError as error:
            if not (error.problem_mark and (tabs := _ALLOWED_TABS.match(text, error.problem_mark.index))):
                raise
            text = text[: tabs.start()] + " " * len(tabs[0]) + text[tabs.end() :]
        else:
            root: yaml.Node | None = yaml.compose(text, yaml.CSafeLoader)
            return root


def _check_depth(text: str) -> None:
    """Composing recurses in C, where too deep a file would crash the process."""
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST:
            raise RecursionError
