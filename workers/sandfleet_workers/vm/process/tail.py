"""The last of what a program has written to a pipe."""

import asyncio
import contextlib
import os
from collections.abc import Callable


class Tail:
    """Owns the descriptor."""

    def __init__(self, pipe: int, size: int) -> None:
        self.on_output: Callable[[str], None] = lambda text: None  # gets what is new, after what was kept
        self._pipe, self._size, self._kept = pipe, size, b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self._read)

    @property
    def text(self) -> str:
        return self._kept.decode(errors="replace")

    def close(self) -> None:
        self._read()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, 65536):
                recent = self._kept + data
                self._kept = recent[-self._size :]
                self.on_output(recent.decode(errors="replace"))
            else:
                self._loop.remove_reader(self._pipe)
