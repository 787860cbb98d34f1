"""E2B's stock SDKs, pointed at a fleet of ours."""

import pytest

# Of a guest with bash and Python whose base snapshot other tests make anyway.
CODE = {"template": "code"}
BUSYBOX = {"template": "base@1", "memory_mb": 128}


def point_sdks_at(patch: pytest.MonkeyPatch, url, key):
    """Always all of these: without them, the SDKs dial E2B's own service."""
    for name, value in {"API_URL": url, "SANDBOX_URL": url, "API_KEY": key, "DOMAIN": "e2b.invalid"}.items():
        patch.setenv(f"E2B_{name}", value)
    patch.delenv("E2B_DEBUG", raising=False)


def native_id(sandbox):
    return sandbox.sandbox_id.replace("sbx", "sbx_")
