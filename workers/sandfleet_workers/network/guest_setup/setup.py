"""Writes a guest's files, with only such calls as the agent in any stored snapshot knows."""

import asyncio
import hashlib
import io
import tarfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, closing, suppress
from functools import partial
from pathlib import Path

import certifi

from sandfleet.models.spec.network import Network

from ...guest import Guest, GuestContext, GuestError, once
from . import containers, tools
from .certificates import bundle_with, hashed_name, keystore_with

_ROOT = GuestContext("/", "0:0")
_USUAL_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_RED_HAT_BUNDLE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
_BUNDLES = (_USUAL_BUNDLE, _RED_HAT_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_KEYSTORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts")
# The system's own tools make the bundles anew from these.
_ANCHOR = "/usr/local/share/ca-certificates/sandfleet.crt"
_RED_HAT_ANCHOR = "/etc/pki/ca-trust/source/anchors/sandfleet.crt"
_LINK, _ALPINE_LINK = "/etc/ssl/certs/sandfleet.pem", "/etc/ssl/certs/ca-cert-sandfleet.pem"
_FORGET = 'rm -f "$@"; if command -v update-ca-trust; then update-ca-trust; fi'
_LARGEST = 2 * 2**20


class GuestSetup:
    """`authority` is the tenant's, if the gateway ends any TLS. `others` are the operator's certificates."""

    def __init__(self, network: Network, authority: bytes, others: bytes) -> None:
        self._network, self._authority, self._added = network, authority, others + authority
        self._npmrc = tools.NPMRC if "npm" in network.packages else ()
        self._own: list[str] = []
        self._edited: dict[str, bytes] = {}

    @property
    def digest(self) -> str:
        """Of all that decides its files."""
        facts = repr((self._added, sorted(self._network.packages), bool(self._network.allow)))
        return hashlib.sha256(facts.encode()).hexdigest()

    def variables(self) -> dict[str, str]:
        env = dict(tools.TRUST_VARIABLES) if self._added else {}
        for registry in self._network.packages:
            env |= tools.VARIABLES.get(registry, {})
        return env

    async def apply(self, guest: Guest, *, from_snapshot: bool = False, changed: bool = False) -> None:
        """`changed` is for a sandbox that had another network. A job with no `allow` is spared the time."""
        if changed or (from_snapshot and self._network.allow):
            await self._remove_earlier(guest)
        if not self._added:
            return
        found = await _read_all(guest, [*_BUNDLES, *_KEYSTORES, *self._npmrc])
        bundles = {path: found[path] for path in _BUNDLES if path in found} or {_USUAL_BUNDLE: b""}
        edited = {path: bundle_with(self._added, text) for path, text in bundles.items() if text is not None}
        edited |= {
            path: keystore_with(self._authority, jks) for path in _KEYSTORES if (jks := found.get(path))
        }
        for path in self._npmrc:
            if (config := found.get(path, b"")) is not None:
                edited[path] = tools.npmrc_with_trust(config)
        own = self._own_files(next(filter(None, bundles.values()), b""), red_hat=_RED_HAT_BUNDLE in found)
        self._own, self._edited = list(own), edited
        await guest.unpack(_ROOT, "/", once(_archive(own)))
        await _write_changed(guest, edited, found)

    async def apply_to_containers(
        self, guest: Guest, secrets: Mapping[str, str], *, has_earlier: bool
    ) -> None:
        """For a guest that has the `docker` template's programs, and perhaps an earlier grant."""
        if self._added or secrets or has_earlier:
            await containers.grant(guest, self._added, self._network.packages, secrets)

    async def withdraw(self, guest: Guest) -> list[str]:
        """Undo `apply` for a VM whose changes become a layer, and return the paths to leave out of that."""
        if not self._added:
            return []
        undo: dict[str, Callable[[bytes], bytes]] = dict.fromkeys(self._npmrc, tools.npmrc_without_trust)
        undo |= dict.fromkeys(_BUNDLES, partial(bundle_with, b""))
        undo |= dict.fromkeys(_KEYSTORES, partial(keystore_with, b""))
        found = await _read_all(guest, undo)
        untouched = [path for path, content in self._edited.items() if found.get(path) == content]
        if any(path in found and path not in untouched for path in _BUNDLES):
            await self._forget_anchor(guest)
            found = await _read_all(guest, undo)
        # Also those that are left out, since one may be a link to a file that is not.
        await _write_changed(guest, {path: undo[path](text) for path, text in found.items() if text}, found)
        return [*self._own, *untouched, _ALPINE_LINK]

    async def _remove_earlier(self, guest: Guest) -> None:
        """What another network needed: apt would ask a proxy that is gone, and npm trust only the gateway."""
        others = [registry for registry in tools.FILES if registry not in self._network.packages]
        settings = [path for registry in others for path in tools.FILES[registry]]
        npmrc = () if self._npmrc else tools.NPMRC
        anchors = () if self._authority else (_ANCHOR, _RED_HAT_ANCHOR)
        found = await _read_all(guest, [*settings, *npmrc, *anchors, tools.ADDED])
        files = {path: b"" for path in settings if b"sandfleet" in (found.get(path) or b"")}
        files |= {path: tools.npmrc_without_trust(text) for path in npmrc if (text := found.get(path))}
        files |= {path: b"" for path in anchors if found.get(path)}
        if found.get(tools.ADDED) and not self._added:
            found |= await _read_all(guest, [*_BUNDLES, *_KEYSTORES])
            bundles = {path: bundle_with(b"", text) for path in _BUNDLES if (text := found.get(path))}
            files |= {path: keystore_with(b"", jks) for path in _KEYSTORES if (jks := found.get(path))}
            # Processes that are running still have the variables which name these two.
            usual = next(filter(None, bundles.values()), b"") or Path(certifi.where()).read_bytes()
            files |= bundles | {tools.BUNDLE: usual, tools.ADDED: b""}
        await _write_changed(guest, files, found)

    def _own_files(self, image_bundle: bytes, *, red_hat: bool) -> dict[str, bytes | Path]:
        """A `Path` is the target of a link."""
        bundle = self._added
        # Most programs take one bundle in place of their own. They parse it at each start, so it has the
        # image's authorities only where there is somebody besides the gateway to talk to.
        if self._network.allow:
            bundle += bundle_with(b"", image_bundle) or Path(certifi.where()).read_bytes()
        texts = dict([tools.SUDOERS])
        for registry in self._network.packages:
            texts |= tools.FILES.get(registry, {})
        files: dict[str, bytes | Path] = {path: text.encode() for path, text in texts.items()}
        files |= {tools.ADDED: self._added, tools.BUNDLE: bundle}
        if self._authority and red_hat:
            files[_RED_HAT_ANCHOR] = self._authority
        elif self._authority:
            files |= {_ANCHOR: self._authority, _LINK: Path(_ANCHOR)}
            files[f"/etc/ssl/certs/{hashed_name(self._authority)}"] = Path(Path(_LINK).name)
        return files

    async def _forget_anchor(self, guest: Guest) -> None:
        """The system's tools have run, and Red Hat's copy an anchor into many files."""
        argv = ["/bin/sh", "-c", _FORGET, "sh", _ANCHOR, _RED_HAT_ANCHOR, _LINK, _ALPINE_LINK]
        process = await guest.spawn(_ROOT, argv, env={"PATH": "/usr/bin:/bin"}, pids=256)
        with closing(process), suppress(GuestError):  # an image without a shell has no such tools
            async for _ in process.output():
                pass


def _archive(files: Mapping[str, bytes | Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.mtime, member.mode = int(time.time()), 0o440 if path == tools.SUDOERS[0] else 0o644
            if isinstance(content, Path):
                member.type, member.linkname, content = tarfile.SYMTYPE, str(content), b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


async def _read_all(guest: Guest, paths: Iterable[str]) -> dict[str, bytes | None]:
    """Those that exist. One that is too large to be what its name says is None."""
    found: dict[str, bytes | None] = {}

    async def read(path: str) -> None:
        content = bytearray()
        with suppress(GuestError):
            async with aclosing(guest.read_file(_ROOT, path)) as chunks:
                async for chunk in chunks:
                    content += chunk
                    if len(content) > _LARGEST:
                        break
            found[path] = bytes(content) if len(content) <= _LARGEST else None

    await asyncio.gather(*map(read, paths))
    return found


async def _write_changed(guest: Guest, files: Mapping[str, bytes], found: Mapping[str, bytes | None]) -> None:
    for path, content in files.items():
        if content != found.get(path):
            with suppress(GuestError):  # the image has something else in its place, and so no use for it
                await guest.write_file(_ROOT, path, once(content), keep_mode=True)
