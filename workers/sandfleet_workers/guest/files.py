"""Files' content for a guest, and checks of what it answers about its files."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from sandfleet_templates.agent import messages
from sandfleet_workers.guest.call import GuestCall


@dataclass(frozen=True, config=ConfigDict(strict=True))
class GuestStat:
    kind: Literal["file", "folder", "other"]
    size: Annotated[int, Field(ge=0, lt=1 << 63)]
    mode: Annotated[int, Field(ge=0, le=0o7777)]


_STAT = TypeAdapter(GuestStat)


async def once(data: bytes) -> AsyncGenerator[bytes, None]:
    """Bytes as a stream of one chunk."""
    yield data


async def receive_content(call: GuestCall) -> AsyncIterator[bytes]:
    while message := await call.receive():
        kind, data = message
        if kind != messages.DATA or not data:
            raise call.violated("it sent something else as a file's content")
        yield data


async def receive_opening(call: GuestCall) -> bytes:
    kind, body = await call.receive() or (None, b"")
    if kind != messages.OPENED:
        raise call.violated("it neither began nor refused a request")
    return body


async def receive_time(call: GuestCall) -> float:
    kind, text = await call.receive() or (None, b"")
    if kind != messages.DATA or not re.fullmatch(rb"\d{1,12}\.\d{1,20}", text) or await call.receive():
        raise call.violated("it sent something else as the time")
    return float(text)


async def receive_stat(call: GuestCall) -> GuestStat | None:
    message = await call.receive()
    if message is None:
        return None
    if message[0] != messages.DATA or await call.receive():
        raise call.violated("it sent something else as a file's status")
    try:
        return _STAT.validate_json(message[1])
    except ValidationError:
        raise call.violated("it sent a malformed status of a file") from None
