"""The host's side of the channel to a guest's agent. All that a guest sends is untrusted."""

from sandfleet_workers.guest.artifacts import GuestArtifact
from sandfleet_workers.guest.connection import GuestConnection
from sandfleet_workers.guest.context import GuestContext
from sandfleet_workers.guest.errors import GuestError, GuestLost
from sandfleet_workers.guest.files import GuestStat, once
from sandfleet_workers.guest.guest import Guest
from sandfleet_workers.guest.process import Exit, GuestProcess
from sandfleet_workers.guest.state import ChannelState

__all__ = [
    "ChannelState",
    "Exit",
    "Guest",
    "GuestArtifact",
    "GuestConnection",
    "GuestContext",
    "GuestError",
    "GuestLost",
    "GuestProcess",
    "GuestStat",
    "once",
]
