"""The paths of HTTP requests, in a form that every server reads alike."""

import re
import unicodedata
from urllib.parse import unquote

_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
# Some servers take each of these for a separator or the end of the path, or decode it once more.
_SPECIAL = re.compile(r"[/\\;?#%\x00-\x1f\x7f]")


def normal_path(path: str) -> str:
    """With one spelling for each character. Raises ValueError if servers differ on what it names."""
    if not (path.startswith("/") and path.isascii()):
        raise ValueError("is not ASCII that starts with /")
    if "//" in path:
        raise ValueError("has a doubled slash")
    for segment in path.split("/"):
        try:
            text = unicodedata.normalize("NFKC", unquote(segment, errors="strict"))
        except UnicodeError:
            raise ValueError("has an escape that is not UTF-8") from None
        if special := _SPECIAL.search(text):
            raise ValueError(f"has {special[0]!r} within a segment")
        if text.endswith(".") or text != text.strip():  # Windows drops both
            raise ValueError("has a dot segment, or one that ends in a dot or has space around it")
    return _ESCAPE.sub(_spelled_once, path)


def _spelled_once(escape: re.Match[str]) -> str:
    return plain if _UNRESERVED.fullmatch(plain := unquote(escape[0])) else escape[0].upper()
