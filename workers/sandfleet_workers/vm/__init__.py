"""MicroVMs: drivers, base snapshots, and the machines cloned from them."""

from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.vm.driver import Accel, Driver, Shape, SnapshotDamaged, SnapshotIncompatible, VmFault
from sandfleet_workers.vm.drivers import can_emulate, driver_for, open_driver
from sandfleet_workers.vm.factory import MachineFactory
from sandfleet_workers.vm.kvm import KvmProbe, probe_kvm
from sandfleet_workers.vm.machine import Machine
from sandfleet_workers.vm.process.usage import VmUsage

__all__ = [
    "Accel",
    "Driver",
    "GuestNetwork",
    "KvmProbe",
    "LocalSnapshot",
    "Machine",
    "MachineFactory",
    "Shape",
    "SnapshotDamaged",
    "SnapshotIncompatible",
    "VmFault",
    "VmUsage",
    "can_emulate",
    "driver_for",
    "open_driver",
    "probe_kvm",
]
