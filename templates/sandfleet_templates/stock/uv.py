"""uv, which Debian lacks. It comes from its makers' wheel, through the host's pip configuration."""

import zipfile
from pathlib import Path

from sandfleet_templates.models import Progress
from sandfleet_templates.stock import wheels
from sandfleet_templates.tree import Tree

VERSION = "0.14.0"
SHA256 = "db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66"
# By default uv trusts only the authorities that it was compiled with. /etc/uv/uv.toml cannot change that
# safely: the setting was renamed, and an older uv that a project installs stops at a name it does not know.
_LAUNCHER = """\
#!/bin/sh
export UV_SYSTEM_CERTS="${{UV_SYSTEM_CERTS-true}}"
exec /usr/local/lib/uv/{} "$@"
"""


def download(work: Path, index: str | None, mirror: str | None, progress: Progress) -> Path:
    return wheels.download(wheels.PinnedWheel("uv", VERSION, SHA256), work, index, mirror, progress)


def install(wheel: Path, tree: Tree) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            path = Path(name)
            if path.parent.name == "scripts":
                tree.write(f"usr/local/lib/uv/{path.name}", archive.read(name), 0o755)
                tree.write(f"usr/local/bin/{path.name}", _LAUNCHER.format(path.name), 0o755)
            elif path.parent.name == "licenses":
                tree.write(f"usr/local/share/doc/uv/{path.name}", archive.read(name))
