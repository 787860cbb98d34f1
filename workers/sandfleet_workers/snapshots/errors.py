"""Why a snapshot cannot be used."""

from sandfleet_workers.vm.driver import VmFault


class SnapshotIncompatible(VmFault):
    """A snapshot's memory cannot resume on this host."""


class SnapshotDamaged(VmFault):
    def __init__(self, role: str, sha256: str, cause: str) -> None:
        super().__init__(f"the snapshot's {role} (part {sha256}) is damaged: {cause}; use another snapshot")
        self.part = sha256
