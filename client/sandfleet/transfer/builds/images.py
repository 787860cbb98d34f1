"""Make one file to upload out of whatever image the user names."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from ...errors import HostError, InvalidRequest, SandfleetError, Unavailable
from ...models.oci.files import ImageFile, blob_name, in_folder, require
from ...models.oci.selection import select_image

_LONGEST_PULL = "2h"
_REFERENCE = re.compile(
    r"(\w[\w.-]*(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha\d+:[0-9a-f]+)?", re.ASCII
)
_FILE_LIKE = re.compile(r"^[./~]|/$|\.(tar|tgz|gz|zst|xz|bz2|oci)$")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?/")
_ADVICE: tuple[tuple[str, type[SandfleetError], str], ...] = (
    ("no image found in", InvalidRequest, "It has no image for linux/amd64, which Sandfleet needs."),
    (
        "unauthorized|denied|authentication required|invalid username",
        InvalidRequest,
        "Check the name, or log in with `skopeo login` or `docker login`.",
    ),
    ("manifest unknown|name unknown|not found|invalid reference", InvalidRequest, "Check its name and tag."),
    ("x509|HTTP response to HTTPS", InvalidRequest, "Trust its certificate in /etc/containers/certs.d."),
    ("dial tcp|timeout|toomanyrequests|EOF|reset by", Unavailable, "Check the network, and try again."),
)


@contextmanager
def packed(
    source: str,
    *,
    image: str | None = None,
    scratch: Path | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> Iterator[Path]:
    """A file that a worker can import, which lasts as long as the block.

    A path that exists wins over a reference of the same spelling, unless that starts with `docker://`.
    A file is passed on as it is, so the worker needs `image` too.
    """
    path = Path(source)
    local = bool(source) and not source.startswith("docker://")
    if local and os.path.isfile(path):
        if not os.access(path, os.R_OK):
            raise InvalidRequest(f"Cannot read {source}: permission denied.")
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="sandfleet-image-", dir=scratch) as name:
        out = Path(name) / "image.tar"
        try:
            if local and path.is_dir():
                _pack(path, image, out)
            elif local and path.exists():  # a pipe, such as <(docker save app)
                with path.open("rb") as pipe, out.open("wb") as file:
                    shutil.copyfileobj(pipe, file)
            elif local and _FILE_LIKE.search(source):
                raise InvalidRequest(f"There is no file or folder {source}.")
            elif image:
                raise InvalidRequest(f"{source} names one image already, so leave out {image!r}.")
            else:
                _pack(_pull(source.removeprefix("docker://"), Path(name), progress), None, out)
                shutil.rmtree(Path(name) / "pulled")
        except OSError as error:
            raise HostError(f"Cannot pack {source} in {name}: {error}.") from None
        yield out


def onbuild_of(pulled: Path) -> tuple[str, ...]:
    """The ONBUILD instructions of an image that `packed` has taken from a registry."""
    with tarfile.TarFile(pulled) as archive:
        members = {member.name: member for member in archive}

        def files(name: str) -> ImageFile | None:
            member = members.get(name)
            return _Member(member.size, cast(IO[bytes], archive.extractfile(member)).read) if member else None

        return select_image(files, None)[1].defaults().onbuild


@dataclass
class _Member:
    size: int
    _read: Callable[[int], bytes]

    def read(self, size: int = -1, /) -> bytes:
        return self._read(size)


def _pull(reference: str, folder: Path, progress: Callable[[str], object]) -> Path:
    """An OCI layout with the registry's own bytes. skopeo's `oci:` would convert them to other digests."""
    if not _REFERENCE.fullmatch(reference):
        raise InvalidRequest(f"{reference!r} is no file or folder, and no image reference like python:3.12.")
    if not (skopeo := shutil.which("skopeo")):
        raise HostError(
            f"There is no file {reference}, and pulling it from a registry needs skopeo. "
            "Install the system package skopeo, or import the archive from `docker save`."
        )
    pulled = folder / "pulled"
    progress(f"Pulling {reference}")
    options = ["--src-tls-verify=false"] if _LOOPBACK.match(reference) else []  # as Docker does
    pinned = re.sub(r":[\w.-]+@", "@", reference)  # skopeo refuses a tag beside a digest
    platform = ["--override-os=linux", "--override-arch=amd64"]
    copy = ["copy", *options, f"docker://{pinned}", f"dir:{pulled}"]
    if said := _failure_of([skopeo, f"--command-timeout={_LONGEST_PULL}", *platform, *copy], progress):
        fitting = (entry[1:] for entry in _ADVICE if re.search(entry[0], said))
        kind, advice = next(fitting, (HostError, "Try `skopeo inspect` on it."))
        raise kind(f"Cannot pull {reference}. {advice} skopeo said: {said}")
    manifest = (pulled / "manifest.json").read_bytes()
    digest = hashlib.sha256(manifest).hexdigest()
    (pulled / "manifest.json").rename(pulled / digest)
    (pulled / "blobs").mkdir()
    (pulled / "blobs/sha256").symlink_to("..")
    entry = {"digest": f"sha256:{digest}", "size": len(manifest)}
    (pulled / "index.json").write_text(json.dumps({"manifests": [entry]}))
    return pulled


def _failure_of(argv: list[str], progress: Callable[[str], object]) -> str | None:
    """Run skopeo, and return its last message if it fails."""
    last = "nothing"
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as skopeo:
        try:
            for line in filter(bytes.strip, skopeo.stdout or ()):
                if (last := line.decode(errors="replace").strip()).startswith("Copying"):
                    progress(last)
        except BaseException:
            skopeo.kill()
            raise
    return re.sub(r'^time=.*? msg="(.*)"$', r"\1", last) if skopeo.returncode else None


def _pack(layout: Path, wanted: str | None, out: Path) -> None:
    """Only the chosen image goes in, so a wrong platform or name shows before the upload."""
    chosen, _ = select_image(files := in_folder(layout), wanted)
    assert chosen.manifest
    entry = chosen.manifest.model_dump(exclude_defaults=True)
    if wanted:
        entry["annotations"] = {"org.opencontainers.image.ref.name": wanted}
    index = {"schemaVersion": 2, "manifests": [entry]}
    names = [blob_name(chosen.manifest.digest), *(blob.name for blob in (chosen.config, *chosen.layers))]
    with tarfile.TarFile(out, "w", copybufsize=1 << 20) as archive:
        for name, content in (("oci-layout", {"imageLayoutVersion": "1.0.0"}), ("index.json", index)):
            data = json.dumps(content).encode()
            archive.addfile(_header(name, len(data)), io.BytesIO(data))
        for name in dict.fromkeys(names):
            file = require(files, name)
            archive.addfile(_header(name, file.size), file)


def _header(name: str, size: int) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.size = size
    return info
