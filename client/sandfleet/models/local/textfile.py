"""Read a text file as editors on any system save it."""

import codecs
import re
from pathlib import Path

from ...errors import InvalidRequest

_LIMIT = 64 * 1024 * 1024
_NEWLINE = re.compile(r"\r\n?|\n")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    if raw[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if raw[1:2] == b"\0" else "utf-8-sig"


def read_text(path: Path) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark, and end every line in a newline."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LIMIT + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > _LIMIT:
        raise InvalidRequest(f"{path} is larger than {_LIMIT >> 20} MiB")
    text = _NEWLINE.sub("\n", decode(raw, str(path)))
    if "\0" in text:  # as when PowerShell's >> adds UTF-16 to a file in UTF-8
        raise _not_text(str(path), text.partition("\0")[0])
    return re.sub("(?m)^\ufeff+", "", text)  # files that were joined have a byte-order mark at each seam


def decode(raw: bytes, source: str) -> str:
    encoding = encoding_of(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(source, error.object[: error.start].decode(encoding, "replace")) from None


def invisible_cause(text: str) -> str:
    """The end of a message about a syntax error, if the text seems to be pasted from a page."""
    if "\N{NO-BREAK SPACE}" in text:
        return "; the file has no-break spaces, which do not count as spaces"
    return "; the file has curly quotes, which do not count as quotes" if "\u201c" in text else ""


def _not_text(source: str, before: str) -> InvalidRequest:
    line = len(_NEWLINE.findall(before)) + 1
    return InvalidRequest(f"{source}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8")
