"""VMs that can stand in for each other."""

from typing import NamedTuple

from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_templates.models import Image

from ..vm.driver import Shape
from ..vm.warm_shapes import BaseKey


class VmKind(NamedTuple):
    image: Image
    shape: Shape

    @property
    def resources(self) -> ResourceVector:
        return ResourceVector(1, self.shape.cpus, self.shape.memory, self.shape.disk)

    def is_alike(self, other: "VmKind") -> bool:
        """Of one warm shape."""
        return BaseKey.of(*self) == BaseKey.of(*other)
