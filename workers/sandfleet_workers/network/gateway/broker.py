"""Put real values in place of placeholders in a request's headers, and take them out of what comes back."""

import base64
import binascii
import json
import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from .access import BrokeredSecret, EgressDenied, EgressFailed

Headers = list[tuple[bytes, bytes]]

_ROUTING = (b"host", b"content-length", b"transfer-encoding", b"connection", b"upgrade")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Replacer:
    """Replaces texts in one pass, the longest first. In a stream they may be split anywhere."""

    def __init__(self, pairs: Mapping[bytes, bytes]) -> None:
        self._pairs = {old: new for old, new in pairs.items() if old}
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._replace(data, final=True)[0]

    def feed(self, data: bytes) -> bytes:
        """Only an ending that may be the start of a text is held back, so events stream on undelayed."""
        done, self._held = self._replace(self._held + data, final=False)
        return done

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self.whole(held)

    def _replace(self, data: bytes, *, final: bool) -> tuple[bytes, bytes]:
        # No regular expression, as `re` would keep the secrets in its cache.
        places = {old: data.find(old) for old in self._pairs}
        parts, at = [], 0
        limit = len(data) if final else self._undecided(data, 0)
        while found := [(place, -len(old), old) for old, place in places.items() if 0 <= place < limit]:
            place, _, old = min(found)
            parts += [data[at:place], self._pairs[old]]
            at = place + len(old)
            places |= {each: data.find(each, at) for each, was in places.items() if 0 <= was < at}
            if at > limit:
                limit = self._undecided(data, at)
        return b"".join([*parts, data[at:limit]]), data[limit:]

    def _undecided(self, data: bytes, start: int) -> int:
        """Where the longest ending begins that more data could complete to a text."""
        earliest = len(data)
        for old in self._pairs:
            place = max(start, len(data) - len(old) + 1)
            while (place := data.find(old[:1], place, earliest)) >= 0:
                if old.startswith(data[place:]):
                    earliest = place
                place += 1
        return earliest


def insert_secrets(headers: Headers, secrets: Sequence[BrokeredSecret]) -> tuple[Headers, Replacer]:
    """The headers to send, and what undoes the change in the response."""
    # A value stored from a file or by `echo` often ends in a newline, which is no part of the key.
    values = {secret.placeholder.encode(): secret.value.strip().encode() for secret in secrets}
    forth = Replacer(values)
    back = {form: placeholder for placeholder, value in values.items() for form in _spellings(value)}
    sent = []
    logins = [text for name, text in headers if name.lower() == b"authorization"]
    if len(logins) > 1:
        raise EgressDenied("a request with several Authorization headers")
    for name, text in headers:
        if name.lower() == b"accept-encoding":  # a compressed echo could not be seen
            continue
        real = text if name.lower() in _ROUTING else forth.whole(text)
        for secret in secrets:
            if (placeholder := secret.placeholder.encode()) in text and _CONTROL.search(values[placeholder]):
                raise EgressFailed(
                    f"the secret {secret.name} has a control character, which no header can hold"
                )
        if name.lower() == b"authorization" and (login := _basic(text)) and forth.whole(login) != login:
            encoded = base64.b64encode(forth.whole(login))
            back |= dict.fromkeys(_spellings(encoded), base64.b64encode(login))
            real = b"Basic " + encoded
        sent.append((name, real))
    return [*sent, (b"Accept-Encoding", b"identity")], Replacer(back)


def carries(headers: Headers, secret: BrokeredSecret) -> bool:
    """Whether its placeholder is anywhere that `insert_secrets` looks."""
    placeholder = secret.placeholder.encode()
    return any(placeholder in text or placeholder in (_basic(text) or b"") for _, text in headers)


def _basic(text: bytes) -> bytes | None:
    scheme, _, encoded = text.partition(b" ")
    try:
        return base64.b64decode(encoded) if scheme.lower() == b"basic" else None
    except binascii.Error:
        return None


def _spellings(value: bytes) -> set[bytes]:
    """As it is, and as JSON and URLs have it."""
    in_json = json.dumps(value.decode())[1:-1]
    return {value, *(text.encode() for text in (in_json, in_json.replace("/", "\\/"), quote(value, safe="")))}
