"""MicroVMs: drivers, base snapshots, and the machines cloned from them."""

from sandfleet_workers.network.namespace import GuestNetwork
from sandfleet_workers.snapshots.local import LocalSnapshot
from sandfleet_workers.vm.driver import Accel, Damaged, Driver, Incompatible, Shape, VmFault
from sandfleet_workers.vm.drivers import can_emulate, driver_for, open_driver
from sandfleet_workers.vm.factory import Machines
from sandfleet_workers.vm.kvm import KvmProbe, probe_kvm
from sandfleet_workers.vm.machine import Machine
from sandfleet_workers.vm.process.usage import Usage

__all__ = [
    "Accel",
    "Damaged",
    "Driver",
    "GuestNetwork",
    "Incompatible",
    "KvmProbe",
    "LocalSnapshot",
    "Machine",
    "Machines",
    "Shape",
    "Usage",
    "VmFault",
    "can_emulate",
    "driver_for",
    "open_driver",
    "probe_kvm",
]
