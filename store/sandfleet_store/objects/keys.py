"""Which keys and bucket names are allowed."""

import re

from sandfleet.errors import InvalidRequest

# The folder store keeps unfinished uploads under this name, so no store may use it in a key.
UPLOADS = ".uploads"

_MAX_KEY = 1024  # bytes, as in S3
_MAX_NAME = 255  # bytes, as in Linux file systems
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")


def check_foreign_key(key: str) -> None:
    """Allow whatever S3 allows, except dot segments.

    Some servers and proxies resolve those, which would lead out of a granted prefix.
    """
    if not key or _UNSTORABLE.search(key) or len(key.encode()) > _MAX_KEY:
        raise _invalid(key, f"it must be 1 to {_MAX_KEY} bytes of UTF-8 text")
    if {".", ".."} & set(re.split(r"[/\\]", key)):
        raise _invalid(key, "it may not have '.' or '..' between slashes")


def check_key(key: str) -> None:
    """Allow only keys that mean the same in a folder and in a bucket."""
    check_foreign_key(key)
    names = key.split("/")
    if "" in names:
        raise _invalid(key, "it may not start or end with a slash, or have two in a row")
    if _CONTROL.search(key):
        raise _invalid(key, "it may not contain control characters")
    if any(len(name.encode()) > _MAX_NAME for name in names):
        raise _invalid(key, f"it may have at most {_MAX_NAME} bytes between slashes")
    if names[0] == UPLOADS:
        raise _invalid(key, f"the name {UPLOADS} is reserved")


def check_bucket(bucket: str) -> None:
    if not _BUCKET.fullmatch(bucket):
        raise InvalidRequest(f"{bucket!r} is not a bucket name: use letters, digits, dots and hyphens.")


def _invalid(key: str, rule: str) -> InvalidRequest:
    return InvalidRequest(f"{key[:200]!r} is not a valid object key: {rule}.")
