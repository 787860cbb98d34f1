"""Variables from a file of NAME=VALUE lines."""

import io
import os
import re
from pathlib import Path

from dotenv.parser import parse_stream

from ...errors import InvalidRequest
from .textfile import read_text

_NAME = re.compile(r"[\w.-]+")


def read_env_file(path: Path) -> dict[str, str]:
    """Nothing is expanded, and a name alone copies the caller's variable. No message shows a value."""
    found: dict[str, str] = {}
    for name, value, (text, start), failed in parse_stream(io.StringIO(read_text(path))):
        line = start + text.removesuffix(text.lstrip()).count("\n")
        where = f"{path}, line {line}"
        if failed or (name and not _NAME.fullmatch(name)):
            raise InvalidRequest(f"{where}: not like NAME=VALUE; a quote must close, and end its line")
        if not name:
            continue
        if name in found:
            raise InvalidRequest(f"{where}: {name!r} is given twice")
        if value is None and name not in os.environ:
            raise InvalidRequest(f"{where}: has no '=', and you have no variable of that name")
        found[name] = os.environ[name] if value is None else value
    return found
