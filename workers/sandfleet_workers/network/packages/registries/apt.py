"""Debian archives. A suite's Release file lists its indexes, and its Packages indexes list the pool's files.

Signatures pass through untouched, and the guest's apt checks them.
"""

import gzip
import lzma
import mmap
import posixpath
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from typing import BinaryIO

from sandfleet.models.spec.units import MIB

from ..downloads import RemoteFile
from ..errors import PackageError, PackageMissing, PackageUnavailable
from ..file_cache import CHUNK, CachedContent, CachedFile, FileCache
from ..indexes import IndexFormat
from ..tasks import off_loop
from ..upstreams.client import Upstream, UpstreamResponse
from .common import IndexPage, PackageRequest, SharedCache

_WORD = r"[A-Za-z0-9][\w.+~@-]{0,200}"
_LIST = re.compile(rf"dists/([a-z0-9][a-z0-9.-]{{0,63}}(?:/updates)?)/((?:{_WORD}/){{0,6}}{_WORD})", re.ASCII)
_PACKAGE = re.compile(
    rf"pool/(?:{_WORD}/){{0,6}}([a-z0-9][a-z0-9.+-]{{0,200}})_[\w.+~:%-]{{1,200}}_([a-z0-9-]{{1,20}})\.deb",
    re.ASCII,
)
_FIELD = re.compile(rb"\n(Package|Version|Filename|Size|SHA256): *(\S+)")
_SUITES = 32
_LARGEST_LIST = 1024 * MIB  # unpacked


def parse(path: str) -> PackageRequest:
    archive, _, rest = path.partition("/")
    if re.fullmatch(_WORD, archive, re.ASCII):
        if _LIST.fullmatch(rest):
            return PackageRequest(None, file=rest, archive=archive)
        if match := _PACKAGE.fullmatch(rest):
            return PackageRequest(match[1], file=rest, archive=archive)
    raise PackageMissing(
        "the cache serves only the lists and the binary packages of the fleet's apt archives"
    )


async def answer(shared: SharedCache, wanted: PackageRequest, *, granted: bool) -> IndexPage | RemoteFile:
    archive = _Archive(shared, await shared.upstream("apt", wanted.archive, granted=granted))
    assert wanted.file
    if match := _LIST.fullmatch(wanted.file):
        return await archive.index(match[1], match[2])
    return await archive.package(wanted)


def _whole(mark: bytes, raw: BinaryIO, _: UpstreamResponse) -> Iterator[bytes]:
    if mark not in (data := raw.read()):
        raise ValueError("it is something else, such as a proxy's page")
    yield data


_RELEASE = IndexFormat("*/*", 8 * MIB, partial(_whole, b"\nSHA256:"))
_SIGNATURE = IndexFormat("*/*", MIB, partial(_whole, b""))


