"""Read a job or a policy from a YAML or JSON file, and a batch's jobs from JSON Lines or a list in either."""

import io
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, cast

from sandfleet.errors import InvalidRequest
from sandfleet.models.local import textfile
from sandfleet.models.local.yaml_file import parse_yaml, parse_yaml_list
from sandfleet.models.spec.inputs import JOB, S3, UPLOAD, default_path

STDIN = Path("-")
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_JOBS = "a JSON object on each line, or a YAML list of jobs such as `- command: echo hi`"


def load_mapping(path: Path, what: str) -> dict[str, Any]:
    """`no`, `8080` and `1.10` stay text as typed. The model converts what it must."""
    text = textfile.read_text(path)
    fields = _from_json(text, path) if path.suffix.lower() == ".json" else parse_yaml(text, path)
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{path} must hold {what}")
    return fields


def load_job(path: Path) -> dict[str, Any]:
    return _located(load_mapping(path, "the fields of one job, such as `command: echo hi`"), path)


def read_jobs(path: Path) -> Iterator[tuple[int, Callable[[], dict[str, Any]]]]:
    """The line of each job, and a function that gives its fields or says what is wrong with them."""
    opened = cast(io.BufferedReader, sys.stdin.buffer) if path == STDIN else None
    lines: Iterator[tuple[int, str]] = enumerate(textfile.read_lines(path, opened), 1)
    start, first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    lines = itertools.chain([(start, first)], lines)
    if first.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        return ((number, partial(parse_line, line.strip(), path)) for number, line in lines if line.strip())
    text = "\n" * (start - 1) + textfile.join_lines((line for _, line in lines), path)
    return ((number, partial(_entry, entry, path)) for number, entry in _list_entries(text, path))


def _list_entries(text: str, path: Path) -> Iterable[tuple[int, object]]:
    if isinstance(entries := _from_json(text, path), list):
        return zip(_entry_lines(text), entries, strict=False)
    return parse_yaml_list(text, path, _JOBS)


def _entry_lines(json_list: str) -> Iterator[int]:
    """The line on which each entry starts."""
    depth, line, counted = 0, 1, 0
    for token in re.finditer(rf'{_JSON_STRING}|[][{{}}]|[^][{{}}",\s]+', json_list):
        if token[0] in ("]", "}"):
            depth -= 1
        elif depth == 1:
            line, counted = line + json_list.count("\n", counted, token.start()), token.start()
            yield line
        depth += token[0] in ("[", "{")


def _entry(entry: object, path: Path) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise InvalidRequest("each entry must hold the fields of one job, such as `- command: echo hi`")
    return _located(entry, path)


def parse_line(line: str, path: Path) -> dict[str, Any]:
    """One object of a JSON Lines file. The caller adds the file and the line to an error."""
    if not (line.startswith("{") and line.endswith("}")):
        raise InvalidRequest('each line must be one whole JSON object, such as {"command": "echo hi"}')
    try:
        return _located(_loads(line), path)
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"not valid JSON: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise InvalidRequest("is nested too deeply") from None


def _located(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    if inputs := fields.get("inputs"):
        fields["inputs"] = [
            _beside(path, item) for item in (inputs if isinstance(inputs, list) else [inputs])
        ]
    if isinstance(grade := fields.get("grade"), dict):
        _located(grade, path)
    return fields


def _loads(text: str) -> Any:
    def mapping(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for name, value in pairs:
            if name in found:
                raise InvalidRequest(f"{name!r} is given twice")
            found[name] = str(value).lower() if isinstance(value, bool) else value
        return found

    return json.loads(text, object_pairs_hook=mapping, parse_float=_without_exponent, parse_int=str)


def _from_json(text: str, path: Path) -> object:
    """None if it may be YAML. PyYAML reads most JSON too, but not its nulls, exponents and escaped emoji."""
    try:
        return _loads(text)
    except RecursionError:
        raise InvalidRequest(f"{path} is nested too deeply") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}, line {_line_of_repeat(text)}: {error}") from None
    except json.JSONDecodeError as error:
        if path.suffix.lower() != ".json":
            return None
        cause = f"{error.msg} (column {error.colno}){textfile.invisible_cause(text)}"
        raise InvalidRequest(f"{path}, line {error.lineno}: not valid JSON: {cause}") from None


def _line_of_repeat(text: str) -> int:
    """The parser tells no positions. It complains of the first object to end that has a name twice."""
    objects: list[tuple[set[str], list[int]]] = []
    for token in re.finditer(rf"[{{}}]|({_JSON_STRING})\s*(:)?", text):
        if token[0] == "{":
            objects.append((set(), []))
        elif token[0] == "}" and (repeats := objects.pop()[1]):
            return text.count("\n", 0, repeats[0]) + 1
        elif token[2]:
            names, repeats = objects[-1]
            if (name := json.loads(token[1])) in names:
                repeats.append(token.start())
            names.add(name)
    return 1


def _without_exponent(number: str) -> str:
    """Programs that write JSON may spell 1024 as 1.024e3."""
    return f"{Decimal(number):f}" if re.search(r"e[+-]?\d{1,2}$", number, re.IGNORECASE) else number


def _beside(file: Path, item: object) -> object:
    """A local source starts at the file's folder, so that the file works from anywhere."""
    entry = {"source": item} if isinstance(item, str) else item
    if not isinstance(entry, dict) or not isinstance(source := entry.get("source"), str):
        return item
    if not source or source.startswith((S3, UPLOAD, JOB)):
        return item
    path = entry.get("path") or default_path(source)
    return {**entry, "source": str(file.parent / os.path.expanduser(source)), "path": path}
