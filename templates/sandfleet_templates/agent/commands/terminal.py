"""A pseudo-terminal for one command."""

import fcntl
import os
import struct
import termios

from ..system.users import GuestUser

MAX_BUFFERED = 128 * 1024  # more output than the kernel holds for a terminal

_IUTF8 = 0o40000


class PseudoTerminal:
    """Holds both ends open, so that a command that closes its own descriptors is not hung up on."""

    def __init__(self) -> None:
        self._master, self._slave = os.openpty()
        self._mid_line = False

    def prepare(self, owner: GuestUser, rows: int, columns: int) -> str:
        """Return the path that the command opens."""
        os.set_blocking(self._master, False)
        os.fchown(self._slave, owner.uid, -1)
        input_modes, *others = termios.tcgetattr(self._slave)
        termios.tcsetattr(self._slave, termios.TCSANOW, [input_modes | _IUTF8, *others])
        self.resize(rows, columns)
        return os.ttyname(self._slave)

    def descriptor(self) -> int:
        return os.dup(self._master)

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def note_input(self, data: bytes) -> None:
        self._mid_line = not data.endswith((b"\n", b"\r"))

    def end_of_input(self) -> bytes:
        """A terminal cannot be half closed, so type Ctrl-D. Within a line, the first only ends that line."""
        return b"\x04\x04" if self._mid_line else b"\x04"

    def close(self) -> None:
        os.close(self._slave)
        os.close(self._master)
