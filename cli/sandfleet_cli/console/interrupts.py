"""Ctrl-C, SIGTERM and SIGHUP all unwind a command, so that it can end what it has started."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from sandfleet import SandfleetError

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

    @property
    def stopping(self) -> bool:
        return self._first is not None and not self._held

    def hold(self) -> None:
        """Keep the first signal back until `release`."""
        self._held = True

    def release(self) -> None:
        self._held = False
        if self._first is not None:
            raise KeyboardInterrupt


_installed = Interrupts()


def stop_on_signals() -> Interrupts:
    global _installed
    _installed = interrupts = Interrupts()
    sys.unraisablehook = _raise_lost_interrupt
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):  # Windows has the last in place of SIGHUP
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
            signal.signal(number, interrupts.arrived)
    return interrupts


@contextmanager
def unwrapped_interrupt() -> Iterator[None]:
    """A library may turn the KeyboardInterrupt into its own error. Pydantic does, while it builds a model."""
    try:
        yield
    except Exception as error:
        if _installed.stopping and not isinstance(error, SandfleetError | OSError):
            raise KeyboardInterrupt from error
        raise


def _raise_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what a finalizer or a weak reference's callback raises, so the next call raises it."""

    def raise_it(frame: FrameType, event: str, _: object) -> None:
        if event in ("call", "c_call"):
            raise KeyboardInterrupt  # which also removes this function

    if lost.exc_type is KeyboardInterrupt:
        sys.setprofile(raise_it)
    else:
        sys.__unraisablehook__(lost)
