"""Saved memory resumes only on the devices that it was saved with."""

import hashlib

import pytest

from sandfleet_workers.vm.driver import Shape
from sandfleet_workers.vm.qemu import args


@pytest.mark.parametrize(
    ("accel", "model", "digest"), [("tcg", "max", "6c5b929d29d18260"), ("kvm", "host", "71250125885ce0bd")]
)
def test_the_devices_that_name_a_platform_are_those_of_the_first_release(accel, model, digest):
    layout = args.machine(accel, model, Shape(1, 1, 1)) + args.devices(0, {}) + args.nic(0)
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:16] == digest
