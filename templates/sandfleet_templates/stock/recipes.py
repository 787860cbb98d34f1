"""What is in each version of each stock template. A recipe that has been released never changes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandfleet_templates import debian, process
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.models import Progress
from sandfleet_templates.stock import docker, e2b_code, uv, wheels
from sandfleet_templates.stock.install import install
from sandfleet_templates.tree import Tree


@dataclass(frozen=True)
class Sources:
    """Where a build gets its parts."""

    cache: Path
    mirror: str | None = None  # of Debian
    index: str | None = None  # of Python's packages


StockRecipe = Callable[[Path, Sources, Progress], Tree]
"""Takes a folder to work in, the sources and where to report."""

_HOSTS = "127.0.0.1 localhost\n::1 localhost\n"
_PASSWD = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
_CODE_1_PACKAGES = (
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
_CODE_2_PACKAGES = (
    *("python-is-python3", "python3", "python3-dev", "python3-ipython", "python3-pip", "python3-venv"),
    *("nodejs", "node-corepack", "npm", "build-essential", "libffi-dev", "libssl-dev", "pkg-config"),
    *("ca-certificates", "curl", "git", "iproute2", "netbase", "openssh-client", "rsync", "wget"),
    *("bzip2", "unzip", "xz-utils", "zip", "zstd"),
    *("file", "jq", "less", "locales", "patch", "procps", "psmisc", "ripgrep", "sudo", "tzdata"),
)
# A guest's disk does not outlive a power cut. uv ignores pip's settings, but not the lack of that file.
_CODE_2_DPKG_OPTIONS = ("force-unsafe-io", "path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED")
# Only `user` gets sudo: a job that runs as `nobody`, or as a user of its own, means to give up root.
_CODE_2_SCRIPT = r"""
useradd --create-home --uid 1000 --shell /bin/bash --groups sudo user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
sed -i 's/^# \(en_US.UTF-8 \)/\1/' /etc/locale.gen
locale-gen
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED

# IPython brings these stubs of other libraries. mypy would prefer them to a library's own types, and pip
# would complain of what they require.
dpkg-query --listfiles python3-typeshed | grep -x '/usr/lib/python3/dist-packages/[^/]*' | xargs rm -r

# pip refuses to upgrade a package that has no list of files, and Debian's have none. Given an empty list, it
# leaves Debian's files alone, and installs into /usr/local, which comes first on Python's path.
cat > /usr/local/sbin/update-python-records <<'END'
#!/bin/sh
# Lets pip install newer versions over Debian's Python packages. apt runs this.
for info in /usr/lib/python3/dist-packages/*.dist-info; do
    if [ -e "$info/METADATA" ]; then
        [ -e "$info/RECORD" ] || : > "$info/RECORD"
    elif [ -e "$info/RECORD" ]; then
        rm -r "$info"
    fi
done
END
chmod 755 /usr/local/sbin/update-python-records
/usr/local/sbin/update-python-records
"""
_CODE_2_APT_HOOK = 'DPkg::Post-Invoke { "/usr/local/sbin/update-python-records || true"; };\n'
# Without OpenBLAS, numpy would get the reference BLAS, which is many times slower.
_DATA_1_PACKAGES = (
    *_CODE_2_PACKAGES,
    *("libopenblas0-pthread", "python3-jinja2", "python3-matplotlib", "python3-numpy"),
    *("python3-pandas", "python3-scipy"),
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


def base(work: Path, sources: Sources, progress: Progress) -> Tree:
    """The kit's BusyBox, and little else."""
    busybox = ensure_layer(sources.cache, sources.mirror, progress).busybox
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


def code_1(work: Path, sources: Sources, progress: Progress) -> Tree:
    """Debian 12 with Python and Node.js."""
    selection = debian.Selection(_CODE_1_PACKAGES, sources.mirror)
    return _adapted(install(selection, work, sources.cache, progress))


def code_2(work: Path, sources: Sources, progress: Progress) -> Tree:
    """Debian 13 with Python, IPython, Node.js, compilers, uv and a plain user."""
    return _like_code_2(_CODE_2_PACKAGES, work, sources, progress)


def data_1(work: Path, sources: Sources, progress: Progress) -> Tree:
    """All of `code@2`, with numpy, pandas, matplotlib and SciPy."""
    return _like_code_2(_DATA_1_PACKAGES, work, sources, progress)


def e2b_code_1(work: Path, sources: Sources, progress: Progress) -> Tree:
    """All of `data@1`, with more libraries, TypeScript, R and Java."""
    charts = wheels.download(e2b_code.CHARTS, work, sources.index, sources.mirror, progress)
    tree = _like_code_2((*_DATA_1_PACKAGES, *e2b_code.PACKAGES), work, sources, progress, e2b_code.SCRIPT)
    e2b_code.install(charts, tree)
    return tree


def _like_code_2(
    packages: Sequence[str], work: Path, sources: Sources, progress: Progress, script: str = ""
) -> Tree:
    # First, so that a failure costs little.
    wheel = uv.download(work, sources.index, sources.mirror, progress)
    selection = debian.Selection(
        packages, sources.mirror, debian.TRIXIE, _CODE_2_DPKG_OPTIONS, _CODE_2_SCRIPT + script
    )
    tree = _adapted(install(selection, work, sources.cache, progress))
    tree.write("etc/apt/apt.conf.d/80python-records", _CODE_2_APT_HOOK)
    uv.install(wheel, tree)
    return tree


def desktop(work: Path, sources: Sources, progress: Progress) -> Tree:
    """Debian with X11, Openbox and Firefox, seen through VNC on the guest's loopback."""
    selection = debian.Selection(_DESKTOP_PACKAGES, sources.mirror)
    tree = _adapted(install(selection, work, sources.cache, progress))
    tree.write("usr/local/bin/start-desktop", _START_DESKTOP, 0o755)
    tree.write("etc/firefox/policies/policies.json", json.dumps({"policies": _FIREFOX}))
    return tree


def docker_1(work: Path, sources: Sources, progress: Progress) -> Tree:
    """Debian 13 with Docker, Compose and buildx."""
    selection = debian.Selection(docker.PACKAGES, sources.mirror, debian.TRIXIE, script=docker.SCRIPT)
    tree = _adapted(install(selection, work, sources.cache, progress))
    for files, mode in ((docker.SETTINGS, 0o644), (docker.PROGRAMS, 0o755)):
        for path, text in files.items():
            tree.write(path.lstrip("/"), text, mode)
    return tree


def _adapted(tree: Tree) -> Tree:
    tree.mkdir("workspace")
    tree.write("etc/hosts", _HOSTS)
    # Debian guards its Python against pip, but this system is thrown away after one job.
    tree.write("etc/pip.conf", "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n")
    return tree


RECIPES: Mapping[tuple[str, int], StockRecipe] = {
    ("base", 1): base,
    ("code", 1): code_1,
    ("code", 2): code_2,
    ("data", 1): data_1,
    ("desktop", 1): desktop,
    ("docker", 1): docker_1,
    ("e2b-code", 1): e2b_code_1,
}
