"""Pinned wheels of what Debian lacks. They come through the host's pip configuration."""

import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

from sandfleet.errors import HostError
from sandfleet_templates import debian, process
from sandfleet_templates.models import Progress

_PLATFORM = "manylinux2014_x86_64"


class PinnedWheel(NamedTuple):
    name: str
    version: str
    sha256: str


def download(
    wheel: PinnedWheel, work: Path, index: str | None, mirror: str | None, progress: Progress
) -> Path:
    """The file, which pip has checked against the hash. `index` overrules pip's own."""
    folder = work / wheel.name
    folder.mkdir()
    requirements = folder / "requirements.txt"
    requirements.write_text(f"{wheel.name}=={wheel.version} --hash=sha256:{wheel.sha256}\n")
    argv = [
        *_pip(folder, mirror, progress),
        "download",
        "--quiet",
        "--no-input",
        "--disable-pip-version-check",
    ]
    argv += ["--no-deps", "--only-binary=:all:", f"--platform={_PLATFORM}", "--require-hashes"]
    argv += ["--ignore-requires-python"]  # it is for the guest's Python
    # In a variable, since the address may have a password.
    env = {"PIP_REQUIRE_VIRTUALENV": "0", **({"PIP_INDEX_URL": index} if index else {})}
    progress(f"Downloading {wheel.name} {wheel.version}")
    try:
        process.run([*argv, "--requirement", requirements, "--dest", folder], name="pip", env=env)
    except process.ProgramFailed as error:
        raise HostError(debian.without_passwords(_explain(wheel, error))) from None
    return next(folder.glob("*.whl"))


def _pip(work: Path, mirror: str | None, progress: Progress) -> list[str | Path]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-P", "-m", "pip"]
    # uv and pipx make environments without pip. Debian's runs from its wheel, and reads the same settings.
    tree = debian.extract(debian.Selection(["python3-pip-whl"], mirror, debian.TRIXIE), work, progress)
    return [sys.executable, next(tree.path.glob("usr/share/python-wheels/pip-*.whl")) / "pip"]


def _explain(wheel: PinnedWheel, error: process.ProgramFailed) -> str:
    title = f"{wheel.name} {wheel.version}"
    if any("DO NOT MATCH THE HASHES" in line for line in error.output):
        return f"The wheel of {title} that pip found is not the published one. Check where it came from."
    return (
        f"Cannot download {title}: {error}. "
        "Set `pypi_url` or pip's index to one that this host can reach, "
        f"or set PIP_NO_INDEX=1 and PIP_FIND_LINKS to a folder with its wheel for {_PLATFORM}. "
        "The template code@1 needs only a Debian mirror."
    )
