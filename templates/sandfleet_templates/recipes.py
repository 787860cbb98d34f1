"""What is in each stock template."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from sandfleet_templates import ext4, process
from sandfleet_templates.layer import ensure_layer
from sandfleet_templates.parts import Progress

_BASE_FOLDERS = {"tmp": 0o1777, "var/tmp": 0o1777, "root": 0o700, "workspace": 0o755} | dict.fromkeys(
    ("bin", "dev", "etc", "home", "mnt", "proc", "run", "sys", "usr/local/bin"), 0o755
)
_BASE_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
}


def base(image: Path, work: Path, cache: Path, mirror: str | None, progress: Progress) -> None:
    """The kit's BusyBox, and nothing else."""
    busybox = ensure_layer(cache, mirror, progress).busybox
    for folder, mode in _BASE_FOLDERS.items():
        (work / folder).mkdir(parents=True)
        (work / folder).chmod(mode)
    for name, text in _BASE_FILES.items():
        (work / name).write_text(text)
    for alias, target in {"sbin": "bin", "usr/bin": "../bin", "usr/sbin": "../bin"}.items():
        (work / alias).symlink_to(target)
    shutil.copy(busybox, work / "bin")
    applets: set[str] = set()
    process.run([busybox, "--list"], on_line=applets.add)
    for applet in applets - {"busybox"}:
        (work / "bin" / applet).symlink_to("busybox")
    progress("Writing the image")
    ext4.write_image(work, image)


RECIPES: Mapping[str, Callable[[Path, Path, Path, str | None, Progress], None]] = {"base": base}
