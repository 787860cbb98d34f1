"""Builds each script of `lua/` into one text. Redis has no `require`, so shared code is put in front."""

import functools
import hashlib
import re
from importlib.resources import files

# The files of `lua/lib/`. Each may use only those before it.
_LIBRARIES = (
    "base events charges parts quotas records holds lanes batches assignments endings attempts leases"
)
_COMMENT_OR_STRING = re.compile(r"--.*|'[^'\n]*'")
_NAME = re.compile(r"(?<!\w\.)\b\w+")  # not a field
_DEFINITION = re.compile(r"^local (?:function )?(\w+)", re.MULTILINE)


def _read(name: str) -> str:
    return (files(__package__) / f"lua/{name}.lua").read_text()


@functools.cache
def build(name: str) -> tuple[str, str]:
    """The script, after each library that defines a name which it needs; and the SHA-1 of all that."""
    text = _read(name)
    for library in (_read(f"lib/{each}") for each in reversed(_LIBRARIES.split())):
        if set(_DEFINITION.findall(library)).intersection(_NAME.findall(_COMMENT_OR_STRING.sub("", text))):
            text = library + text
    return text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()
