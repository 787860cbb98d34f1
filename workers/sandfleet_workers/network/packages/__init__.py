"""A read-only pull-through cache of package registries, which is all that a guest sees of them."""

from .cache import PackageAccess, PackageCache
from .sites import Sites

__all__ = ["PackageAccess", "PackageCache", "Sites"]
