"""The guest's `.git/config`. Only settings that are named here reach it."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..checkout import git

Settings = dict[bytes, bytes]

# These decide what `git status` shows.
_COPIED = re.compile(
    rb"core\.(autocrlf|eol|filemode|symlinks)|status\.showuntrackedfiles|diff\.ignoresubmodules"
    rb"|submodule\.[^:]+\.ignore"
)
# Where git takes a remote's name, it also takes a URL.
_REMOTE = re.compile(rb"remote\.([^:@]+)\.url")
_URL = re.compile(rb"(?i)(https?|git|ssh)://(?:([^/?#:]*)(?::[^/?#]*)?@)?([^@?#]+)(?:[?#][^@]*)?")
_SCP_LIKE = re.compile(rb"([\w.-]+@)?[\w.-]{2,}:(?!:|//)[^@?#]+")


def read(folder: Path) -> Settings:
    """All that hold in the folder, from any file."""
    found: Settings = {}
    for entry in git(folder, "config", "-z", "--list").split(b"\0")[:-1]:
        key, has_value, value = entry.partition(b"\n")
        if not (key in found and _REMOTE.fullmatch(key)):  # git fetches from the first
            found[key] = value if has_value else b"true"
    return found


def of_format(algorithm: str, *, complete: bool = True) -> Settings:
    extensions = {} if algorithm == "sha1" else {b"extensions.objectformat": algorithm.encode()}
    if not complete:
        extensions[b"extensions.partialclone"] = b"not-sent"  # no such remote exists, so git dials nothing
    return {b"core.repositoryformatversion": b"1" if extensions else b"0", **extensions}


def public_url(url: bytes) -> bytes | None:
    """Without login and query. None for a local path, a helper's command, or a URL that is not plain."""
    if found := _URL.fullmatch(url):
        scheme, user, rest = found.groups()
        return b"%s://%s%s" % (scheme, user + b"@" if user and scheme == b"ssh" else b"", rest)
    return url if _SCP_LIKE.fullmatch(url) else None


def for_guest(runner: Settings, tracking: bytes | None) -> Settings:
    """`tracking` is the current branch, if the guest gets its upstream."""
    kept = {key: value for key, value in runner.items() if _COPIED.fullmatch(key)}
    remotes = {found[1]: runner[found[0]] for found in map(_REMOTE.fullmatch, runner) if found}
    for name, url in remotes.items():
        kept[b"remote.%s.fetch" % name] = b"+refs/heads/*:refs/remotes/%s/*" % name
        if public := public_url(url):
            kept[b"remote.%s.url" % name] = public
    if tracking and runner.get(b"branch.%s.remote" % tracking) in (*remotes, b"."):
        kept |= {key: runner[key] for key in (b"branch.%s.remote" % tracking, b"branch.%s.merge" % tracking)}
    return kept | {b"core.bare": b"false", b"submodule.active": b"."}


def render(settings: Mapping[bytes, bytes]) -> bytes:
    text, last = b"", b""
    for key, value in sorted(settings.items()):
        section, _, rest = key.partition(b".")
        subsection, _, name = rest.rpartition(b".")
        head = b"[%s %s]\n" % (section, _quoted(subsection)) if subsection else b"[%s]\n" % section
        plain = re.fullmatch(rb"[\w.:/@*+-]+", value)
        text += b"%s\t%s = %s\n" % (head if head != last else b"", name, value if plain else _quoted(value))
        last = head
    return text


def _quoted(text: bytes) -> bytes:
    return b'"%s"' % text.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
