import subprocess

import pytest

from tests.testhost import CHECKOUT, qemu_10_folder, run_in_test_host

pytestmark = pytest.mark.full

FACTS = """
import fcntl, os, pathlib, socket, sys
from sandfleet_templates import kit, stock, system
cache = pathlib.Path(os.environ["SANDFLEET_CACHE"])
KVM_CREATE_VM = 0xAE01
print("vm", fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), KVM_CREATE_VM) > 0)
print("memory" in pathlib.Path("/sys/fs/cgroup/command/cgroup.controllers").read_text().split())
print(socket.if_nameindex(), system.missing_packages())
print(bool(kit.cached_kit(cache)), bool(stock.cached_stock("base", cache)))
print(os.getcwd(), os.environ["GREETING"], file=sys.stderr)
sys.exit(7)
"""


def test_the_host_has_kvm_cgroup_v2_and_the_product_ready_to_boot():
    code, output = run_in_test_host(["python", "-c", FACTS], env={"GREETING": "it's me"})
    facts = ["vm True", "True", "[(1, 'lo')] []", "True True", f"{CHECKOUT} it's me"]
    assert output.splitlines() == facts
    assert code == 7


def test_a_command_that_never_ends_times_out():
    with pytest.raises(TimeoutError):
        run_in_test_host(["sleep", "infinity"], timeout=1)


@pytest.mark.parametrize("name", ["qemu-system-x86_64", "qemu-img"])
def test_qemu_10_also_runs_outside_the_host(name):
    assert "version 10.0." in subprocess.check_output([qemu_10_folder() / name, "--version"], text=True)
