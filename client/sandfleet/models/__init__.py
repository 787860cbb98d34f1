"""What the SDK shares with Sandfleet's other packages: above all, the documents that cross HTTP.

Defining a model takes time, so the clients write `models.fleet.TenantRules`, which loads it on first use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "audit",
    "batches",
    "fleet",
    "links",
    "policy",
    "sandboxes",
    "secrets",
    "templates",
    "usage",
    "volumes",
]

if TYPE_CHECKING:
    from . import audit, batches, fleet, links, policy, sandboxes, secrets, templates, usage, volumes
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f".{name}", __name__)
