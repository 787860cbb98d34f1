"""What an archive may cost. Everything is charged before it is spent."""

import threading
from dataclasses import dataclass

from sandfleet.errors import SandfleetError, TooLarge

MAX_SIZE = 128 << 30  # what one level of extent blocks and the room for group descriptors can hold
MAX_ENTRIES = 8_000_000


class Cancelled(SandfleetError):
    """The caller set the `cancel` event."""


@dataclass(frozen=True)
class ImageLimits:
    """Both count all archives together, and include what a later one replaces or deletes."""

    size: int = 32 << 30  # bytes of file content
    entries: int = 2_000_000  # files, folders and links

    def __post_init__(self) -> None:
        if not (0 <= self.size <= MAX_SIZE and 0 <= self.entries <= MAX_ENTRIES):
            raise ValueError(f"An image holds at most {MAX_SIZE >> 30} GiB and {MAX_ENTRIES} entries.")


class Budget:
    def __init__(self, limits: ImageLimits, cancel: threading.Event | None = None) -> None:
        self.limits = limits
        self._cancel = cancel
        self._size = self._entries = self._text = self._work = 0

    @property
    def entries(self) -> int:
        return self._entries

    def check(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise Cancelled("Unpacking was cancelled.")

    def content(self, size: int) -> None:
        self._size += size
        if self._size > (limit := self.limits.size):
            shown = f"{limit >> 20} MiB" if limit >> 20 else f"{limit} bytes"
            raise TooLarge(f"The files unpack to more than the limit of {shown}. Leave some out.")

    def entry(self) -> None:
        self._entries += 1
        if self._entries > (limit := self.limits.entries):
            raise TooLarge(f"There are more files and folders than the limit of {limit}. Leave some out.")

    def text(self, size: int) -> None:
        """Names, link targets and attributes, which stay in memory."""
        self._text += size
        if self._text > (limit := (1 << 20) + 128 * self.limits.entries):
            raise TooLarge(f"Names, links and attributes take more than the limit of {limit >> 20} MiB.")

    def work(self, amount: int) -> None:
        """Bytes of headers and of followed links, which cost time though they add nothing."""
        self._work += amount
        if self._work > (limit := (4 << 20) + 4096 * self.limits.entries):
            raise TooLarge(f"The archive's headers and links take more than the limit of {limit >> 20} MiB.")
