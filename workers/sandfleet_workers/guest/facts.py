"""What a guest tells about itself in one message, checked here."""

import json
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field

from sandfleet_templates.agent import messages
from sandfleet_workers.guest.call import GuestCall
from sandfleet_workers.guest.errors import GuestError

M = TypeVar("M", bound=BaseModel)
_Count = Annotated[int, Field(ge=0, lt=2**53)]


class GuestCounters(BaseModel):
    ticks: _Count  # of all its CPUs since it booted
    idle_ticks: _Count
    memory_total: _Count
    memory_used: _Count
    memory_cached: _Count
    disk_total: _Count
    disk_used: _Count


async def receive_facts(call: GuestCall, model: type[M]) -> M:
    kind, body = await call.receive() or (None, b"")
    if kind != messages.DATA or await call.receive():
        raise call.violated("it sent something else as facts about itself")
    try:
        return model.model_validate(json.loads(body))
    except (ValueError, RecursionError):
        raise GuestError("the guest's answer is malformed") from None
