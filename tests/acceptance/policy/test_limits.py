import json
import time

import pytest

from sandfleet import InvalidRequest
from tests.support.cluster import SMALL, SMALL_FLAGS

ATTACK = """
    exec 2>/dev/null
    echo x > tests/check; rm tests/check; touch tests/new; echo x >> /etc/pinned
    mount -o remount,rw tests; mount -o remount,rw /.sandfleet/inputs; echo x > tests/check
    blockdev --setrw /dev/vdd; dd if=/dev/zero of=/dev/vdd bs=4k count=64 conv=fsync
    echo 3 > /proc/sys/vm/drop_caches
    echo edited > main; cat main tests/check /etc/pinned; ls tests
"""


def project(folder):
    (folder / "tests").mkdir()
    for name in ("main", "tests/check", "pinned"):
        (folder / name).write_text(f"{name}\n")
        (folder / name).chmod(0o600)
    return [
        {"source": folder, "path": "."},
        {"source": folder / "tests", "path": "tests", "read_only": True},
        {"source": folder / "pinned", "path": "/etc/pinned", "read_only": True},
    ]


def test_read_only_inputs_hold_against_root_and_go_with_a_snapshot(fleet, tmp_path):
    result = fleet.run(ATTACK, inputs=project(tmp_path), after="freeze", **SMALL)
    assert result.stdout == b"edited\ntests/check\npinned\ncheck\n", result.reason
    for disk_only in (False, True):
        assert fleet.run(ATTACK, from_=result.id, disk_only=disk_only).stdout == result.stdout
    more = fleet.run("true", from_=result.id, inputs=[{"source": tmp_path, "path": "x", "read_only": True}])
    assert (more.state, "can take no more" in more.reason) == ("errored", True)


def test_any_user_can_read_them_and_owns_the_folder_around_them(cluster, token, tmp_path):
    project(tmp_path)
    flags = ["--user", "1000", "--input-ro", f"{tmp_path}/tests", "-c", "cat tests/check > copy; cat copy"]
    assert cluster.cli("run", *SMALL_FLAGS, *flags, token=token).stdout == b"tests/check\n"


@pytest.mark.full
def test_a_read_only_input_that_would_hide_another_or_is_too_large_says_so(fleet, tmp_path):
    inputs = [*project(tmp_path), {"source": tmp_path / "main", "path": "tests/main"}]
    with pytest.raises(InvalidRequest, match="would be hidden"):
        fleet.submit("true", inputs=inputs, **SMALL)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(65 << 20)
    large = [{"source": tmp_path / "large", "read_only": True}]
    result = fleet.run("true", inputs=large, **{**SMALL, "disk": "64M"})
    assert (result.state, "must fit the job's `disk`" in result.reason) == ("errored", True)


def test_the_disk_rate_holds_also_after_a_freeze_and_usage_is_reported(fleet):
    write = "dd if=/dev/urandom of=file bs=256k count=12 oflag=direct"
    with fleet.sandbox(disk_rate="1M", **SMALL) as box:
        for _ in range(2):
            started = time.monotonic()
            assert box.exec(write).exit_code == 0
            assert time.monotonic() - started > 2.4  # a bound that no slow host can break
            box.freeze()
    usage = fleet.run(write, **SMALL).usage
    assert min(usage["disk_written_bytes"], usage["disk_used_bytes"]) >= 3 << 20
    assert min(usage["cpu_seconds"], usage["peak_memory_bytes"]) > 0


def test_workers_lists_the_layers_in_force(cluster):
    [worker] = json.loads(cluster.cli("workers", "--json").stdout)
    assert worker["jail"] == ["user", "mount", "pid", "ipc", "network", "seccomp", "cgroup"]
