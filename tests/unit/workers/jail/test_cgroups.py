from pathlib import Path

import pytest

from sandfleet_workers.jail.cgroups import ProcessCgroups, remove_recorded

V2 = "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1 = "".join(
    f"3{n} 24 0:2{n} /docker/x /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
    for n, name in enumerate(("cpu,cpuacct", "memory", "pids"))
)


def test_version_2_has_one_folder():
    found = ProcessCgroups.parse("0::/system.slice/worker.service\n", V2)
    assert (found.version, found.distinct) == (2, [Path("/sys/fs/cgroup/system.slice/worker.service")])


def test_version_1_wins_where_it_has_the_controllers_and_a_containers_root_is_heeded():
    found = ProcessCgroups.parse(
        "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x/a\n1:pids:/docker/x\n0::/\n", V1 + V2
    )
    assert (found.version, found.folders["memory"]) == (1, Path("/sys/fs/cgroup/memory/a"))


def test_none_is_an_error():
    with pytest.raises(OSError, match="no cgroup file system"):
        ProcessCgroups.parse("0::/\n", "")


def test_only_folders_that_are_named_like_ours_are_removed_after_a_crash(tmp_path):
    ours, other = tmp_path / f"sandfleet-vm-{'0' * 16}", tmp_path / "other"
    for folder in (ours, other):
        folder.mkdir()
    (tmp_path / "cgroups").write_text(f"{ours}\n{other}\n")
    remove_recorded(tmp_path)
    assert (ours.exists(), other.exists()) == (False, True)
