"""Serve the dashboard's files. They hold no data, so they need no token."""

import hashlib
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from sandfleet.errors import NotFound

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`, whose answers depend on the host.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{what} 'none'" for what in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # with no policy allowed, no string can become markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    found = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in found}


@router.get("/")
@router.get("/dashboard")
async def go_to_dashboard() -> Response:
    return RedirectResponse("dashboard/")  # relative, as a proxy may serve us below a path


@router.get("/dashboard/{name:path}")
async def get_dashboard_file(name: str, request: Request) -> Response:
    name = name or "index.html"
    if (content := _files().get(name)) is None:
        raise NotFound(f"the dashboard has no file {name!r:.200}")
    headers = {**_HEADERS, "etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])
