"""The life of the embedded fleet. Its home here has spaces, and is too long for a socket's path."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from sandfleet.models.local import config
from sandfleet.models.local.embedded import api_socket, socket_folder
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.stock import ensure_stock
from tests.support.cluster import SMALL, SMALL_FLAGS, Embedded, processes_in, vms_in, wait_for_output
from tests.support.embedded import EMULATION, NOBODY, pids_of
from tests.support.processes import scaled, wait_until

FIRST_ATTEMPT_HANGS = "echo attempt $SANDFLEET_ATTEMPT; [ $SANDFLEET_ATTEMPT != 1 ] || sleep 6000"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    home = tmp_path_factory.mktemp("own") / "a very long name, with spaces & 100% ü " / ("x" * 120)
    with Embedded(home, share_bases=True, pool_size=0, retry_backoff=0.1) as fleet:
        yield fleet
    shutil.rmtree(socket_folder(home), ignore_errors=True)


@pytest.fixture
def client(own):
    with own.client() as client:
        yield client


def starts(fleet):
    log = fleet.home / "fleet.log"
    return log.read_text().count("starting the embedded fleet") if log.exists() else 0


def test_racing_clients_start_it_once_and_it_stays_up(own):
    assert own.json("down")["up"] is False
    before = starts(own)
    with ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda n: own.cli("run", *SMALL_FLAGS, "echo", n, check=True), range(3)))
    assert [done.stdout for done in runs] == [b"0\n", b"1\n", b"2\n"]
    status = own.json("status")
    assert (status["up"], starts(own)) == (True, before + 1)
    assert sum(EMULATION in done.stderr.decode() for done in runs) == status["accel"].count("tcg")


def test_it_listens_on_no_port(own, client):
    ours = set()
    for pid in processes_in(own.home):
        with suppress(FileNotFoundError):  # it has ended
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):  # it has been closed
                    ours.add(os.readlink(fd))
    assert any(name.startswith("socket:") for name in ours)
    for table in Path("/proc/net").glob("tcp*"):
        assert not ours & {f"socket:[{line.split()[9]}]" for line in table.read_text().splitlines()[1:]}


@needs_root
def test_only_its_owner_can_reach_it(own, client):
    sockets = [path for path in socket_folder(own.home).iterdir() if path.is_socket()]
    assert api_socket(own.home) in sockets
    for path in sockets:
        connect = ["redis-cli", "-s", path, "ping"]
        stranger = subprocess.run(connect, capture_output=True, cwd="/", **NOBODY)
        assert b"Permission denied" in stranger.stderr
    assert own.home.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("part", "attempts"), [("server", 1), ("redis", 1), ("worker", 2)])
def test_a_killed_part_is_started_again(own, client, part, attempts):
    job = client.submit("echo attempt $SANDFLEET_ATTEMPT; sleep 6000", **SMALL)
    wait_for_output(job, b"attempt 1")
    supervisor, vms, (killed,) = pids_of(own, "supervisor"), vms_in(own.home), pids_of(own, part)
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: pids_of(own, part) - {killed}, f"a new {part}", 120)
    wait_for_output(job, f"attempt {attempts}".encode())
    assert len(vms & vms_in(own.home)) == (attempts == 1)
    job.cancel()
    assert (job.wait().state, job.wait().attempts) == ("cancelled", attempts)
    assert pids_of(own, "supervisor") == supervisor


@pytest.mark.full
def test_a_killed_supervisor_takes_its_parts_along_and_the_next_call_starts_afresh(own, client):
    job = client.submit(FIRST_ATTEMPT_HANGS, **SMALL)
    wait_for_output(job, b"attempt 1")
    os.kill(*pids_of(own, "supervisor"), signal.SIGKILL)
    wait_until(lambda: not processes_in(own.home), "the fleet to end", 120)
    assert own.cli("wait", job.id).stdout == b"succeeded\n"
    assert job.wait().stdout == b"attempt 2\n"


@pytest.mark.full
def test_slots_limit_the_jobs_and_all_of_them_outlive_down_and_up(own):
    own.cli("up", "--slots", "1", "--memory", "1G", check=True)
    (worker,) = own.json("workers")
    assert (worker["capacity"]["slots"], worker["capacity"]["memory"]) == (1, 1024)
    with own.client() as client:
        ended = client.run("echo kept", **SMALL)
        interrupted = client.submit("echo attempt $SANDFLEET_ATTEMPT; sleep 6000", max_faults=0, **SMALL)
        wait_for_output(interrupted, b"attempt 1")
        queued = client.submit("echo queued", **SMALL)
        refused = own.cli("up", "--slots", "2")
        assert (refused.returncode, b"sandfleet down" in refused.stderr) == (125, True)
        assert queued.status().state == "queued"

    own.cli("down", check=True)
    assert own.json("status")["up"] is False
    assert not processes_in(own.home)

    with own.client() as client:
        resumed = client.job(interrupted.id)
        wait_until(lambda: resumed.status().state == "running", "the job to go on", 120)
        resumed.cancel()
        outputs = [client.job(job.id).wait().stdout for job in (ended, interrupted, queued)]
    assert outputs == [b"kept\n", b"attempt 1\n", b"queued\n"]


@pytest.mark.full
def test_a_job_that_must_run_only_once_goes_on_after_down_and_up(own):
    # Its clock stands still while it is frozen, and is then set. So this loop ends only after a resume.
    ahead = "$(($(date +%s) - $(cut -d. -f1 /proc/uptime)))"
    command = f"at={ahead}; echo before; until [ {ahead} -gt $((at + 1)) ]; do sleep 0.1; done; echo $KEY"
    with own.client() as client:
        client.set_secret("KEY", "a-secret-value")
        job = client.submit(command, max_faults=0, secrets=["KEY"], **SMALL)
        wait_for_output(job, b"before")
    own.cli("down", check=True)
    with own.client() as client:
        result = client.job(job.id).wait(timeout=scaled(120))
    assert (result.state, result.attempts, result.suspensions) == ("succeeded", 1, 1)
    assert result.stdout == b"before\n***\n"


def test_down_ends_the_vms_of_a_fleet_that_was_killed_whole(own, client):
    job = client.submit("echo up; sleep 6000", max_faults=0, **SMALL)
    wait_for_output(job, b"up")
    (supervisor,) = pids_of(own, "supervisor")
    os.killpg(supervisor, signal.SIGKILL)
    assert vms_in(own.home)
    own.cli("down", check=True)
    assert not processes_in(own.home)


@pytest.mark.full
def test_it_stops_after_a_quiet_period_but_not_under_a_job(own):
    own.cli("down", check=True)
    hasty = Embedded(own.home, pool_size=0, idle_stop=3)
    assert hasty.cli("run", *SMALL_FLAGS, "-c", "sleep 5; echo $SANDFLEET_ATTEMPT").stdout == b"1\n"
    wait_until(lambda: not processes_in(own.home), "the fleet to stop", 120)
    assert own.json("status")["up"] is False


@pytest.fixture
def nobodys_folder():
    """Holds a cache with the kit and `base`, since ours may lie in a home that others cannot enter."""
    cache = config.cache()
    with tempfile.TemporaryDirectory(prefix="sandfleet-nobody-") as name:
        folder = Path(name)
        copy = os.link if folder.stat().st_dev == cache.stat().st_dev else shutil.copy
        for entry in (ensure_kit(cache).kernel.parent, ensure_stock("base", cache).path.parent):
            shutil.copytree(entry, folder / "cache" / entry.relative_to(cache), copy_function=copy)
        for inner, _, _ in os.walk(folder):
            os.chown(inner, NOBODY["user"], NOBODY["group"])
        yield folder


def python_for_nobody(env):
    version = "python{}.{}".format(*sys.version_info)
    for python in (sys.executable, f"/usr/bin/{version}"):
        try:
            check = [python, "-c", "import sandfleet_cli.main"]
            subprocess.run(check, env=env, cwd="/", capture_output=True, check=True, **NOBODY)
            return python
        except (OSError, subprocess.CalledProcessError):
            continue
    return pytest.skip(f"another user can read neither this checkout nor a {version}")


@needs_root
@pytest.mark.full
def test_it_works_without_root(nobodys_folder):
    with Embedded(nobodys_folder / "home", cache=nobodys_folder / "cache", pool_size=0) as fleet:
        packages = [path for path in sys.path if path and not path.startswith(f"{sys.base_prefix}/lib/")]
        env = {**fleet.env, "HOME": str(nobodys_folder), "PYTHONPATH": os.pathsep.join(packages)}
        program = [python_for_nobody(env), "-m", "sandfleet_cli"]

        def cli(*arguments):
            done = subprocess.run([*program, *arguments], env=env, cwd="/", capture_output=True, **NOBODY)
            assert done.returncode == 0, done.stderr.decode()
            return done.stdout

        assert json.loads(cli("run", *SMALL_FLAGS, "--json", "id", "-un"))["stdout"] == "root\n"
        (worker,) = pids_of(fleet, "worker")
        assert os.stat(f"/proc/{worker}").st_uid == NOBODY["user"]
        cli("down")
        assert not processes_in(fleet.home)
