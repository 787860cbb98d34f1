"""A read-only pull-through cache of PyPI, npm and apt, which is all that a guest sees of them."""

from .cache import PackageCache
from .guest_config import HOST, guest_setup

__all__ = ["HOST", "PackageCache", "guest_setup"]
