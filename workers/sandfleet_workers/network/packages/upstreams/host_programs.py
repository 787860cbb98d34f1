"""Ask the host's programs and read its files, either of which may be absent."""

import subprocess
from pathlib import Path


def ask(*argv: str | Path, env: dict[str, str] | None = None) -> str | None:
    """A program's output, or None where it is absent or fails. It runs where no project's settings apply."""
    try:
        done = subprocess.run(
            argv, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def read(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(errors="replace")
    except OSError:
        return ""
