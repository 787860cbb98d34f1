"""The messages that travel in the link's stream. Each belongs to a call, which the host opens."""

import struct
from collections.abc import Iterator

from .link import ProtocolError

# From the host.
REQUEST = 1  # JSON with "op"; opens the call
END = 2  # no more input
CANCEL = 3
# In both directions.
DATA = 4  # input, standard output or a file's content
CREDIT = 5  # the receiver has consumed this much, as 4 bytes
# From the guest.
STDERR = 6
ENTRY = 7  # JSON: an artifact, whose content follows as DATA
EXIT = 8  # JSON: the process has ended, though output may still follow
DONE = 9  # closes the call
REFUSED = 10  # text; closes the call
LOST = 11  # text, outside any call: the image has gone down
OPENED = 12  # a connection has been accepted
CLOSED = 13  # a connection's peer sends no more, though it may still read
STARTED = 14  # a command's process id, as 4 bytes; only if its request has `tell_pid`

REVISION = 9  # of the agent: it rises with each request or field that earlier ones do not know
NOTICE = 0  # the number of a call that gets no answer

MAX_CHUNK = 60 * 1024  # the longest body, except that of a request
MAX_REQUEST = 4 * 1024 * 1024
SYSTEMD = "/.sandfleet/systemd"  # in an image: the path of the systemd to boot
PLACES = ".places"  # on the spare drive: a JSON list of its names, each with the path at which to show it
REPOSITORY_MARKERS = ".repositories"  # likewise: the paths at which it shows signs of a git repository
MAX_PATH = 4096
MAX_SKIPPED = 100  # artifacts that one collection lists as skipped

# These may be sent while the call's credit is above zero. Each costs its length and a fee, so that a
# window also bounds the number of messages.
METERED = (DATA, STDERR, ENTRY, OPENED, CLOSED)
WINDOW = 512 * 1024
FEE = 128
CREDIT_AFTER = WINDOW // 4

_HEADER = struct.Struct("<BII")  # kind, call, length


def encode(kind: int, call: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(kind, call, len(body)) + body


class MessageDecoder:
    """Cuts a stream into messages. `pending` holds the start of one that is not yet complete."""

    def __init__(self, limit: int, pending: bytes = b"") -> None:
        self.pending = bytearray(pending)
        self._limit = limit

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield the kind, call and body of each message that `data` completes."""
        pending = self.pending
        pending += data
        while len(pending) >= _HEADER.size:
            kind, call, length = _HEADER.unpack_from(pending)
            if length > self._limit:
                raise ProtocolError(f"it sent a message of {length} bytes")
            end = _HEADER.size + length
            if len(pending) < end:
                return
            body = bytes(memoryview(pending)[_HEADER.size : end])
            del pending[:end]
            yield kind, call, body


# Of a build's step: where the agent keeps its mounts, and what each one's content is called in its folder.
BUILD_AREA, MOUNTED_ITEM = "/dev/.build", "item"
