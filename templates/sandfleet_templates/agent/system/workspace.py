"""Lets any user work in /workspace, where the image has left that folder empty for the purpose."""

import os

from .users import Account

_PATH = "/workspace"

_vacant = False


def survey(image: str) -> None:
    global _vacant
    folder = image + _PATH
    _vacant = os.path.isdir(folder) and not os.path.islink(folder) and not os.listdir(folder)


def admit(user: Account, cwd: str) -> None:
    """The first to come owns it, as git demands. One who finds root's files there shares it, like /tmp."""
    if _vacant and user.uid and f"{cwd}/".startswith(f"{_PATH}/") and os.path.isdir(_PATH):
        status = os.stat(_PATH)
        if status.st_uid == 0 and status.st_mode & 0o7777 == 0o755:
            if os.listdir(_PATH):
                os.chmod(_PATH, 0o1777)
            else:
                os.chown(_PATH, user.uid, user.gid)
