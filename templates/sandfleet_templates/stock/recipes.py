"""What is in each stock template."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from sandfleet_templates import debian, process
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.models import Progress
from sandfleet_templates.stock.install import install
from sandfleet_templates.tree import Tree

StockRecipe = Callable[[Path, Path, str | None, Progress], Tree]
"""Takes a folder to work in, the cache, the mirror and where to report."""

_HOSTS = "127.0.0.1 localhost\n::1 localhost\n"
_PASSWD = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
_CODE_PACKAGES = (
    "ca-certificates",
    "curl",
    "git",
    "nodejs",
    "npm",
    "procps",
    "python-is-python3",
    "python3",
    "python3-pip",
    "python3-venv",
)
_DESKTOP_PACKAGES = (
    *("ca-certificates", "curl", "procps", "python-is-python3", "python3", "python3-pip"),
    *("firefox-esr", "fonts-dejavu-core", "fonts-liberation", "fonts-noto-color-emoji"),
    *("openbox", "scrot", "tigervnc-standalone-server", "tint2", "xdotool", "xterm"),
)
_START_DESKTOP = """\
#!/bin/sh
await() {  # until xdotool sees what the last program should show
    until xdotool "$@" > /dev/null 2>&1; do kill -0 $! || exit 1; sleep 0.3; done
}
Xtigervnc :0 -geometry 1280x800 -depth 24 -localhost -rfbport 5900 -SecurityTypes None -AlwaysShared &
screen=$!
await getmouselocation
openbox &
await get_num_desktops
tint2 &
await search --onlyvisible --class tint2
# In a smaller guest the browser would leave no memory for the job.
if [ "$(awk '/MemTotal/ { print $2 }' /proc/meminfo)" -gt 1400000 ]; then
    firefox-esr about:blank &
    await search --onlyvisible --name 'Mozilla Firefox'
fi
touch /tmp/.desktop-ready
wait $screen
"""
# No welcome pages, and no calls home to fill a job's list of denials.
_FIREFOX = {
    **dict.fromkeys(("DisableAppUpdate", "DisableFirefoxStudies", "DisableTelemetry"), True),
    **dict.fromkeys(("DontCheckDefaultBrowser", "SkipTermsOfUse", "NoDefaultBookmarks"), True),
    **dict.fromkeys(("CaptivePortal", "NetworkPrediction", "ExtensionUpdate"), False),
    **dict.fromkeys(("OverrideFirstRunPage", "OverridePostUpdatePage"), ""),
}


def base(work: Path, cache: Path, mirror: str | None, progress: Progress) -> Tree:
    """The kit's BusyBox, and little else."""
    busybox = ensure_layer(cache, mirror, progress).busybox
    tree = Tree(work / "base")
    tree.write("bin/busybox", busybox.read_bytes(), 0o755)
    applets: set[str] = set()
    process.run([busybox, "--list"], on_line=applets.add)
    for applet in applets - {"busybox"}:
        tree.link(f"bin/{applet}", "busybox")
    for name, target in {"sbin": "bin", "usr/bin": "../bin", "usr/sbin": "../bin"}.items():
        tree.link(name, target)
    for name in ("dev", "home", "mnt", "proc", "run", "sys", "usr/local/bin", "workspace"):
        tree.mkdir(name)
    for name, mode in {"root": 0o700, "tmp": 0o1777, "var/tmp": 0o1777}.items():
        tree.mkdir(name, mode)
    tree.write("etc/passwd", _PASSWD)
    tree.write("etc/group", "root:x:0:\nnogroup:x:65534:\n")
    tree.write("etc/hosts", _HOSTS)
    return tree


def code(work: Path, cache: Path, mirror: str | None, progress: Progress) -> Tree:
    """Debian with Python and Node.js."""
    return _adapted(install(debian.Selection(_CODE_PACKAGES, mirror), work, cache, progress))


def desktop(work: Path, cache: Path, mirror: str | None, progress: Progress) -> Tree:
    """Debian with X11, Openbox and Firefox, seen through VNC on the guest's loopback."""
    tree = _adapted(install(debian.Selection(_DESKTOP_PACKAGES, mirror), work, cache, progress))
    tree.write("usr/local/bin/start-desktop", _START_DESKTOP, 0o755)
    tree.write("etc/firefox/policies/policies.json", json.dumps({"policies": _FIREFOX}))
    return tree


def _adapted(tree: Tree) -> Tree:
    tree.mkdir("workspace")
    tree.write("etc/hosts", _HOSTS)
    # Debian guards its Python against pip, but this system is thrown away after one job.
    tree.write("etc/pip.conf", "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n")
    return tree


RECIPES: Mapping[str, StockRecipe] = {"base": base, "code": code, "desktop": desktop}
