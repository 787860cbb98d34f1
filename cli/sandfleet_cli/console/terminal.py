"""Our terminal, on the systems that have `termios`. Elsewhere commands run as they do behind a pipe."""

import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandfleet import Process, SandfleetError

STDIN = 0
TerminalSize = tuple[int, int]


def terminal_size() -> TerminalSize | None:
    """Rows and columns, if standard input is a terminal that can be passed on."""
    if sys.platform == "win32" or not os.isatty(STDIN):
        return None
    cols, rows = os.get_terminal_size(STDIN)
    return rows or 24, cols or 80


@contextmanager
def raw_terminal(process: Process, size: TerminalSize) -> Iterator[None]:
    """Keys go to the process as they are typed, and its terminal keeps the size of ours."""
    if sys.platform == "win32":
        yield
    else:
        import termios
        import tty

        before = termios.tcgetattr(STDIN)
        tty.setraw(STDIN, termios.TCSADRAIN)  # which keeps what was typed ahead
        try:
            _follow_size(process, size, signal.SIGWINCH)
            yield
        finally:
            with suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


def _follow_size(process: Process, size: TerminalSize, changed: signal.Signals) -> None:
    changes: queue.SimpleQueue[None] = queue.SimpleQueue()  # the one queue that is safe in a signal handler

    def resize(told: TerminalSize) -> None:
        while True:
            with suppress(SandfleetError, OSError):
                if (now := terminal_size()) and now != told:
                    process.resize(*now)
                    told = now
            changes.get()

    signal.signal(changed, lambda *_: changes.put(None))
    threading.Thread(target=resize, args=(size,), daemon=True).start()
