"""The lines are as Firecracker 1.16.1 words them."""

from pathlib import Path

import pytest

from sandfleet_workers.guest import GuestLost
from sandfleet_workers.vm.driver import AccelFault, DiskFailed, DiskFull, VmFault
from sandfleet_workers.vm.firecracker import faults

HOME = Path("/home")


@pytest.mark.parametrize(("code", "kind"), [(28, DiskFull), (5, DiskFailed), (9, type(None))])
def test_only_the_hosts_disk_errors_are_the_fleets_fault(code, kind):
    log = f"Failed to execute Out virtio block request: FileEngine(Sync(Transfer(IOError(Os {{ code: {code},"
    assert type(faults.of_log(log, HOME)) is kind


@pytest.mark.parametrize(
    ("code", "log", "console", "kind", "words"),
    [
        (0, "", "", GuestLost, "rebooted"),
        (0, "", "[ 1.0] Kernel panic - not syncing: oops\r\n", GuestLost, "panicked: oops"),
        (1, "Unexpected exit reason on vcpu run: Shutdown", "", GuestLost, "rebooted"),
        (1, "Received KVM_EXIT_INTERNAL_ERROR signal", "", AccelFault, "it ended"),
        (-6, "on an `Err` value: InvalidAvailIdx { queue_size: 256,", "", GuestLost, "corrupted"),
        (-6, "available virtio descriptors 300 is greater than queue size: 256!", "", GuestLost, "corrupted"),
        (148, "Shutting down VM after intercepting a bad syscall (1).", "", VmFault, "it ended"),
        (-9, "", "Kernel panic - not syncing: Received KVM_EXIT_INTERNAL_ERROR", VmFault, "it ended"),
    ],
)
def test_an_exit_is_blamed_by_its_code_and_log_and_never_on_a_guests_word(code, log, console, kind, words):
    found = faults.of_exit(code, "it ended", log, console)
    assert (type(found), words in str(found)) == (kind, True)


@pytest.mark.parametrize(
    ("words", "kind"),
    [("No space left on device (os error 28)", DiskFull), ("Kvm error: no", AccelFault), ("no", VmFault)],
)
def test_a_refusal_is_told_by_its_cause(words, kind):
    assert type(faults.of_refusal(VmFault(words), HOME)) is kind
