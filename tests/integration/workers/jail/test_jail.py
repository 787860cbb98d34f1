"""What a program that has taken over a VMM could do, tried with a shell in the VMM's place."""

import os
import subprocess
import sys

import pytest

from sandfleet.models.local.config import cache
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from sandfleet_workers.jail.cgroups import JailLimits
from sandfleet_workers.jail.jail import JailSpec, open_jail
from tests.support.cluster import clean_environment

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can set the jail up")
LIMITS = JailLimits(cpus=1, memory=64 << 20, tasks=8, file_size=1 << 20)


@pytest.fixture
def jailed(tmp_path):
    busybox = str(ensure_layer(cache(), None, silent).busybox)
    jail, folder = open_jail([busybox, "true"]), tmp_path / "vm"
    assert jail.shortfall is None
    folder.mkdir()
    for name in ("shared", "neighbour"):
        (tmp_path / name).write_text(f"{name}\n")
    (folder / "image").symlink_to(tmp_path / "shared")

    def run(script):
        reading, writing = os.pipe()
        argv = [busybox, "sh", "-c", f"exec >&2; b={busybox}; {script}"]
        process = jail.start(argv, JailSpec(folder, LIMITS, ["disk"]), {}, {2: writing})
        os.close(writing)
        with open(reading) as output:
            said = output.read()
        code = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        process.release()
        assert not any(group.exists() for group in process.cgroups.distinct)
        return code, said

    return run


def test_it_reads_and_writes_its_own_files(jailed, tmp_path):
    assert jailed("$b cat image; echo $$; echo mine > disk") == (0, "shared\n1\n")
    assert (tmp_path / "vm/disk").read_text() == "mine\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "echo x > image",
        "echo x > new",
        "$b cat ../neighbour",
        "$b cat /etc/passwd",
        "$b chmod u+s disk",
        "$b ln -s / link",
        "$b unshare -U $b true",
        "$b nc -l -p 1234",
        f"kill -0 {os.getpid()}",
        "$b head -c 2000000 /dev/urandom > disk",
    ],
    ids=lambda attempt: attempt.rstrip("0123456789"),
)
def test_it_can_do_nothing_else(jailed, attempt):
    code, said = jailed(attempt)
    assert (code != 0, "not found" in said) == (True, False), said


def test_its_cgroup_ends_a_memory_hog_and_stops_a_fork_bomb(jailed):
    assert jailed("exec $b dd if=/dev/urandom of=/dev/null bs=200M count=1 iflag=fullblock")[0] == -9
    assert "can't fork" in jailed("for i in $($b seq 20); do $b sleep 600 & done")[1]


def test_a_worker_that_cannot_jail_refuses_to_start_and_says_how_to_go_on(tmp_path):
    env = clean_environment(home=tmp_path, accel="tcg", fleet_key="k" * 32, store_url=tmp_path.as_uri())
    env["SANDFLEET_REDIS_URL"] = f"unix://{tmp_path}/none"
    argv = ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-m", "sandfleet_cli"]
    done = subprocess.run([*argv, "worker"], env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "CAP_SYS_ADMIN" in done.stderr, "--without-jail" in done.stderr) == (
        125,
        True,
        True,
    )
    doctor = subprocess.run([*argv, "doctor"], env=env, capture_output=True, text=True, timeout=300)
    assert "the jail lacks user, mount" in " ".join(doctor.stdout.split())
