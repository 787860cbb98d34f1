"""A sandbox's disk after its VMM has crashed."""

import os
import signal
from contextlib import suppress

import pytest

from tests.support.cluster import SMALL, vms_in
from tests.support.processes import wait_until


@pytest.mark.full
def test_synced_files_outlive_the_vmm_with_a_snapshot_behind_them_or_none(host, fleet):
    with fleet.sandbox(idle_timeout=0, **SMALL) as box:
        for number in range(2):
            box.exec(f"echo {number} >> log; sync")
            for pid in vms_in(host.home):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            wait_until(lambda: box.state == "lost", "the sandbox to be lost", 120)
            assert box.resume().rollback is None
            box.freeze()
        assert box.read("log") == b"0\n1\n"
