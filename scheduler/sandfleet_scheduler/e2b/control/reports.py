"""A sandbox as E2B's API describes it."""

from typing import Any

from sandfleet import SandboxStatus
from sandfleet.models.spec.network import ANY

from .. import labels
from ..context import Session
from ..ids import public_id
from ..ports import is_public

# E2B's SDKs decide by this what they may ask of a sandbox.
DAEMON_VERSION = "0.6.4"
_EVERYWHERE = "0.0.0.0/0"


def template_of(status: SandboxStatus) -> str:
    return status.labels.get(labels.TEMPLATE) or status.template.partition("@")[0]


def state_of(status: SandboxStatus) -> str | None:
    """None for one that E2B would not list. What the fleet freezes or moves by itself counts as running."""
    if status.state == "destroyed" or not (status.worker or status.snapshot):
        return None
    return "paused" if status.paused or status.state == "lost" else "running"


def listed(status: SandboxStatus) -> dict[str, Any]:
    is_paused = state_of(status) == "paused"
    return {
        "sandboxID": public_id(status.id),
        "templateID": template_of(status),
        "alias": template_of(status),
        "clientID": "sandfleet",
        "envdVersion": DAEMON_VERSION,
        "state": "paused" if is_paused else "running",
        "startedAt": status.created_at,
        "endAt": status.expires_at,
        "pausedRetentionSeconds": None,
        "expiresAt": status.expires_at if is_paused else None,
        "cpuCount": status.cpus,
        "memoryMB": status.memory,
        "diskSizeMB": status.disk,
        "metadata": labels.metadata_of(status.labels),
        "volumeMounts": [],
    }


async def detailed(session: Session, status: SandboxStatus, domain: str) -> dict[str, Any]:
    """With the tokens, so it also answers a create or a connect."""
    front, caller, own = session.front, session.caller, status.labels
    assert caller.id
    public = is_public(front.services, own)
    has_default = bool(status.network.packages) or ANY in status.network.allow
    network = {"allowPublicTraffic": public, "allowOut": status.network.allow, "denyOut": [_EVERYWHERE]}
    return {
        **listed(status),
        **({"pauseMode": "full" if status.paused == "memory" else "filesystem"} if status.paused else {}),
        "domain": domain,
        "envdAccessToken": await front.access.issue(status.id, caller),
        # Also where the ports are public, since the calls for code contexts carry no other token.
        "trafficAccessToken": await front.access.token("traffic", status.id, caller.id),
        "allowInternetAccess": has_default if labels.INTERNET in own else None,
        "network": network | ({"maskRequestHost": own[labels.HOST_MASK]} if labels.HOST_MASK in own else {}),
        "lifecycle": {
            "onTimeout": "kill" if status.on_expiry == "destroy" else "pause",
            "autoResume": labels.AUTO_RESUME in own,
        },
    }
