"""YAML in which `no`, `8080` and `1.10` stay text as typed. A model converts what it must."""

import re
from pathlib import Path

import yaml
from yaml.reader import ReaderError

from ...errors import InvalidRequest
from .textfile import invisible_cause

# Aliases let a few lines stand for a tree of any size.
_MOST_VALUES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")
# Under these, even `null` or nothing at all is text.
_ALL_TEXT = ("env", "labels", "files", "command")
_NOTHING_MORE = re.compile(r"[ \t]*[#\n]")


class _TextLoader(yaml.BaseLoader):
    """Not libyaml's, which refuses a tab after a list's dash and at the start of a block of text."""

    def scan_to_next_token(self) -> None:
        """YAML forbids tabs only as indentation, but PyYAML refuses all that stand between tokens."""
        super().scan_to_next_token()
        while self.peek() == "\t" and not self._indents():
            self.forward()
            super().scan_to_next_token()

    def _indents(self) -> bool:
        before = self.buffer[self.pointer - self.column : self.pointer]
        return not (self.flow_level or before.strip() or _NOTHING_MORE.match(self.buffer, self.pointer))


def parse_yaml(text: str, path: Path) -> object:
    return _parse(text, path)[1]


def parse_yaml_list(text: str, path: Path, what: str) -> list[tuple[int, object]]:
    """The entries of a list, each with the line on which it starts."""
    root, entries = _parse(text, path)
    if root is None or entries is None:
        return []
    if not isinstance(entries, list):
        raise InvalidRequest(f"{path}, line {root.start_mark.line + 1}: expected {what}")
    return [(node.start_mark.line + 1, entry) for node, entry in zip(root.value, entries, strict=True)]


def _parse(text: str, path: Path) -> tuple[yaml.Node | None, object]:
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
            return None if not all_text and not node.style and node.value in _NULLS else node.value
        found: dict[str, object] = {}
        for key, item in node.value:
            where = f"{path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode) or (key.value == "<<" and not key.style):
                raise InvalidRequest(f"{where}: a key must be a plain name; `<<` merges are not supported")
            if key.value in found:
                raise InvalidRequest(f"{where}: {key.value!r} is given twice")
            inside = key.value in _ALL_TEXT and not isinstance(item, yaml.ScalarNode)
            found[key.value] = value(item, all_text or inside)
        return found

    try:
        # A last line without its newline must not change the value of a block of text.
        root = yaml.compose(text.removesuffix("\n") + "\n", _TextLoader)
        return root, root and value(root, False)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in cause:
            cause = "it has a tab where only spaces may stand"
        elif "alias" in cause:
            cause += "; put a value that starts with * in quotes"
        cause += invisible_cause(text)
    except ReaderError as error:
        line, cause = text.count("\n", 0, error.position) + 1, str(error).splitlines()[0]
    except RecursionError:
        raise InvalidRequest(f"{path} is nested too deeply") from None
    raise InvalidRequest(f"{path}, line {line}: not valid YAML: {cause}")
