"""Where, and as whom, a guest serves a request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GuestContext:
    """Relative paths start at `cwd`. Missing folders are made, and what is made belongs to `user`."""

    cwd: str
    user: str  # a name or uid, perhaps followed by `:` and a group or gid
    service: str | None = None  # of Compose. There an empty `user` and a relative `cwd` are the container's
