"""Ctrl-C, SIGTERM and SIGHUP all unwind a command, so that it can end what it has started."""

import signal
import time

# A runner may signal a whole process group, and a wrapper in it then passes the same signal on.
_SAME_STOP = 2.0


class Interrupts:
    """Turns the stop signals into one KeyboardInterrupt. Only a later signal interrupts the clean-up."""

    def __init__(self) -> None:
        self._held = False
        self._first: float | None = None

    def arrived(self, *_: object) -> None:
        if self._first is None:
            self._first = time.monotonic()
            if not self._held:
                raise KeyboardInterrupt
        elif time.monotonic() - self._first > _SAME_STOP:
            raise KeyboardInterrupt

    def hold(self) -> None:
        """Keep the first signal back until `release`."""
        self._held = True

    def release(self) -> None:
        self._held = False
        if self._first is not None:
            raise KeyboardInterrupt


def stop_on_signals() -> Interrupts:
    interrupts = Interrupts()
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):  # Windows has the last in place of SIGHUP
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            signal.signal(number, interrupts.arrived)
    return interrupts
