import pytest

from sandfleet.errors import HostError
from sandfleet_templates.kit import kernel


@pytest.fixture
def modules(tmp_path):
    (tmp_path / "modules.builtin").write_text("fs/ext4.ko\n")
    (tmp_path / "modules.dep").write_text("ring.ko:\nbus.ko: ring.ko\nd/my-disk.ko: bus.ko ring.ko\n")
    return tmp_path


def test_modules_load_once_after_those_they_need_and_built_in_ones_not_at_all(modules):
    order = kernel.load_order(modules, ["my_disk", "ext4", "bus"])
    assert [file.name for file in order] == ["ring.ko", "bus.ko", "my-disk.ko"]


def test_a_module_that_the_kernel_lacks_is_named(modules):
    with pytest.raises(HostError, match="lacks the module overlay"):
        kernel.load_order(modules, ["overlay"])
