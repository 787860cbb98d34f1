"""A tenant's image comes from the store's chunks: as it is read, or whole where the VMM needs a file."""

import pytest

from tests.support.processes import scaled

SHAPE = {"memory": "128M", "disk": "256M"}
WRITE = "head -c 3m /dev/urandom > /data && md5sum /data > /sum"
CHECK = "echo 3 > /proc/sys/vm/drop_caches; md5sum -c /sum"


@pytest.mark.full
def test_a_built_image_reads_back_before_and_after_a_freeze(fleet):
    built = fleet.build_template("stored", base="base", run=WRITE, **SHAPE).wait(scaled(300))
    assert built.state == "succeeded", built.reason
    with fleet.sandbox(template="stored", idle_timeout=0, **SHAPE) as box:
        assert box.exec(CHECK).stdout == b"/data: OK\n"
        box.freeze()
        assert box.exec(CHECK).stdout == b"/data: OK\n"