@dataclass(frozen=True)
class _Archive:
    shared: SharedCache
    upstream: Upstream

    async def index(self, suite: str, path: str) -> IndexPage | RemoteFile:
        if path in ("InRelease", "Release", "Release.gpg"):
            return await self._signed(suite, path)
        if by_hash := re.search(r"/by-hash/SHA256/([0-9a-f]{64})\Z", f"/{path}"):
            earlier = RemoteFile(self.upstream, "list", (), ("sha256", by_hash[1]))
            if found := self.shared.store.open(earlier.key):  # the guest may hold an older Release file
                with found:
                    return earlier
        for name, file in (await self._lists(suite)).items():
            # Equal lists have one hash, but a mirror that fills on demand may be current only in this folder.
            if path in (name, _by_hash(name, file.digest[1] if file.digest else "")):
                return file
        raise PackageMissing(f"the Release file of {suite} does not list it")

    async def package(self, wanted: PackageRequest) -> RemoteFile:
        """A request names no suite, so those that guests have asked for are searched, the latest first."""
        assert wanted.file
        failure: PackageError | None = None
        for suite in self._suites():
            try:
                for listing in _packages_for(wanted.file, await self._lists(suite)):
                    with await self._catalogue(listing) as catalogue:
                        found = await off_loop(partial(_look_up, catalogue, wanted.file))
                    if found and found[0] == wanted.name:
                        _, version, sha256, size = found
                        digest = ("sha256", sha256.lower())
                        link = "./" + wanted.file.replace("%", "%25").replace("+", "%2b")
                        return RemoteFile(self.upstream, wanted.file, (link,), digest, int(size), version)
            except PackageMissing:
                continue
            except PackageError as error:
                failure = error
        raise failure or PackageMissing("no current package list has this file; run apt-get update")

    async def _signed(self, suite: str, name: str) -> IndexPage:
        kind = _SIGNATURE if name.endswith(".gpg") else _RELEASE
        try:
            stored = await self.shared.indexes.open(self.upstream, f"dists/{suite}/{name}", kind)
        except PackageUnavailable:
            # We may have only Release, which apt takes only once it is told that the others do not exist.
            if name != "Release" and suite in self._suites():
                with await self.shared.indexes.open(self.upstream, f"dists/{suite}/Release", kind):
                    raise PackageMissing("this suite has only Release") from None
            raise
        with stored:
            data = await off_loop(stored.read)
        if suite not in self._suites()[:4]:
            self._remember(suite)
        return IndexPage("text/plain", stored, iter([data]))

    def _suites(self) -> list[str]:
        """In memory too, as the cache may yield its files between an `apt-get update` and the install."""
        known, key = self.shared.apt_suites, self.upstream.key
        if key not in known and (stored := self.shared.store.open(f"suites {key}")):
            with stored:
                known[key] = stored.read().decode().split()
        return known.get(key, [])

    def _remember(self, suite: str) -> None:
        # On the event loop, so that two guests cannot lose each other's suite. It is small and rare.
        suites = list(dict.fromkeys([suite, *self._suites()]))[:_SUITES]
        self.shared.apt_suites[self.upstream.key] = suites
        with closing(self.shared.store.draft()) as draft:
            draft.write(" ".join(suites).encode())
            draft.keep(f"suites {self.upstream.key}", {})

    async def _lists(self, suite: str) -> dict[str, RemoteFile]:
        release = partial(self.shared.indexes.open, self.upstream, kind=_RELEASE)
        try:
            stored = await release(f"dists/{suite}/InRelease")
        except (PackageMissing, PackageUnavailable):
            stored = await release(f"dists/{suite}/Release")
        with stored:
            return await off_loop(lambda: self._read_release(suite, stored.read().decode(errors="replace")))

    def _read_release(self, suite: str, text: str) -> dict[str, RemoteFile]:
        by_hash, lists = "\nAcquire-By-Hash: yes" in text, {}
        for sha256, size, name in re.findall(r"\n ([0-9a-f]{64}) +([0-9]{1,15}) (\w[\w./+@-]*)", text):
            # By its hash, a list is the same one even while the mirror is being updated.
            paths = (_by_hash(name, sha256), name) if by_hash else (name,)
            links, title = tuple(f"./dists/{suite}/{path}" for path in paths), f"dists/{suite}/{name}"
            lists[name] = RemoteFile(self.upstream, "list", links, ("sha256", sha256), int(size), title=title)
        return lists

    async def _catalogue(self, listing: RemoteFile) -> CachedFile:
        key = f"catalogue {listing.key}"

        async def make() -> None:
            async with self.shared.downloads.whole(listing) as download:
                packed = CachedContent(download.file, download.size)
                try:
                    await off_loop(partial(_write_catalogue, self.shared.store, key, packed), download.size)
                except (ValueError, EOFError, lzma.LZMAError, gzip.BadGzipFile, zlib.error):
                    raise PackageError("a package list of the apt upstream is damaged or too large") from None

        if stored := self.shared.store.open(key):
            return stored
        await self.shared.flights.join(key, make)
        return self.shared.store.require(key)


def _by_hash(name: str, sha256: str) -> str:
    return posixpath.join(posixpath.dirname(name), "by-hash/SHA256", sha256)


def _packages_for(path: str, lists: dict[str, RemoteFile]) -> Iterator[RemoteFile]:
    """The Packages indexes that could list this file of the pool."""
    architecture = path.removesuffix(".deb").rpartition("_")[2]
    found = (re.fullmatch(r"(.+)/binary-[\w-]+/Packages(\.xz|\.gz)?", name) for name in lists)
    components = list(dict.fromkeys(match[1] for match in found if match))
    for component in [each for each in components if f"/{each}/" in path] or components:
        for folder in ("amd64", "all") if architecture == "all" else (architecture,):
            names = (f"{component}/binary-{folder}/Packages{ending}" for ending in (".xz", ".gz", ""))
            with suppress(StopIteration):
                yield next(lists[name] for name in names if name in lists)


def _unpacked(packed: CachedContent) -> BufferedIOBase:
    magic = packed.read(2)
    packed.seek(0)
    if magic == b"\x1f\x8b":
        return gzip.GzipFile(fileobj=packed)
    return lzma.LZMAFile(packed) if magic == b"\xfd7" else packed  # type: ignore[arg-type]


def _write_catalogue(store: FileCache, key: str, packed: CachedContent) -> None:
    """A line for each package: its file, name, version, SHA-256 and size."""
    with closing(store.draft()) as draft:
        draft.write(b"\n")
        for stanza in _stanzas(_unpacked(packed)):
            fields = dict(_FIELD.findall(b"\n" + stanza))
            if len(fields) == 5 and fields[b"Size"].isdigit():
                names = (b"Filename", b"Package", b"Version", b"SHA256", b"Size")
                draft.write(b" ".join(fields[name] for name in names).removeprefix(b"./") + b"\n")
        draft.keep(key, {})


def _stanzas(file: BufferedIOBase) -> Iterator[bytes]:
    rest, total = b"", 0
    while chunk := file.read(CHUNK):
        *whole, rest = (rest + chunk).split(b"\n\n")
        total += len(chunk)
        if total > _LARGEST_LIST or len(rest) > 4 * MIB:
            raise ValueError("too large")
        yield from whole
    yield rest


def _look_up(catalogue: CachedFile, path: str) -> list[str] | None:
    with mmap.mmap(catalogue.file.fileno(), catalogue.size, prot=mmap.PROT_READ) as text:
        if (start := text.find(f"\n{path} ".encode())) < 0:
            return None
        return text[start : text.find(b"\n", start + 1)].decode("ascii", "replace").split(" ")[1:]
