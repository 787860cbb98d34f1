"""Builds each script of `lua/` into one text. Redis has no `require`, so shared code is put in front."""

import functools
import hashlib
import re
from importlib.resources import files

# The files of `lua/lib/`. Each may use only those before it.
_LIBRARIES = (
    "base undo backups events metrics usage charges parts quotas records holds lanes items batches "
    "assignments volumes lines endings waiting attempts leases changes pauses tags saved_runs"
)
# The end of a job releases those that wait for it, in the same script but after that has made its own change.
_WITH_FOLLOW_UP = "local reply = (function()\n{}end)()\nfollow_up()\nreturn reply\n"
_COMMENT_OR_STRING = re.compile(r"--.*|'[^'\n]*'")
_NAME = re.compile(r"(?<!\w\.)\b\w+")  # not a field
_DEFINITION = re.compile(r"^local (?:function )?(\w+)", re.MULTILINE)


def _read(name: str) -> str:
    return (files(__package__) / f"lua/{name}.lua").read_text()


@functools.cache
def build(name: str) -> tuple[str, str]:
    """The script, after each library that defines a name which it needs; and the SHA-1 of all that."""
    if _read("lib/endings") in (text := _with_libraries(_read(name))):
        text = _with_libraries(_WITH_FOLLOW_UP.format(_read(name)))
    return text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


def _with_libraries(text: str) -> str:
    for library in (_read(f"lib/{each}") for each in reversed(_LIBRARIES.split())):
        if set(_DEFINITION.findall(library)).intersection(_NAME.findall(_COMMENT_OR_STRING.sub("", text))):
            text = library + text
    return text
