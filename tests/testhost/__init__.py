"""A Debian 13 guest with emulated AMD-V: real KVM, cgroup v2 and QEMU 10 on a machine that has none.

It proves behaviour, never speed.
"""

from tests.testhost.qemu import qemu_10_folder
from tests.testhost.run import CHECKOUT, run_in_test_host

__all__ = ["CHECKOUT", "qemu_10_folder", "run_in_test_host"]
