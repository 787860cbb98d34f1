"""A read-only pull-through cache of PyPI, npm and apt, which is all that a guest sees of them."""

from .cache import PackageAccess, PackageCache
from .guest_config import HOST, guest_files, guest_variables

__all__ = ["HOST", "PackageAccess", "PackageCache", "guest_files", "guest_variables"]
