"""Sandfleet as an environment of Harbor: `harbor run --env sandfleet.harbor:SandfleetEnvironment`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._environment import SandfleetEnvironment, SandfleetOptions

__all__ = ["SandfleetEnvironment", "SandfleetOptions"]


def __getattr__(name: str) -> object:
    """Only `_environment` imports Harbor, so the other modules load under Python 3.11 too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _environment

    return getattr(_environment, name)
