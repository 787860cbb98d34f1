"""Which headers pass between a visitor and a guest, and in what form."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .addresses import WebOrigin

Fields = list[tuple[bytes, bytes]]

# For whatever a guest wrote, on an origin of its own.
ISOLATED = {
    # Not `no-referrer`, under which forms send `Origin: null` and fail their own site's check.
    "referrer-policy": "same-origin",
    "origin-agent-cluster": "?1",  # so that `document.domain` cannot join it to a sibling
    "x-robots-tag": "noindex",
    "x-accel-buffering": "no",
}
_OF_ONE_HOP = rb"connection|keep-alive|te|trailer|transfer-encoding|upgrade|proxy-.*"
# What a proxy in front of us adds describes that hop, and can hold the URL's secret.
# So does a trace's context, with which a guest could add to that trace.
_NOT_TO_GUEST = re.compile(
    _OF_ONE_HOP
    + rb"|host|expect|content-length|forwarded|x-forwarded-.*|x-real-ip|traceparent|tracestate|baggage"
)
# These would act on sibling names, or give orders to a proxy in front of us.
_NOT_TO_VISITOR = re.compile(
    _OF_ONE_HOP
    + rb"|content-length|date|alt-svc|clear-site-data|strict-transport-security|x-accel-.*|x-sendfile|"
    + "|".join(ISOLATED).encode()
)
_TOKEN = re.compile(rb"sf_[0-9a-f]{12}_[0-9a-f]{64}|(e2b_|sfe)[0-9a-f]{76}")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*(=[^;]*)?(?=;|$)", re.IGNORECASE)


def _end_to_end(fields: Fields, dropped: re.Pattern[bytes]) -> Iterable[tuple[bytes, bytes]]:
    listed = b",".join(value.lower() for name, value in fields if name == b"connection")
    named = {each.strip() for each in listed.split(b",")}
    return ((name, value) for name, value in fields if name not in named and not dropped.fullmatch(name))


@dataclass(frozen=True)
class HeaderRules:
    """Of one request. They leave its framing to the caller: the length, and `Connection`."""

    public: WebOrigin
    port: int
    keep_host: bool
    host_mask: str | None = None

    def to_guest(self, fields: Fields) -> Fields:
        seen = self.public if self.keep_host else WebOrigin("http", "localhost", f":{self.port}")
        passed = [(b"host", (self.host_mask or f"{seen.host}{seen.port}").encode())]
        if self.keep_host:
            passed.append((b"x-forwarded-proto", seen.scheme.encode()))
        public = str(self.public).encode()
        for name, value in _end_to_end(fields, _NOT_TO_GUEST):
            if _TOKEN.search(value):
                continue
            if name in (b"origin", b"referer") and (value + b"/").startswith(public + b"/"):
                passed.append((name, str(seen).encode() + value.removeprefix(public)))
            elif name != b"referer":  # the address of the page that led here can be a secret too
                passed.append((name, value))
        return passed

    def to_visitor(self, fields: Fields, *, cors: bool) -> Fields:
        """Without `cors`, no script of another origin can read the answer, whatever the guest allows."""
        local = rb"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):%d(?=[/?#]|$)" % self.port
        passed = [(name.encode(), value.encode()) for name, value in (ISOLATED | {"vary": "origin"}).items()]
        for name, value in _end_to_end(fields, _NOT_TO_VISITOR):
            if name == b"set-cookie":
                value = _COOKIE_DOMAIN.sub(b"", value)
            elif name in (b"location", b"content-location") and (own := re.match(local, value)):
                value = str(self.public).encode() + value[own.end() :]
            if not _CONTROL.search(value) and (cors or not name.startswith(b"access-control-")):
                passed.append((name, value))
        return passed
