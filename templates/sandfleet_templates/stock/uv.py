"""uv, which Debian lacks. It comes from its makers' wheel, through the host's pip configuration."""

import importlib.util
import sys
import zipfile
from pathlib import Path

from sandfleet.errors import HostError
from sandfleet_templates import debian, process
from sandfleet_templates.models import Progress
from sandfleet_templates.tree import Tree

VERSION = "0.14.0"
SHA256 = "db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66"
_PLATFORM = "manylinux2014_x86_64"
# By default uv trusts only the authorities that it was compiled with. /etc/uv/uv.toml cannot change that
# safely: the setting was renamed, and an older uv that a project installs stops at a name it does not know.
_LAUNCHER = """\
#!/bin/sh
export UV_SYSTEM_CERTS="${{UV_SYSTEM_CERTS-true}}"
exec /usr/local/lib/uv/{} "$@"
"""


def download(work: Path, index: str | None, mirror: str | None, progress: Progress) -> Path:
    """The wheel, which pip has checked against the hash. `index` overrules pip's own."""
    folder = work / "uv"
    folder.mkdir()
    requirements = folder / "requirements.txt"
    requirements.write_text(f"uv=={VERSION} --hash=sha256:{SHA256}\n")
    argv = [*_pip(work, mirror, progress), "download", "--quiet", "--no-input", "--disable-pip-version-check"]
    argv += ["--no-deps", "--only-binary=:all:", f"--platform={_PLATFORM}", "--require-hashes"]
    # In a variable, since the address may have a password.
    env = {"PIP_REQUIRE_VIRTUALENV": "0", **({"PIP_INDEX_URL": index} if index else {})}
    progress(f"Downloading uv {VERSION}")
    try:
        process.run([*argv, "--requirement", requirements, "--dest", folder], name="pip", env=env)
    except process.ProgramFailed as error:
        raise HostError(debian.without_passwords(_explain(error))) from None
    return next(folder.glob("*.whl"))


def install(wheel: Path, tree: Tree) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            path = Path(name)
            if path.parent.name == "scripts":
                tree.write(f"usr/local/lib/uv/{path.name}", archive.read(name), 0o755)
                tree.write(f"usr/local/bin/{path.name}", _LAUNCHER.format(path.name), 0o755)
            elif path.parent.name == "licenses":
                tree.write(f"usr/local/share/doc/uv/{path.name}", archive.read(name))


def _pip(work: Path, mirror: str | None, progress: Progress) -> list[str | Path]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-P", "-m", "pip"]
    # uv and pipx make environments without pip. Debian's runs from its wheel, and reads the same settings.
    tree = debian.extract(debian.Selection(["python3-pip-whl"], mirror, debian.TRIXIE), work / "uv", progress)
    return [sys.executable, next(tree.path.glob("usr/share/python-wheels/pip-*.whl")) / "pip"]


def _explain(error: process.ProgramFailed) -> str:
    if any("DO NOT MATCH THE HASHES" in line for line in error.output):
        return f"The wheel of uv {VERSION} that pip found is not the published one. Check where it came from."
    return (
        f"Cannot download uv {VERSION}: {error}. "
        "Set `pypi_url` or pip's index to one that this host can reach, "
        f"or set PIP_NO_INDEX=1 and PIP_FIND_LINKS to a folder with uv's wheel for {_PLATFORM}. "
        "The template code@1 needs only a Debian mirror."
    )
