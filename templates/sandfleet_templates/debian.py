"""Gets Debian's packages through mmdebstrap, with the host's proxy, and explains its failures."""

import os
import platform
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sandfleet.errors import HostError, InvalidRequest
from sandfleet_templates import process, system
from sandfleet_templates.models import Progress
from sandfleet_templates.progress import PackageCounter
from sandfleet_templates.tree import Tree

SUITE = "bookworm"
TRIXIE = "trixie"

# The public archive keys of Debian 12 and 13, from the package debian-archive-keyring.
# Ubuntu hosts lack them: 22.04's version of that package is older than Debian 12.
_KEYS = Path(__file__).with_name("debian-keys.gpg")

_DPKG_OPTIONS = (
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    "path-exclude=/usr/share/man/*/*",
)

# mmdebstrap writes its default sources, perhaps tied to the host's keyring, and without updates if the host
# is older than the suite. A mirror stands in for them only during the build, and comes in a variable:
# its address and password belong in no image or process list.
_SOURCES_HOOK = r"""
cd "$1/etc/apt" && sed -i 's/ \[signed-by=[^]]*\]//' sources.list || exit
read -r _ url suite _ < sources.list
grep -q " $suite-updates " sources.list || echo "deb $url $suite-updates main" >> sources.list
grep -q " $suite-security " sources.list || echo "deb ${url%/}-security $suite-security main" >> sources.list
[ -z "$MIRROR_SOURCE" ] && exit
mv sources.list sources.default && (umask 077 && printf '%s\n' "$MIRROR_SOURCE" > sources.list)
"""


@dataclass(frozen=True)
class Selection:
    """Some packages, and where they come from."""

    packages: Sequence[str]
    mirror: str | None = None
    suite: str = SUITE
    dpkg_options: Sequence[str] = ()  # they stay in the system
    script: str = ""  # for `sh -e`, as root in the system once it is installed


def extract(selection: Selection, work: Path, progress: Progress, *, keep_archives: bool = False) -> Tree:
    """Unpack the packages and all they need, but run none of their scripts. This needs no privilege."""
    # mmdebstrap refuses this mode to root, lest a package's script change the host. This variant runs none.
    options = ["--mode=chrootless", "--variant=extract", "--skip=check/chrootless"]
    options += ["--skip=cleanup/apt"] if keep_archives else []
    mmdebstrap(selection, options, work / "extracted", progress)
    return Tree(work / "extracted")


def mmdebstrap(selection: Selection, options: Sequence[str], target: Path, progress: Progress) -> None:
    """Make `target`, a folder or a tar file. Temporary files go beside it."""
    if platform.machine() != "x86_64":
        raise HostError(f"Sandfleet's guests need an x86-64 host, and this one is {platform.machine()}.")
    env = {"TMPDIR": str(target.parent), "MIRROR_SOURCE": _source_line(selection), **_host_proxies()}
    argv: list[str | Path] = [
        system.program("mmdebstrap"),
        "--verbose",
        f"--keyring={_copy_keys(target.parent)}",
        f"--setup-hook={_SOURCES_HOOK}",
        *(f"--include={package}" for package in selection.packages),
        *(f"--aptopt={option}" for option in _apt_options()),
        *(f"--dpkgopt={option}" for option in (*_DPKG_OPTIONS, *selection.dpkg_options)),
    ]
    progress("Reading Debian's package lists")
    try:
        process.run(
            [*argv, *options, selection.suite, target], env=env, on_line=PackageCounter(progress).feed
        )
    except process.ProgramFailed as error:
        raise HostError(without_passwords(_explain(error, selection))) from None


def remove_host_traces(tree: Tree) -> None:
    """Take out all that mmdebstrap and the build put in from the host."""
    if (tree.path / "etc/apt/sources.default").exists():
        (tree.path / "etc/apt/sources.default").replace(tree.path / "etc/apt/sources.list")
    for name in ("etc/apt/apt.conf.d/*mmdebstrap", "var/lib/apt/lists/*_*", "var/cache/apt/*.bin"):
        tree.remove(name)
    for name in ("var/log/*.log", "var/log/apt/*", "var/cache/apt/archives/*.deb", "tmp/*", "dev/*"):
        tree.remove(name)
    tree.write("etc/resolv.conf", "")
    tree.write("etc/hostname", "sandfleet\n")


def _copy_keys(folder: Path) -> Path:
    if re.search("[,:]", str(folder)):  # apt would misread the keyring's path, and report missing keys
        raise HostError(f"apt cannot work in {folder}. Set SANDFLEET_CACHE to a path with no comma or colon.")
    keys = folder / _KEYS.name  # the build's namespace may be unable to read the user's own files
    shutil.copyfile(_KEYS, keys)
    keys.chmod(0o644)
    return keys


def _source_line(selection: Selection) -> str:
    if not selection.mirror:
        return ""
    if not re.fullmatch(r"[a-z+]+://\S+", selection.mirror):
        raise InvalidRequest(
            f"The Debian mirror {without_passwords(selection.mirror)!r} is not a URL. "
            "Give one such as http://mirror.example.test/debian."
        )
    return f"deb {selection.mirror} {selection.suite} main"


def _host_setting(name: str) -> str:
    if not shutil.which("apt-config"):
        return ""
    lines = process.run(["apt-config", "dump", "--format", "%f=%v%n", name])
    return next((line.partition("=")[2] for line in lines if line.lower().startswith(f"{name.lower()}=")), "")


def _host_proxies() -> dict[str, str]:
    """mmdebstrap ignores the host's apt settings, but its apt reads these variables."""
    proxies = {f"{scheme}_proxy": _host_setting(f"Acquire::{scheme}::Proxy") for scheme in ("http", "https")}
    return {name: url for name, url in proxies.items() if "://" in url and name not in os.environ}


def _apt_options() -> list[str]:
    options = {"Acquire::Retries": "2", "Acquire::http::Timeout": "30"}
    # A host that lives on a snapshot of the archive has turned these off.
    options |= {name: _host_setting(name) for name in ("Acquire::Check-Valid-Until", "Acquire::Check-Date")}
    # debconf would open every package beforehand, for questions that nobody is asked.
    no_questions = "#clear DPkg::Pre-Install-Pkgs"
    return [*(f'{name} "{value}"' for name, value in options.items() if value), no_questions]


def _explain(error: process.ProgramFailed, selection: Selection) -> str:
    for line in error.output:
        if line.startswith(("E: Failed to fetch", "W: Failed to fetch", "E: The repository", "W: GPG error")):
            mirror = f"the Debian mirror {selection.mirror}" if selection.mirror else "Debian's mirror"
            return (
                f"Cannot download from {mirror}: {' '.join(line[3:].split()).rstrip('.')}. "
                "Check the network and the proxy, or set another mirror."
            )
    return f"Cannot get Debian's packages: {error}"


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
