"""The embedded fleet on a disk that runs full."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cluster import SANDFLEET, SMALL_FLAGS, Embedded, processes_in, vms_in
from tests.support.embedded import assert_one_message, notices
from tests.support.processes import scaled, wait_until


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


class SmallDisk:
    """A tmpfs in a mount namespace of its own, which ends with the process that holds it."""

    def __init__(self, holder, folder):
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.prefix = ["nsenter", "--target", str(holder.pid), *user, "--mount"]
        self.folder, self.seen_from_here = folder, Path(f"/proc/{holder.pid}/root{folder}")
        self.fleet = Embedded(folder / "home", pool_size=0, retry_backoff=0.1)
        (self.seen_from_here / "filler").touch()

    def cli(self, *arguments, **variables):
        env = {**self.fleet.env, **variables}
        argv = [*self.prefix, *SANDFLEET, *arguments]
        return subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=scaled(300)
        )

    def succeed(self, *arguments):
        done = self.cli(*arguments)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def leave(self, size):
        with (self.seen_from_here / "filler").open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.seen_from_here).free - size)

    def fill(self):
        with (self.seen_from_here / "filler").open("ab", buffering=0) as file, pytest.raises(OSError):  # noqa: PT011, PT012
            while True:
                file.write(bytes(2**20))

    @contextmanager
    def kept_full(self):
        """Whatever room the fleet makes is taken again at once."""
        fill = 'until [ -e "$1" ]; do cat /dev/zero >> "$0" 2> /dev/null; sleep 0.01; done'
        enough = self.folder / "enough"  # outside the namespace, where there is room
        self.fill()
        with subprocess.Popen(["sh", "-c", fill, self.seen_from_here / "filler", enough]):
            try:
                yield
            finally:
                enough.touch()
        self.free()

    def free(self):
        os.truncate(self.seen_from_here / "filler", 0)


@pytest.fixture
def disk(tmp_path, request):
    user = ["--map-root-user"] if os.geteuid() else []
    script = 'mount -t tmpfs -o size="$1" small "$0" && echo mounted && exec cat'
    argv = ["unshare", *user, "--mount", "sh", "-c", script, tmp_path, getattr(request, "param", "200M")]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a tmpfs in a namespace")
        disk = SmallDisk(holder, tmp_path)
        with disk.fleet:
            yield disk
            disk.cli("down")


def test_a_disk_that_is_full_from_the_start(disk):
    disk.fill()
    for command in (["run", "true"], ["up"]):
        assert_one_message(disk.cli(*command), str(disk.fleet.home), "is full")
    assert not processes_in(disk.fleet.home)
    assert [path.name for path in files_in(disk.seen_from_here)] == ["filler"]


def test_a_cache_that_is_full(disk):
    disk.fill()
    done = disk.cli("setup", SANDFLEET_CACHE=str(disk.folder / "cache"))
    assert (done.returncode, b"Traceback" in done.stderr) == (125, False)
    assert "is full" in notices(done)[-1]
    assert {path.name for path in files_in(disk.seen_from_here)} <= {"filler", ".lock"}


@pytest.mark.full
def test_a_disk_that_fills_under_a_running_fleet(disk):
    home = disk.seen_from_here / "home"
    first = disk.cli("run", *SMALL_FLAGS, "-c", "echo $SANDFLEET_JOB_ID")
    assert first.returncode == 0, first.stderr

    by_a_job = disk.cli("run", *SMALL_FLAGS, "-c", "cat /dev/zero > big")
    assert_one_message(by_a_job, "disk", "is full")
    wait_until(lambda: not any(home.glob("worker/machines/vms/*")), "the job's VM to go")

    disk.fill()
    assert_one_message(disk.cli("run", *SMALL_FLAGS, "true"), str(disk.fleet.home), "is full")
    assert not vms_in(disk.fleet.home)

    disk.free()
    assert disk.cli("run", *SMALL_FLAGS, "echo", "mended").stdout == b"mended\n"
    assert disk.cli("logs", first.stdout.decode().strip()).stdout == first.stdout
    assert len(disk.cli("jobs").stdout.splitlines()[1:]) == 3


def job_whose_first_attempt_waits(disk):
    script = "echo $SANDFLEET_ATTEMPT; [ $SANDFLEET_ATTEMPT != 1 ] || sleep 6000"
    job_id = disk.cli("submit", *SMALL_FLAGS, "-c", script).stdout.decode().strip()
    wait_until(lambda: disk.cli("logs", job_id).stdout, "the job to start", 300)
    return job_id


@pytest.mark.full
def test_a_fleet_stops_on_a_disk_that_stays_full_and_resumes_its_jobs_later(disk):
    job_id = job_whose_first_attempt_waits(disk)
    with disk.kept_full():
        assert_one_message(disk.cli("wait", job_id), "is full")
        wait_until(lambda: not processes_in(disk.fleet.home), "the fleet to stop", 120)
    assert disk.cli("wait", job_id).stdout == b"succeeded\n"


@pytest.mark.full
def test_a_fleet_starts_on_a_disk_that_its_caches_have_filled(disk):
    worker = disk.seen_from_here / "home/worker"
    for name in (f"machines/parts/{'0' * 64}.default.0", "packages/v1/wheel", "machines/bases/old/memory"):
        (worker / name).parent.mkdir(mode=0o700, parents=True)
        (worker / name).write_bytes(bytes(50 << 20))
    for folder in (worker, worker.parent):
        folder.chmod(0o700)
    disk.fill()
    done = disk.cli("up")
    assert done.returncode == 0, done.stderr
    assert shutil.disk_usage(worker).free > 128 << 20


@pytest.mark.full
@pytest.mark.parametrize("disk", ["700M"], indirect=True)
def test_many_freezes_do_not_fill_a_small_disk(disk):
    """Each sandbox leaves over 100 MiB of laid-out memory in the cache, and little in the store."""
    boxes = []
    for number in range(5):
        boxes.append(box := disk.succeed("sandbox", "create", *SMALL_FLAGS, "--idle-timeout=0").strip())
        disk.succeed("sandbox", "freeze", box)
        disk.succeed("sandbox", "exec", box, "-c", f"echo {number} > /dev/shm/number")
        disk.succeed("sandbox", "freeze", box)
    disk.succeed("down")
    assert disk.succeed("sandbox", "exec", boxes[0], "cat", "/dev/shm/number") == "0\n"


@pytest.mark.full
@pytest.mark.parametrize("disk", ["700M"], indirect=True)
def test_down_does_not_wait_for_a_freeze_that_has_no_room_and_the_files_survive(disk):
    box = disk.succeed("sandbox", "create", *SMALL_FLAGS, "--idle-timeout=0").strip()
    disk.succeed("sandbox", "exec", box, "-c", "echo kept > /file; sync")
    disk.leave(20 << 20)
    disk.succeed("down")
    assert not processes_in(disk.fleet.home)
    disk.free()
    disk.succeed("sandbox", "resume", box)
    assert disk.succeed("sandbox", "exec", box, "cat", "/file") == "kept\n"
