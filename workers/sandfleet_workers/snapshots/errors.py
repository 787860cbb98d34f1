"""Why a snapshot cannot be used."""

from sandfleet_workers.vm.driver import VmFault


class SnapshotIncompatible(VmFault):
    """A snapshot's memory cannot resume on this host."""
