"""Usage as whole numbers, so that sums are exact in any order. `lua/lib/usage.lua` has the same places."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

_GIB = 2**30


class Amounts(NamedTuple):
    cpu_ms: int = 0
    memory_mib_ms: int = 0
    kept_byte_seconds: int = 0
    stored_bytes: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    runs: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split()))

    @classmethod
    def total(cls, many: Iterable[Sequence[int]]) -> Self:
        return cls(*map(sum, zip(*many, strict=True)))

    @property
    def text(self) -> str:
        return " ".join(map(str, self))

    def public(self) -> dict[str, int | float]:
        """In the units of `UsageTotals`."""
        return {
            "cpu_seconds": self.cpu_ms / 1000,
            "memory_gib_seconds": self.memory_mib_ms / (1024 * 1000),
            "stored_gib_days": self.kept_byte_seconds / (_GIB * 86400),
            "stored_bytes": self.stored_bytes,
            "sent_bytes": self.sent_bytes,
            "received_bytes": self.received_bytes,
            "runs": self.runs,
        }


class JobUsage(NamedTuple):
    """Of one run so far, or of all the runs of a job or a sandbox."""

    amounts: Amounts = Amounts()
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    peak_memory_bytes: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        amounts, read, written, peak = text.rsplit(" ", 3)
        return cls(Amounts.parse(amounts), int(read), int(written), int(peak))

    @property
    def text(self) -> str:
        return " ".join((self.amounts.text, *map(str, self[1:])))

    def plus(self, other: Self) -> "JobUsage":
        return JobUsage(
            Amounts.total((self.amounts, other.amounts)),
            self.disk_read_bytes + other.disk_read_bytes,
            self.disk_written_bytes + other.disk_written_bytes,
            max(self.peak_memory_bytes, other.peak_memory_bytes),
        )

    def public(self) -> dict[str, int | float]:
        """For the `usage` of a status."""
        fields = self.amounts.public() | self._asdict()
        return {name: value for name, value in fields.items() if name not in ("amounts", "stored_gib_days")}
