"""Tell the requests of E2B's SDKs from all others, on the addresses that serve both."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.middleware.observe import ObserveRequests
from ..api.services import Services
from ..api.visitors.addresses import E2B_LABEL, WebOrigin
from .access import Access, sandbox_in
from .app import make_control_app, make_inside_app
from .context import Front
from .cors import announced_headers

# The ports at which E2B's own programs listen in a sandbox: its daemon's, and its interpreter's.
_OWN_PORTS = ("49983", "49999")
_CONTROL_PATH = re.compile(r"(/v[23])?/(sandboxes|snapshots|templates)(/.*)?")


class E2bFront:
    def __init__(self, services: Services, api: ASGIApp) -> None:
        self.shared = Front(services, api, Access(services.backends))
        self._control, self._inside = (
            ObserveRequests(make(self.shared), services.http_metrics, "e2b")
            for make in (make_control_app, make_inside_app)
        )

    def before(self, others: ASGIApp) -> ASGIApp:
        async def either(scope: Scope, receive: Receive, send: Send) -> None:
            await (self._app_for(scope) or others)(scope, receive, send)

        return either

    def _app_for(self, scope: Scope) -> ASGIApp | None:
        path = scope["path"]
        if (label := self.shared.services.addresses.label(WebOrigin.of(scope))) is not None:
            if not (match := E2B_LABEL.fullmatch(label)) or match[1] not in _OWN_PORTS:
                return None
            scope["sandbox"] = match[2]
            return self._inside
        if path.startswith("/v1/"):
            return None
        if _CONTROL_PATH.fullmatch(path):  # first, as some SDKs name a sandbox in these requests too
            return self._control
        headers = Headers(scope=scope)
        names_sandbox = "e2b-sandbox-id" in headers or "e2b-sandbox-id" in announced_headers(scope)
        if names_sandbox or sandbox_in(headers.get("x-access-token", "")) or path == "/files":
            return self._inside
        return self._control if "x-api-key" in headers else None
