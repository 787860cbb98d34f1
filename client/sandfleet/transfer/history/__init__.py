"""Gives a checkout a `.git` of its own.

None of the runner's `.git` is copied. A new one is written from what git says of the old, so it has only what
is asked for here, and its bytes do not depend on how the runner happens to store the same commits.
"""

from .packs import GitPack
from .repository import archives, parse_depth

__all__ = ["GitPack", "archives", "parse_depth"]
