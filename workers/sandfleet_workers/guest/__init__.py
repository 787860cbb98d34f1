"""The host's side of the channel to a guest's agent. All that a guest sends is untrusted."""

from sandfleet_workers.guest.artifacts import GuestArtifact as GuestArtifact
from sandfleet_workers.guest.connection import GuestConnection as GuestConnection
from sandfleet_workers.guest.context import GuestContext as GuestContext
from sandfleet_workers.guest.errors import GuestError as GuestError
from sandfleet_workers.guest.errors import GuestLost as GuestLost
from sandfleet_workers.guest.files import GuestStat as GuestStat
from sandfleet_workers.guest.files import once as once
from sandfleet_workers.guest.guest import Guest as Guest
from sandfleet_workers.guest.process import Exit as Exit
from sandfleet_workers.guest.process import GuestProcess as GuestProcess
from sandfleet_workers.guest.state import ChannelState as ChannelState
