"""The VM that installs a stock template's packages where no chroot is allowed."""

import pytest

from sandfleet.errors import HostError
from sandfleet.models.local import config
from sandfleet_templates import ext4
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from sandfleet_templates.stock import build_vm
from sandfleet_templates.tree import Tree

pytestmark = pytest.mark.full

SCRIPT = """#!/busybox sh
/busybox sleep 0.1; echo awake; /busybox stty onlcr; echo b > /proc/sysrq-trigger
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the script in an emulated VM. Each of its first boots gets one of `faults` as an argument."""
    layer, tree, command = (
        ensure_layer(config.cache(), None, silent),
        Tree(tmp_path / "tree"),
        build_vm.command,
    )
    for folder in ("dev", "proc", "sys"):
        tree.mkdir(folder)
    tree.write("busybox", layer.busybox.read_bytes(), 0o755)
    tree.write("script", SCRIPT, 0o755)
    ext4.write_image(tree, disk := tmp_path / "disk")
    initramfs = tmp_path / "initramfs"
    initramfs.write_bytes(layer.initramfs(["virtio_mmio", "virtio_blk", "ext4"], "/script"))
    monkeypatch.setattr(build_vm, "fastest_cpu", lambda: build_vm.EMULATION)

    def run_with(faults):
        def with_a_fault(*files, arguments, **options):
            return command(*files, arguments=[*arguments, faults.pop() if faults else ""], **options)

        monkeypatch.setattr(build_vm, "command", with_a_fault)
        build_vm.run(layer.kernel, initramfs, [disk], (lines := []).append)
        return lines

    return run_with


def test_a_guest_whose_timer_is_off_boots_again_and_runs_its_script_once(run):
    lines = run(["noapictimer"])
    assert any(build_vm.BAD_TIMER in line for line in lines)
    assert lines.count("awake") == 1


def test_a_timer_that_is_always_late_ends_the_build(run, monkeypatch):
    monkeypatch.setattr(build_vm, "BOOT_TRIES", 2)
    with pytest.raises(HostError, match="booted 2 times, and each time its timer was calibrated wrongly"):
        run(["timer_mult=1000"] * 2)
