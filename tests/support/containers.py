"""Small container images that need no registry, for VMs of the `docker` template."""

import io
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from sandfleet.models.local.config import cache
from sandfleet_templates import debian
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from sandfleet_templates.stock.install import install
from tests.support.oci import Layout, tool

DOCKER = {"template": "docker", "memory": "1G"}
_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def busybox_image(folder, files=(), **settings):
    """A `Layout` of 2 MB, made in a moment. `files` maps paths to texts, and `settings` go to `configure`."""
    busybox = ensure_layer(cache(), None, silent).busybox
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    users = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"
    texts = {"etc/passwd": users, "etc/group": "root:x:0:\nnogroup:x:65534:\n", **dict(files)}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:

        def add(name, content=b"", **attributes):
            member = tarfile.TarInfo(name.lstrip("/"))
            member.size, member.mode = len(content), 0o755
            for key, value in attributes.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(content))

        for name, mode in {"bin": 0o755, "etc": 0o755, "root": 0o700, "tmp": 0o1777}.items():
            add(name, type=tarfile.DIRTYPE, mode=mode)
        add("bin/busybox", busybox.read_bytes())
        for applet in sorted(set(applets) - {"busybox"}):
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        for name, text in texts.items():
            add(name, text.encode())
    return Layout(folder).add_layer(buffer).configure(**{"env": _PATH, "cmd": "sh", **settings})


def debian_image(folder, packages=(), **settings):
    """Debian 12 with apt and `packages`. It takes a mirror, root and about a minute, so make it once."""
    tree = install(
        debian.Selection(packages), Path(tempfile.mkdtemp(dir=Path(folder).parent)), cache(), silent
    )
    tool(
        "tar",
        "--create",
        "--numeric-owner",
        "--file",
        root := tree.path.with_suffix(".tar"),
        "-C",
        tree.path,
        ".",
    )
    image = Layout(folder).add_layer(root)
    shutil.rmtree(tree.path.parent)
    return image.configure(**{"env": _PATH, "cmd": "bash", **settings})


def with_host_programs(image, *paths):
    """Add a layer with these files or folders of this host's, and the libraries that they need."""
    files = [each for path in map(Path, paths) for each in (path.iterdir() if path.is_dir() else [path])]
    needs = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as tar:
        for path in {*map(str, files), *re.findall(r"(/\S+) \(0x", needs)}:
            tar.add(path)
    return image.add_layer(buffer)


def docker_archive(image, name, path):
    """Write a file from which `docker load` gets the image as `name`, and return its path."""
    image.copy(f"docker-archive:{path}:{name}")
    return Path(path)
