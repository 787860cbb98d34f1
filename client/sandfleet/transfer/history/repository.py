"""Choose a checkout's commits and refs, and lay out its `.git` with those of its submodules."""

import io
import math
import os
import posixpath
import re
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...errors import InvalidRequest
from ..checkout import NO_TIME, git
from . import index, packs, settings
from .packs import GitPack, lines

_FOLDERS = ("", "hooks", "info", "objects", "objects/info", "objects/pack", "refs", "refs/heads", "refs/tags")


class _Ref(NamedTuple):
    object: bytes
    commit: bytes  # differs from `object` for an annotated tag
    target: bytes  # of a symbolic ref, such as origin/HEAD
    upstream: bytes


def parse_depth(given: object) -> float:
    """A job file and a flag give it as text."""
    text = str(given).strip().lower()
    if text == "all":
        return math.inf
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
        raise InvalidRequest(f"git history {given!r:.70}: give a number of commits, 1 or more, or `all`")
    return int(text)


def archives(folder: Path, depth: float) -> tuple[bytes | GitPack, ...]:
    """The tar files that make `.git` when they are unpacked in the checkout's folder."""
    files: dict[str, bytes | None] = {}
    found = _lay_out(folder, depth, "", ".git", files)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.mtime, member.size = NO_TIME, len(data or b"")
            if data is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member, io.BytesIO(data or b""))
    return buffer.getvalue(), *found


def _lay_out(
    folder: Path, depth: float, tree: str, git_folder: str, files: dict[str, bytes | None]
) -> list[GitPack]:
    """Add one repository to `files`, where None is a folder. `tree` is the path of its working tree."""
    algorithm, prefix = _ask(folder, "--show-object-format"), _ask(folder, "--show-prefix")
    head = git(folder, "rev-parse", "--quiet", "--verify", "HEAD", may_lack=True).split()
    branch = git(folder, "symbolic-ref", "--quiet", "HEAD", may_lack=True).strip()
    refs = _refs(folder)
    upstream = refs[branch].upstream if branch in refs else b""
    # In a history that is cut short, git could not count how far a newer upstream is ahead.
    tips = [*head, refs[upstream].commit] if upstream in refs and depth == math.inf else head
    parents = _parents(folder, tips)
    commits = within(depth, tips, parents)
    refs = {name: ref for name, ref in refs.items() if ref.commit in commits}
    shallow = _shallow(folder) & commits | {each for each in commits if not commits.issuperset(parents[each])}

    entries = index.read(folder, algorithm)
    staged = [entry.object for entry in entries if entry.mode != index.SUBMODULE]
    tags = [ref.object for ref in refs.values() if ref.object != ref.commit]
    if prefix:
        objects, replaced = packs.of_subfolder(folder, algorithm, sorted(commits), tags, staged)
    else:
        objects, replaced = packs.of_tree(folder, sorted(commits), tags, staged), {}
    shallow |= {replaced[commit] for commit in shallow & replaced.keys()}

    tracking = branch.removeprefix(b"refs/heads/") if upstream in refs else None
    config = settings.for_guest(settings.read(folder), tracking)
    config |= settings.of_format(algorithm, complete=objects.complete)
    if tree:
        # Both paths start at the checkout's folder; the slash keeps the runner's working folder out of it.
        config[b"core.worktree"] = os.fsencode(posixpath.relpath(f"/{tree}", f"/{git_folder}"))
        files[f"{tree}/.git"] = os.fsencode(f"gitdir: {posixpath.relpath(f'/{git_folder}', f'/{tree}')}\n")
    own: dict[str, bytes | None] = {
        **dict.fromkeys(_FOLDERS),
        **_ref_files(refs, branch, replaced),
        **({"shallow": lines(sorted(shallow))} if shallow else {}),
        "HEAD": lines([b"ref: " + branch] if branch else head),
        "config": settings.render(config),
        "index": index.render(entries, algorithm),
    }
    files |= {f"{git_folder}/{name}".rstrip("/"): data for name, data in own.items()}

    store = (folder / _ask(folder, "--git-path", "objects")).resolve()
    found = list(packs.split(objects, store, algorithm, git_folder))
    for path in sorted({os.fsdecode(entry.path) for entry in entries if entry.mode == index.SUBMODULE}):
        inner = folder.resolve() / path
        if inner.resolve() == inner and (inner / ".git").exists():  # a link could lead anywhere
            found += _lay_out(inner, depth, posixpath.join(tree, path), f"{git_folder}/modules/{path}", files)
    return found


def _ask(folder: Path, *question: str) -> str:
    return os.fsdecode(git(folder, "rev-parse", *question).removesuffix(b"\n"))


def _refs(folder: Path) -> dict[bytes, _Ref]:
    """Branches and tags, and so no stash, notes or pull requests."""
    fields = "--format=%(refname) %(objectname) %(symref) %(upstream)"
    listed = git(folder, "for-each-ref", fields, "refs/heads", "refs/remotes", "refs/tags")
    rows = [line.split(b" ") for line in listed.splitlines()]
    peeled = git(folder, "cat-file", "--batch-check=%(objectname)", stdin=lines(r[1] + b"^{}" for r in rows))
    return {
        name: _Ref(object_, commit, target, upstream)
        for (name, object_, target, upstream), commit in zip(rows, peeled.splitlines(), strict=True)
    }


def _parents(folder: Path, tips: list[bytes]) -> dict[bytes, list[bytes]]:
    listed = git(folder, "rev-list", "--parents", "--stdin", stdin=lines(tips))
    return {commit: parents for commit, *parents in map(bytes.split, listed.splitlines())}


def within(depth: float, tips: list[bytes], parents: Mapping[bytes, list[bytes]]) -> set[bytes]:
    """The commits that `git clone --depth` would take: it counts along each side of a merge."""
    found: set[bytes] = set()
    level = set(tips)
    while level and depth > 0:
        found |= level
        level, depth = {parent for commit in level for parent in parents[commit]} - found, depth - 1
    return found


def _shallow(folder: Path) -> set[bytes]:
    """The commits whose parents the runner lacks."""
    path = folder / _ask(folder, "--git-path", "shallow")
    return set(path.read_bytes().split()) if path.exists() else set()


def _ref_files(
    refs: Mapping[bytes, _Ref], branch: bytes, replaced: Mapping[bytes, bytes]
) -> dict[str, bytes]:
    packed = {name: ref.object for name, ref in refs.items() if not ref.target}
    packed |= {b"refs/replace/" + commit: name for commit, name in replaced.items()}
    loose = {name: b"ref: " + ref.target for name, ref in refs.items() if ref.target in refs}
    if branch in packed:  # build scripts read this file, or watch it
        loose[branch] = packed.pop(branch)
    return {os.fsdecode(name): lines([text]) for name, text in loose.items()} | {
        "packed-refs": lines(b"%s %s" % (packed[name], name) for name in sorted(packed))
    }
