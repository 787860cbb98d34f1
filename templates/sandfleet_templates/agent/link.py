"""A reliable byte stream in each direction, over a wire that may lose or garble bytes. No I/O here.

Bytes are addressed by offset and kept until acknowledged. The host leads every recovery: it starts a
new *epoch*, after which both ends ignore older frames and send again what was not acknowledged.
"""

import os
import struct
from binascii import crc32

VERSION = 1
MAGIC = b"\xf5SF\x9c"
MAX_PAYLOAD = 64 * 1024 - 64

# Kinds of frame. Each also acknowledges, and tells the offset of its sender's next byte.
DATA = 0
HELLO = 1  # guest: the port is open
SYNC = 2  # host: a new epoch begins
PING = 3  # host: answer with any frame
GAP = 4  # guest: bytes are missing, so begin a new epoch

_FIELDS = struct.Struct("<4sBBIQQII")  # magic, version, kind, epoch, offset, ack, length, payload's CRC
_HEADER = struct.Struct(_FIELDS.format + "I")  # and the CRC of those fields
_ACK_AFTER = 64 * 1024  # fewer bytes wait for a frame that goes anyway, which spares the guest a wake-up


class ProtocolError(Exception):
    """The peer sent something that no damage on the wire explains."""


class Link:
    """What both ends have in common. The constructor's arguments are all the state worth saving."""

    # 0 or 1. It seeds the header's CRC, so that an end never takes an echo of its own frame for the peer's.
    _SIDE: int

    def __init__(self, received: int = 0, acked: int = 0, unacked: bytes = b"") -> None:
        self.received = received
        self.acked = acked
        self.unacked = bytearray(unacked)
        self.frames_heard = 0
        self.frames_outdated = 0  # from another epoch: of no use, but a sign of life
        self._epoch = 0
        self._cursor = acked  # the next offset to put on the wire
        self._reported = received  # the last acknowledgement put on the wire
        self._signal: int | None = None  # the kind of a frame that is due even without data
        self._wire = bytearray()

    def send(self, data: bytes) -> None:
        self.unacked += data

    def transmit(self) -> bytes:
        """Return the next bytes for the wire, or none if nothing is due."""
        start = self._cursor - self.acked
        kind, self._signal = self._signal, None
        if kind:
            return self._frame(kind, b"")
        if start < len(self.unacked):
            return self._frame(DATA, self.unacked[start : start + MAX_PAYLOAD])
        if kind == DATA or self.received - self._reported >= _ACK_AFTER:
            return self._frame(DATA, b"")
        return b""

    def receive(self, data: bytes | memoryview) -> bytes:
        """Take bytes off the wire, and return those of the peer's stream that they complete."""
        wire = self._wire
        wire += data
        fresh = []
        while len(wire) >= _HEADER.size:
            magic, version, kind, epoch, offset, ack, length, crc, check = _HEADER.unpack_from(wire)
            expected = crc32(wire[: _FIELDS.size], 1 - self._SIDE)
            intact = magic == MAGIC and check == expected and length <= MAX_PAYLOAD
            if not intact or not self._is_current(version, kind, epoch):
                self.frames_outdated += intact
                self._skip()
                continue
            end = _HEADER.size + length
            if len(wire) < end:
                break
            payload = wire[_HEADER.size : end]
            if crc32(payload) != crc:
                self._skip()
                continue
            del wire[:end]
            fresh.append(self._accept(kind, offset, ack, payload))
        return b"".join(fresh)

    def _frame(self, kind: int, payload: bytes | bytearray) -> bytes:
        fields = _FIELDS.pack(
            MAGIC, VERSION, kind, self._epoch, self._cursor, self.received, len(payload), crc32(payload)
        )
        self._cursor += len(payload)
        self._reported = self.received
        return fields + crc32(fields, self._SIDE).to_bytes(4, "little") + payload

    def _skip(self) -> None:
        """Drop bytes up to the next place where a frame could start."""
        start = self._wire.find(MAGIC, 1)
        del self._wire[: start if start > 0 else 1 - len(MAGIC)]

    def _accept(self, kind: int, offset: int, ack: int, payload: bytearray) -> bytearray:
        self.frames_heard += 1
        if ack > self.acked:
            if ack > self.acked + len(self.unacked):
                raise ProtocolError("it acknowledged bytes that were never sent")
            del self.unacked[: ack - self.acked]
            self.acked = ack
            self._cursor = max(self._cursor, ack)
        missing = offset > self.received
        self._react(kind, missing)
        if missing:
            return bytearray()
        del payload[: self.received - offset]
        self.received += len(payload)
        return payload

    def _is_current(self, version: int, kind: int, epoch: int) -> bool:
        """Say whether an intact header belongs to the present conversation."""
        raise NotImplementedError

    def _react(self, kind: int, missing: bool) -> None:
        raise NotImplementedError


class HostLink(Link):
    """Silent until the guest says hello, or until `resync` where the guest is known to listen."""

    _SIDE = 0

    @property
    def started(self) -> bool:
        return self._epoch != 0

    def resync(self) -> None:
        # Random, so that a job cannot print something that passes for a frame of the new epoch.
        self._epoch = int.from_bytes(os.urandom(4), "little") or 1
        self._cursor = self.acked
        self._signal = SYNC

    def ping(self) -> None:
        self._signal = self._signal or PING

    def transmit(self) -> bytes:
        if not self.started:
            return b""
        if self._signal == SYNC:
            # The guest may be waiting for the rest of a frame that was cut: fill that up first.
            return bytes(MAX_PAYLOAD) + super().transmit()
        return super().transmit()

    def _is_current(self, version: int, kind: int, epoch: int) -> bool:
        if epoch == self._epoch and version != VERSION:
            raise ProtocolError(f"it speaks version {version}, and this worker speaks version {VERSION}")
        return epoch == self._epoch

    def _react(self, kind: int, missing: bool) -> None:
        if missing or kind in (HELLO, GAP):
            self.resync()


class GuestLink(Link):
    """Speaks first, then only follows the host: it needs no timer, so an idle guest sleeps."""

    _SIDE = 1

    def __init__(self) -> None:
        super().__init__()
        self.send_hello()

    def send_hello(self) -> None:
        """The wire is new, and whatever was on the old one is lost."""
        self._signal = HELLO

    def _is_current(self, version: int, kind: int, epoch: int) -> bool:
        if kind == SYNC and version == VERSION:
            self._epoch = epoch
            self._cursor = self.acked
        return epoch == self._epoch

    def _react(self, kind: int, missing: bool) -> None:
        if missing:
            self._signal = GAP
        elif kind in (SYNC, PING):
            self._signal = DATA
