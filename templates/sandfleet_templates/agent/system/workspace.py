"""Lets any user work in /workspace, where the image has left that folder empty for the purpose."""

import os

from .users import GuestUser

_PATH = "/workspace"

_is_empty = False


def inspect_image(image: str) -> None:
    global _is_empty
    folder = image + _PATH
    _is_empty = os.path.isdir(folder) and not os.path.islink(folder) and not os.listdir(folder)


def switch_off() -> None:
    """For a build's step, whose layer would otherwise keep the new owner."""
    global _is_empty
    _is_empty = False


def grant_access(user: GuestUser, cwd: str) -> None:
    """Its first user owns it, as git requires. If root has put files there, it is shared like /tmp."""
    if _is_empty and user.uid and f"{cwd}/".startswith(f"{_PATH}/") and os.path.isdir(_PATH):
        status = os.stat(_PATH)
        if status.st_uid == 0 and status.st_mode & 0o7777 == 0o755:
            if os.listdir(_PATH):
                os.chmod(_PATH, 0o1777)
            else:
                os.chown(_PATH, user.uid, user.gid)
