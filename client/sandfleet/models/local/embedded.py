"""Find the embedded fleet of a home, and start it by running the command line."""

import hashlib
import os
import stat
import subprocess
import sys
from pathlib import Path

from ...errors import HostError

# -P keeps the caller's folder, which may hold untrusted code, off the import path.
SANDFLEET = (sys.executable, "-P", "-m", "sandfleet_cli")
# A Unix socket's path holds 107 bytes, and the names in the folder need some.
_LONGEST_FOLDER = 90


def needs_linux(what: str) -> HostError:
    return HostError(
        f"{what} runs only on Linux. To use a fleet from this system, set SANDFLEET_URL and SANDFLEET_TOKEN"
    )


def _user() -> int:
    if sys.platform == "linux":
        return os.geteuid()
    raise needs_linux("the embedded fleet")


def socket_folder(home: Path) -> Path:
    """The folder of the fleet's sockets. Its permissions are all that guards them."""
    folder, user = home / "run", _user()
    if len(os.fsencode(folder)) > _LONGEST_FOLDER:
        digest = hashlib.sha256(os.fsencode(home)).hexdigest()[:16]
        folder = Path(f"/tmp/sandfleet-{user}-{digest}")
    return folder


def api_socket(home: Path) -> Path:
    return socket_folder(home) / "api.sock"


def make_private_folder(folder: Path) -> None:
    """Make `folder`, or check that it is ours, before anything in it is trusted."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != _user() or not stat.S_ISDIR(found.st_mode):
            raise HostError(f"{folder} belongs to another user; set SANDFLEET_HOME to a folder of your own")
        if found.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise HostError(f"cannot use {folder}: {error.strerror}; see SANDFLEET_HOME") from None


def start(home: Path) -> None:
    """Return once the fleet answers. Its notices and build progress go to our standard error."""
    done = subprocess.run(
        [*SANDFLEET, "up", "--on-demand"],
        env={**os.environ, "SANDFLEET_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise HostError(done.stdout.strip() or f"the embedded fleet did not start; see {home / 'fleet.log'}")
