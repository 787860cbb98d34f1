"""A minimal event loop. Under emulation, one turn of asyncio costs more than starting a command."""

import select
import time
from collections.abc import Callable

Callback = Callable[[], None]


class Loop:
    """A callback may be called although its descriptor is not ready."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}

    def watch(self, fd: int, callback: Callback, events: int = select.POLLIN) -> None:
        self._poll.register(fd, events)
        self._watchers[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._poll.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        """Call back once, however often this is asked for in the meantime."""
        self._timers.setdefault(callback, time.monotonic() + seconds)

    def turn(self) -> None:
        timers = self._timers
        timeout = max(0.0, min(timers.values()) - time.monotonic()) * 1000 if timers else None
        for fd, _ in self._poll.poll(timeout):
            if watcher := self._watchers.get(fd):
                watcher()
        if timers:
            now = time.monotonic()
            for callback in [callback for callback, due in timers.items() if due <= now]:
                del timers[callback]
                callback()
