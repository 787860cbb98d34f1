"""Which requests may carry a brokered secret. One that servers could read in several ways may not."""

import re
from collections.abc import Sequence
from urllib.parse import unquote_plus

from sandfleet.models.http.request_paths import normal_path
from sandfleet_store.policy import matches

from .access import BrokeredSecret, EgressDenied
from .broker import Headers, carries

_ORIGIN = re.compile(r"^https?://[^/?]*", re.IGNORECASE)
# Frameworks and proxies let these stand for the request's method, path or host.
_OVERRIDE = re.compile(
    r".*(method-override|http-?method)"
    r"|x-(.*-)?(original|rewrite|forwarded|override|replaced)-(method|url|uri|path|prefix|host)"
    r"|x-(method|host|script-name)|-+method"
)
_SHOWN = 150


def limited(
    method: bytes, target: bytes, headers: Headers, secrets: Sequence[BrokeredSecret]
) -> tuple[bytes, Headers]:
    """The target and the headers to send. Raises if the request has a secret that is not for it."""
    if not (limits := [secret for secret in secrets if secret.requests]):
        return target, headers
    if not (used := [secret for secret in limits if carries(headers, secret)]):
        # A server that leaves this body unread would join it to the next request, which may have a key.
        return target, [*headers, (b"Connection", b"close")] if _has_body(headers) else headers
    path, mark, query = _ORIGIN.sub("", target.decode("latin-1")).partition("?")
    asked = f"{method.decode()} {path}"[:_SHOWN]  # a query may hold anything, so no log gets it
    try:
        path = normal_path(path or "/")
    except ValueError as error:
        raise EgressDenied(f"the secret {used[0].name} is not for {asked}, whose path {error}") from None
    if cause := _other_meaning(method, query, headers):
        raise EgressDenied(f"the secret {used[0].name} is not for {asked} with {cause}")
    for secret in used:
        if not matches(secret.requests, f"{method.decode()} {path}"):
            raise EgressDenied(f"the secret {secret.name} is not for {asked}")
    return (path + mark + query).encode("latin-1"), headers


def _other_meaning(method: bytes, query: str, headers: Headers) -> str | None:
    for name, value in headers:
        if _is_override(name.decode()):
            return f"the header {name.decode():.60}"
        if name.lower() == b"upgrade" and value.lower() != b"websocket":  # later requests would pass unseen
            return "an upgrade to anything but a WebSocket"
    for pair in re.split("[&;]", query):
        if _is_override(key := unquote_plus(pair).partition("=")[0].partition("[")[0]):
            return f"the parameter {key!r:.60}"
    if method in (b"GET", b"HEAD") and _has_body(headers):
        return "a body, which a server may take for another request"
    return None


def _is_override(name: str) -> bool:
    """Servers disagree on case and punctuation: to PHP, `.method` is `_method`."""
    return bool(_OVERRIDE.fullmatch(re.sub(r"[^a-z0-9]", "-", name[:200].lower())))


def _has_body(headers: Headers) -> bool:
    return any(
        name.lower() == b"transfer-encoding" or (name.lower() == b"content-length" and int(value))
        for name, value in headers
    )
