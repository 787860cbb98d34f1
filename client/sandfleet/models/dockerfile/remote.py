"""The sources of ADD that are not in the context: files at a URL, and Git repositories."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from ...errors import InvalidRequest

_REMOTE = re.compile(r"(https?|git|ssh)://|[\w-]+@[\w.-]+:")
_GIT_OPTIONS = ("ref", "tag", "branch", "subdir", "checksum", "commit", "keep-git-dir", "submodules")
_IGNORED_OPTIONS = ("mtime", "fetch-by-commit")


@dataclass(frozen=True)
class UrlSource:
    url: str
    host: str
    name: str  # of the file
    sha256: str  # empty if any content will do


@dataclass(frozen=True)
class GitSource:
    url: str
    host: str
    ref: str  # empty for the default branch
    folder: str
    commit: str  # what the commit's hash must start with
    keeps_git_dir: bool
    submodules: bool


RemoteSource = UrlSource | GitSource


def is_remote(source: str) -> bool:
    return bool(_REMOTE.match(source))


def parse_remote(source: str, checksum: str, keep_git_dir: bool | None) -> RemoteSource:
    if not source.startswith(("http://", "https://", "git://")):
        raise InvalidRequest("a build has no SSH agent to fetch that with; use the https:// address")
    try:
        parts = urlsplit(source)
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host:
        raise InvalidRequest(f"{source!r:.200} is not a URL")
    if parts.scheme == "git" or parts.path.endswith(".git"):
        return _git_source(parts, host, checksum, keep_git_dir)
    if checksum and not re.fullmatch(r"sha256:[0-9a-f]{64}", checksum):
        raise InvalidRequest("--checksum of a URL takes sha256: and 64 hexadecimal digits")
    name = posixpath.basename(unquote(parts.path).rstrip("/"))
    name = "__unnamed__" if name in ("", ".", "..") or "\0" in name else name
    return UrlSource(source, host, name, checksum.removeprefix("sha256:"))


def _git_source(parts: SplitResult, host: str, checksum: str, keep_git_dir: bool | None) -> GitSource:
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if unknown := sorted(options.keys() - {*_GIT_OPTIONS, *_IGNORED_OPTIONS}):
        raise InvalidRequest(f"a Git URL has no option {unknown[0]!r:.70}; it has {', '.join(_GIT_OPTIONS)}")
    ref, _, folder = unquote(parts.fragment).partition(":")
    named = [
        f"refs/{kind}/{options[name].removeprefix(f'refs/{kind}/')}"
        for name, kind in (("tag", "tags"), ("branch", "heads"))
        if name in options
    ]
    ref = _only("ref", ref, options.get("ref"), *named)
    folder = _only("folder", folder, options.get("subdir"))
    commit = _only("checksum", checksum, options.get("checksum"), options.get("commit"))
    if not re.fullmatch(r"[0-9a-fA-F]{0,64}", commit):
        raise InvalidRequest("--checksum of a Git repository takes a commit's hash, or the start of one")
    if ref.startswith("-") or "\0" in ref + folder:
        raise InvalidRequest(f"{parts.fragment or parts.query!r:.100} names no branch, tag or commit")
    if "keep-git-dir" in options:
        keep_git_dir = parse_bool("keep-git-dir", options["keep-git-dir"] or "true")
    return GitSource(
        parts._replace(query="", fragment="").geturl(),
        host,
        ref,
        posixpath.normpath(f"/{folder}").lstrip("/"),
        commit.lower(),
        bool(keep_git_dir),
        parse_bool("submodules", options.get("submodules") or "true"),
    )


def _only(what: str, *values: str | None) -> str:
    if len(given := {each for each in values if each}) > 1:
        raise InvalidRequest(f"the repository's {what} is given twice, with different values")
    return "".join(given)


def parse_bool(name: str, text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise InvalidRequest(f"{name} takes true or false, not {text!r:.70}")
    return text.lower() in ("1", "t", "true")
