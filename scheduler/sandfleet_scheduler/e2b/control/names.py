"""What the name of a template stands for."""

from typing import Any

from ..context import Session

# E2B's own templates. Sandfleet's `base` is still there as `base@1`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "base": {"template": "e2b"},
    "code-interpreter-v1": {"template": "e2b-code", "memory": "1G"},
}


async def template_fields(session: Session, name: str) -> dict[str, Any]:
    """The fields of a sandbox that starts from it."""
    return _DEFAULTS.get(name) or {"template": name}
