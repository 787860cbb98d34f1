"""The images that both checkouts import, made of the files of the `code` template."""

import io
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import tarfile
from functools import cache

import zstandard

from sandfleet_templates import system
from tests.support.oci import Layout, tool

from .plan import MB, MIB

# Every image has these, so that Python, a shell and the reading commands run in even the smallest.
_NEEDED = re.compile(
    r"etc/|var/lib/dpkg/status$|usr/bin/(python3[.\d]*|dash|dd|cat|find|sync)$|usr/lib/python3\.\d+/(?!config-)"
    r"|usr/lib/x86_64-linux-gnu/(ld-linux[^/]*|lib(c|m|z|expat|selinux|pcre2-8))\.so"
)
_FILLER_FILE = 8 * MIB


def make_inputs(plan, code, root):
    """Each input is finished once it has its NAME.json, which holds the facts that the cases need."""

    @cache
    def source():
        root.mkdir()
        argv = [system.program("debugfs"), "-R", "rdump / .", code]
        subprocess.run(argv, cwd=root, check=True, capture_output=True)
        return Source(root)

    large, cases = plan.scaled(2048 * MIB), set(plan.cases)
    makers = {
        "family": ({"images"}, lambda path: _family(source(), path, plan)),
        "large": ({"cold", "read", "scaling"}, lambda path: _root_archive(source(), path, large)),
        "small": ({"scaling"}, lambda path: _root_archive(source(), path, large // 10)),
    }
    for name, (users, make) in makers.items():
        if users & cases and not (facts := plan.input(f"{name}.json")).exists():
            facts.parent.mkdir(parents=True, exist_ok=True)
            facts.write_text(json.dumps(make(plan.input(name))))
    shutil.rmtree(root, ignore_errors=True)


class Source:
    """An unpacked root file system."""

    def __init__(self, root):
        self.root, self._others, self._sizes = root, [], {}
        for folder, folders, files in os.walk(root):
            folders.sort()
            for name in sorted(folders + files):
                path = os.path.join(folder, name)
                if os.path.islink(path) or name in folders:
                    self._others.append(os.path.relpath(path, root))
                else:
                    self._sizes[os.path.relpath(path, root)] = os.path.getsize(path)

    def add_to(self, tar, size):
        """All folders and links, and files up to `size` bytes. Return the sizes of those files."""
        chosen = {name: each for name, each in self._sizes.items() if _NEEDED.match(name)}
        left = size - sum(chosen.values())
        for name, each in self._sizes.items():
            if name not in chosen and each <= left:
                chosen[name], left = each, left - each
        for name in (*self._others, *chosen):
            tar.add(self.root / name, name, recursive=False, filter=_owned_by_root)
        return list(chosen.values())

    def filler(self):
        """The files' bytes, with another substitution each time round: as compressible, but never equal."""
        dice, names, pending = random.Random(0), list(self._sizes), bytearray()
        while True:
            table = bytes([0, *dice.sample(range(1, 256), 255)])
            dice.shuffle(names)
            for name in names:
                pending += (self.root / name).read_bytes().translate(table)
                while len(pending) >= _FILLER_FILE:
                    yield bytes(pending[:_FILLER_FILE])
                    del pending[:_FILLER_FILE]


def _owned_by_root(info):
    info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", int(info.mtime)
    return info


def _add(tar, name, content):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    tar.addfile(info, io.BytesIO(content))


def _root_archive(source, path, size):
    with (
        zstandard.open(path, "wb", zstandard.ZstdCompressor(level=1, threads=2)) as file,
        tarfile.open(fileobj=file, mode="w|", bufsize=1 << 16, copybufsize=1 << 16) as tar,
    ):
        sizes = source.add_to(tar, size)
        count = max(round((size - sum(sizes)) / _FILLER_FILE), 0)
        for number, content in enumerate(itertools.islice(source.filler(), count)):
            _add(tar, f"opt/filler-{number}", content)
    return {"bytes": sum(sizes) + count * _FILLER_FILE, "files": len(sizes) + count}


def _family(source, path, plan):
    """One OCI layout, in which the tags 0, 1 and so on add a layer each to the tag `base`."""
    shutil.rmtree(path, ignore_errors=True)
    base, layer, differences = Layout(path, "base"), path.with_name("layer.tar"), []
    with tarfile.open(layer, "w") as tar:
        sizes = source.add_to(tar, plan.scaled(200 * MB))
    base.add_layer(layer)
    for number in range(plan.images):
        files = _package(source.root, number, plan.scaled(20 * MB))
        with tarfile.open(layer, "w") as tar:
            for name, content in files.items():
                _add(tar, name, content)
        tool("umoci", "raw", "add-layer", "--image", base.name, "--tag", number, layer)
        differences.append(len(zstandard.compress(b"".join(files.values()), 1)))
    layer.unlink()
    return {"base_bytes": sum(sizes), "base_files": len(sizes), "differences": differences}


def _package(root, number, size):
    """`size` random bytes in new files all over the tree, and the files that an install rewrites."""
    dice, name = random.Random(number), f"package{number}"
    folders = ["usr/bin", "usr/lib/x86_64-linux-gnu", f"usr/share/{name}", f"usr/lib/python3/{name}"]
    cuts = [0, *sorted(dice.sample(range(1, size), dice.randint(100, 300))), size]
    files = {
        f"{dice.choice(folders)}/{name}-{start}": dice.randbytes(end - start)
        for start, end in itertools.pairwise(cuts)
    }
    listing = "".join(f"/{path}\n" for path in files).encode()
    files[f"var/lib/dpkg/info/{name}.list"] = listing
    for changed in ("var/lib/dpkg/status", "etc/ld.so.cache", "etc/group"):
        old = (root / changed).read_bytes()
        at = len(old) if changed.startswith("etc/") else dice.randrange(len(old))
        files[changed] = old[:at] + f"{name}:x:{2000 + number}:\n".encode() + old[at:]
    return files
