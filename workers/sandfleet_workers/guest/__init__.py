"""The host's side of the channel to a guest's agent. All that a guest sends is untrusted."""

from sandfleet_workers.guest.artifacts import Entry
from sandfleet_workers.guest.connection import Connection
from sandfleet_workers.guest.context import Context
from sandfleet_workers.guest.errors import GuestError, GuestLost
from sandfleet_workers.guest.files import Stat, once
from sandfleet_workers.guest.guest import Guest
from sandfleet_workers.guest.process import Exit, Process
from sandfleet_workers.guest.state import ChannelState

__all__ = [
    "ChannelState",
    "Connection",
    "Context",
    "Entry",
    "Exit",
    "Guest",
    "GuestError",
    "GuestLost",
    "Process",
    "Stat",
    "once",
]
