"""What the deployment host caches: its system, and stand-ins for the three images from Docker Hub.

The stand-ins have the real images' users, entry points and paths, but Debian's files in place of Alpine's.
That of Debian already has the packages that infra/Dockerfile names, as apt and pip are slow when emulated.
"""

import os
import re
import shutil
from functools import partial
from pathlib import Path

from sandfleet_templates import debian, ext4
from sandfleet_templates.cache import CacheSlot, fingerprint
from sandfleet_templates.stock.install import install
from sandfleet_templates.tree import Owner, Tree
from tests.testhost import build

_SYSTEM = (
    "apparmor",
    "curl",
    "dbus",
    "iptables",
    "kmod",
    "mount",
    "procps",
    "redis-server",
    "systemd",
    "udev",
)
# Debian 13 has Docker 26, which lacks `writable-cgroups`.
_ADD_DOCKER = """
read -r _ url _ < /etc/apt/sources.list
echo "deb $url forky main" > /etc/apt/sources.list.d/forky.list
printf 'Package: *\\nPin: release n=forky\\nPin-Priority: 100\\n' > /etc/apt/preferences.d/forky
apt-get update
apt-get install -y --no-install-recommends \
    $(printf '%s/forky ' containerd docker-buildx docker-cli docker-compose docker.io runc)
rm /etc/apt/sources.list.d/forky.list /etc/apt/preferences.d/forky
"""
_REDIS_ENTRYPOINT = """#!/bin/sh -e
chown -R redis /data
umask 077
exec gosu redis "$@"
"""
# The real one also puts these options before the caller's, which must therefore override them.
_SEAWEEDFS_ENTRYPOINT = """#!/bin/sh -e
[ "$(stat -c %u:%g /data)" = 1000:1000 ] || chown -R seaweed:seaweed /data
[ "$1" = server ] && shift
exec gosu seaweed weed -logtostderr=true server -dir=/data \\
    -master.volumePreallocate -master.volumeSizeLimitMB=1024 "$@"
"""
_REVISION = 1  # raise it with any change to what this module builds


def ensure_system(cache, modules, progress):
    """Like `build.ensure_debian`. Of what Sandfleet needs, it has only what the guide says to install."""
    packages = sorted({*_SYSTEM, *_apt_packages("docs/guides/deploy.md")})
    return build.ensure_debian(cache, modules, progress, name="deploy", packages=packages, script=_ADD_DOCKER)


def ensure_images(cache, weed, progress):
    """A disk with a folder of files for each stand-in image, and with the `wheels` that build Sandfleet."""
    packages, pyproject = sorted(set(_apt_packages("infra/Dockerfile"))), build.read_pyproject()
    needs = pyproject["project"]["dependencies"], pyproject["build-system"]["requires"]
    pins = (build.PROJECT / "constraints.txt").read_text()
    key = fingerprint(packages, needs, pins, os.path.getsize(weed), _REVISION)
    slot = CacheSlot(cache / "testhost/images", key, "the deployment host's images", keep=0)
    return slot.ensure(partial(_build_images, cache, weed, packages, *needs), progress).path / "images.ext4"


def _apt_packages(file):
    text = (build.PROJECT / file).read_text().replace("\\\n", " ")
    words = " ".join(re.findall(r"apt-get install ([^&\n]*)", text)).split()
    return [word for word in words if not word.startswith("-")]


def _build_images(cache, weed, packages, dependencies, build_tools, out, work, progress):
    disk = Tree(work / "disk")
    disk.path.mkdir()
    base = install(debian.Selection(["?priority(required)", *packages]), work, cache, progress)
    progress("Installing Sandfleet's dependencies")
    _add_dependencies(base, dependencies, build_tools)
    shutil.copytree(base.path / "wheels", disk.path / "wheels")
    base.write("etc/apt/sources.list", "")
    base.path.rename(disk.path / "debian")
    disk.owners.update({f"debian/{name}": owner for name, owner in base.owners.items()})

    small = debian.extract(debian.Selection(["busybox", "gosu", "redis-tools"]), work, progress)
    small.remove("dev/*")  # a copy would read the devices
    for name in ("sh", "chown", "stat", "wget"):
        small.link(f"bin/{name}", "busybox")
    small.mkdir("tmp", 0o1777)
    small.mkdir("data")
    _add_redis(Tree(shutil.copytree(small.path, disk.path / "redis", symlinks=True)))
    _add_seaweedfs(Tree(small.path.rename(disk.path / "seaweedfs")), weed)
    disk.owners["redis/data"] = Owner(999, 1000)
    disk.owners.update({f"seaweedfs/{name}": Owner(1000, 1000) for name in ("data", "data/filerldb2")})
    ext4.write_image(disk, out / "images.ext4")
    return {}


def _add_dependencies(base, dependencies, build_tools):
    """With the image's own Python, but on this machine. They are outside what the Dockerfile copies."""
    pip = next(base.path.glob("usr/share/python-wheels/pip-*.whl")) / "pip"
    run = partial(base.run, "usr/bin/python3", "-I", "-S", "-B", pip)
    options = ["--only-binary=:all:", "--no-cache-dir", "-c", build.PROJECT / "constraints.txt"]
    run("install", "--target", base.path / "dependencies", "--no-compile", *options, *dependencies)
    run("download", "--dest", base.path / "wheels", *options, *build_tools)
    base.compile(base.path / "dependencies", base.path)
    base.write("etc/pip.conf", "[global]\nno-index = true\nfind-links = /wheels\n")


def _add_redis(tree):
    _add_user(tree, "redis", 999)
    tree.link("usr/local/bin/redis-server", "/usr/bin/redis-check-rdb")
    tree.write("usr/local/bin/docker-entrypoint.sh", _REDIS_ENTRYPOINT, 0o755)


def _add_seaweedfs(tree, weed):
    _add_user(tree, "seaweed", 1000)
    tree.mkdir("data/filerldb2")
    tree.write("etc/seaweedfs/filer.toml", '[leveldb2]\nenabled = true\ndir = "/data/filerldb2"\n')
    tree.write("usr/bin/weed", Path(weed).read_bytes(), 0o755)
    tree.write("entrypoint.sh", _SEAWEEDFS_ENTRYPOINT, 0o755)


def _add_user(tree, name, uid):
    tree.write("etc/passwd", f"root:x:0:0::/root:/bin/sh\n{name}:x:{uid}:1000::/home/{name}:/bin/sh\n")
    tree.write("etc/group", f"root:x:0:\n{name}:x:1000:\n")
