"""The client's side: makes one file to upload out of whatever the user names."""

import hashlib
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandfleet.errors import HostError, InvalidRequest, SandfleetError, Unavailable
from sandfleet.models.oci.selection import select_image
from sandfleet_templates import process, system
from sandfleet_templates.models import Progress
from sandfleet_templates.oci import blobs
from sandfleet_templates.rootfs.tar import END, chunks, write_entry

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
    progress: Progress = lambda line: None,
) -> Iterator[Path]:
    """A file for `import_image`, which lasts as long as the block.

    A path that exists wins over a reference of the same spelling, unless that starts with `docker://`.
    A file is passed on as it is, so give `image` to `import_image` too.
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


def _pull(reference: str, folder: Path, progress: Progress) -> Path:
    """An OCI layout with the registry's own bytes. skopeo's `oci:` would convert them to other digests."""
    if not _REFERENCE.fullmatch(reference):
        raise InvalidRequest(f"{reference!r} is no file or folder, and no image reference like python:3.12.")
    if not (skopeo := shutil.which("skopeo", path=system.search_path())):
        raise HostError(
            f"There is no file {reference}, and pulling it from a registry needs skopeo. "
            "Install the system package skopeo, or import the archive from `docker save`."
        )
    pulled = folder / "pulled"
    progress(f"Pulling {reference}")
    options = ["--src-tls-verify=false"] if _LOOPBACK.match(reference) else []  # as Docker does
    pinned = re.sub(r":[\w.-]+@", "@", reference)  # skopeo refuses a tag beside a digest
    platform = ["--override-os=linux", "--override-arch=amd64"]
    try:
        argv = [skopeo, *platform, "copy", *options, f"docker://{pinned}", f"dir:{pulled}"]
        process.run(argv, on_line=lambda line: progress(line) if line.startswith("Copying") else None)
    except process.ProgramFailed as error:
        said = re.sub(r'^time=.*? msg="(.*)"\s*$', r"\1", error.output[-1] if error.output else str(error))
        fitting = (entry[1:] for entry in _ADVICE if re.search(entry[0], said))
        kind, advice = next(fitting, (HostError, "Try `skopeo inspect` on it."))
        raise kind(f"Cannot pull {reference}. {advice} skopeo said: {said}") from None
    manifest = (pulled / "manifest.json").read_bytes()
    digest = hashlib.sha256(manifest).hexdigest()
    (pulled / "manifest.json").rename(pulled / digest)
    (pulled / "blobs").mkdir()
    (pulled / "blobs/sha256").symlink_to("..")
    entry = {"digest": f"sha256:{digest}", "size": len(manifest)}
    (pulled / "index.json").write_text(json.dumps({"manifests": [entry]}))
    return pulled


def _pack(layout: Path, wanted: str | None, out: Path) -> None:
    """Only the chosen image goes in, so a wrong platform or name shows before the upload."""
    with ExitStack() as stack:
        files = blobs.in_folder(layout, stack)
        chosen, _ = select_image(files, wanted)
        assert chosen.manifest
        entry = chosen.manifest.model_dump(exclude_defaults=True)
        if wanted:
            entry["annotations"] = {"org.opencontainers.image.ref.name": wanted}
        index = {"schemaVersion": 2, "manifests": [entry]}
        archive = stack.enter_context(out.open("wb"))
        for name, content in (("oci-layout", {"imageLayoutVersion": "1.0.0"}), ("index.json", index)):
            data = json.dumps(content).encode()
            archive.writelines(write_entry(_header(name, len(data)), [data]))
        names = [blobs.blob_name(chosen.manifest.digest), *(b.name for b in (chosen.config, *chosen.layers))]
        for name in dict.fromkeys(names):
            file = blobs.require(files, name)
            archive.writelines(write_entry(_header(name, file.size), chunks(file)))
        archive.write(END)


def _header(name: str, size: int) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.size = size
    return info
