"""What one checkout is to measure, and at which sizes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

MB, MIB = 10**6, 1 << 20
ALL_IMAGES = 20


@dataclass(frozen=True)
class Plan:
    cases: Collection[str]
    scale: float
    inputs: str
    folder: str
    logs: str | None
    quiet_for: float
    most_images: int = ALL_IMAGES

    def scaled(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    @property
    def images(self) -> int:
        return self.scaled(ALL_IMAGES, 2)

    def input(self, name: str) -> Path:
        return Path(self.inputs) / name
