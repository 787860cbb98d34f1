"""Makes a base snapshot again, primed, where a job was waiting for it the first time."""

import asyncio
import time
from collections.abc import Callable

import structlog

from ..host.idle_cpus import IdleCpus
from ..vm.factory import MachineFactory
from .refill import Refill, Refills
from .vm_kind import VmKind

log = structlog.get_logger()

_AFTER_A_FAILURE, _AFTER_A_CANCEL = 600.0, 60.0


class BasePrimer:
    def __init__(
        self, machines: MachineFactory, refills: Refills[VmKind], has_room: Callable[[VmKind], bool]
    ) -> None:
        self.wanted: dict[VmKind, str] = {}  # each with the tenant that pays for it
        self._machines, self._refills, self._has_room = machines, refills, has_room
        self._not_before: dict[VmKind, float] = {}
        self._idle = IdleCpus()

    def note_use(self, tenant: str, kind: VmKind) -> None:
        if self._is_worth_it(kind) and not any(map(kind.is_alike, (*self.wanted, *self._not_before))):
            self.wanted[kind], self._idle = tenant, IdleCpus()

    def forget(self, fits: Callable[[str, VmKind], bool]) -> None:
        self.wanted = {kind: tenant for kind, tenant in self.wanted.items() if not fits(tenant, kind)}

    def trim(self) -> None:
        self.forget(lambda _, kind: not self._is_worth_it(kind))
        self._not_before = {kind: end for kind, end in self._not_before.items() if time.monotonic() < end}

    def start(self) -> None:
        """On one of them, if a CPU has been idle of late."""
        if not (self.wanted and self._idle.has_spare()):
            return
        for kind, tenant in self.wanted.items():
            refill = Refill(tenant, kind, True, kind.shape.cpus, primes_base=True)
            if refill not in self._refills and self._refills.may_start(refill):
                self._refills.start(refill, self._prime(refill))
                return

    def _is_worth_it(self, kind: VmKind) -> bool:
        return self._machines.lacks_priming(*kind) and self._has_room(kind)

    async def _prime(self, refill: Refill[VmKind]) -> None:
        kind, pause = refill.kind, _AFTER_A_CANCEL
        try:
            async with asyncio.timeout(self._refills.deadline(refill)):
                await self._machines.prime_base(*kind)
        except Exception as error:  # the base that is there serves on
            log.warning("cannot prime a base snapshot", template=kind.image.ref, cause=str(error))
            pause = _AFTER_A_FAILURE
        finally:
            self._not_before[kind] = time.monotonic() + pause
            self.wanted.pop(kind, None)
