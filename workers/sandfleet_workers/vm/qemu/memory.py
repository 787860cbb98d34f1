"""Copies the memory that a guest has changed: most of it while the guest runs, where the host allows that."""

import threading
from pathlib import Path

import structlog

from sandfleet_workers.vm.layout import MEMORY
from sandfleet_workers.vm.process import write_tracker
from sandfleet_workers.vm.process.page_copier import MemoryRange, PageCopier, private_pages
from sandfleet_workers.vm.process.write_tracker import WriteTracker

log = structlog.get_logger()

_MOST_ROUNDS = 6
_FEW_PAGES = 1024  # while so few are copied, a guest writes hardly any
_LEAST_PROGRESS = 0.75


class GuestMemory:
    """One capture at a time: `begin`, perhaps `copy_ahead`, `take` in the pause, and `finish`. All block."""

    def __init__(self, pid: int, mapping: MemoryRange) -> None:
        self._pid, self._mapping = pid, mapping
        self._tracker: WriteTracker | None = None
        self.may_track = write_tracker.is_supported()
        self._closing = threading.Lock()
        self._copier: PageCopier | None = None
        self._target, self._layers = Path(), list[Path]()
        self._only_news = False

    def begin(self, target: Path, *, follows_last: bool) -> None:
        self._copier, self._target, self._layers = PageCopier(self._pid, [self._mapping]), target, []
        self._only_news = follows_last and self._tracker is not None

    def copy_ahead(self) -> None:
        """Copy what has changed, then what changed meanwhile, for as long as that gets less."""
        assert self._copier
        before = self._mapping[1] / _LEAST_PROGRESS
        while self._tracker and len(self._layers) < _MOST_ROUNDS:
            count = self.take()
            self._copier.finish()
            if count <= _FEW_PAGES or count > before * _LEAST_PROGRESS:
                return
            before = count

    def take(self) -> int:
        """Return the number of pages."""
        assert self._copier
        with self._closing:
            if self._tracker:
                wanted, self._only_news = self._tracker.written(ever=not self._only_news), True
            else:
                wanted, self._layers = private_pages(self._pid, [self._mapping]), []
        self._layers.append(self._target / f"{MEMORY}-{len(self._layers)}")
        self._copier.take(wanted, self._layers[-1])
        return wanted.count(1)

    def finish(self) -> list[Path]:
        copier, self._copier = self._copier, None
        assert copier
        copier.finish()
        return self._layers

    def close(self) -> None:
        """Once the VMM has ended. Another thread may still be copying."""
        with self._closing:
            tracker, self._tracker, self.may_track = self._tracker, None, False
            if tracker:
                tracker.close()

    def start_tracking(self) -> None:
        """It ends only if the VMM makes a system call, or ends."""
        with self._closing:
            if not self.may_track:
                return
            self.may_track = False
            try:
                self._tracker = WriteTracker.attach(self._pid, self._mapping)
            except OSError as error:
                log.warning("a VM's memory can be copied only while it is paused", cause=str(error))
