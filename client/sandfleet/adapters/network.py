"""What a task gets that expects the internet."""

import os
from typing import Any

from ..errors import InvalidRequest
from ..models.spec.network import ANY, BUILT_IN_REGISTRIES

_VARIABLE = "SANDFLEET_EVAL_NETWORK"
_NETWORKS: dict[str, dict[str, Any]] = {
    "none": {},
    "packages": {"packages": BUILT_IN_REGISTRIES},
    "any": {"packages": BUILT_IN_REGISTRIES, "allow": [ANY]},
}


def eval_network(otherwise: str) -> dict[str, Any]:
    """`otherwise` tells the user of the other way to choose."""
    if (choice := os.environ.get(_VARIABLE, "")) in _NETWORKS:
        return _NETWORKS[choice]
    if choice:
        raise InvalidRequest(f"{_VARIABLE} must be none, packages or any, and not {choice!r:.70}")
    raise InvalidRequest(
        "Docker would give this task the whole internet, and without it its score may be lower. "
        f"Set {_VARIABLE} to none, packages or any, or {otherwise}"
    )


def build_network() -> dict[str, Any] | None:
    """None is a build's default, the registries."""
    return _NETWORKS["any"] if os.environ.get(_VARIABLE) == "any" else None
