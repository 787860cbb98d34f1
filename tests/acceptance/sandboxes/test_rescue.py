"""A sandbox's files outlive whatever ends its VM."""

import os
import secrets
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from sandfleet import Conflict
from tests.support.cluster import SMALL, Cluster, Embedded, processes_in
from tests.support.counter import COUNT, counts_on
from tests.support.faults import LEASE, logged, restored, signal_vms, stalled
from tests.support.processes import scaled, wait_until

AWAKE = {**SMALL, "idle_timeout": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("rescue"), lease=LEASE, quarantine_after=0) as cluster:
        cluster.add_server()
        cluster.add_worker()
        yield cluster


@pytest.fixture
def fleet(cluster):
    with restored(cluster) as client:
        yield client


@pytest.fixture
def worker(cluster):
    return cluster.workers[0]


def write(box, name):
    assert box.exec(f"echo {name} > {name} && sync").exit_code == 0


def files(box):
    return box.exec("cat *").stdout.decode().split()


def until_lost(box):
    wait_until(lambda: box.state == "lost", "the sandbox to be lost", 120)


def kept_disks(worker):
    return list((worker.home / "worker/disks").iterdir())


@contextmanager
def store_refuses_parts(cluster):
    """A file stands where the folder was, so every read and write of a part fails."""
    parts = cluster.folder / "objects/parts"
    parts.mkdir(parents=True, exist_ok=True)
    away = parts.rename(parts.with_name("away"))
    parts.touch()
    try:
        yield
    finally:
        parts.unlink()
        away.rename(parts)


def test_a_sandbox_that_never_froze_has_its_files_after_its_worker_is_killed(fleet, worker):
    with fleet.sandbox(env={"KEPT": "yes"}, **AWAKE) as box, ThreadPoolExecutor() as pool:
        write(box, "a")
        worker.kill()
        resuming = pool.submit(box.resume)  # while the ledger still has it as running
        shutil.rmtree(worker.home / "worker/machines/parts", ignore_errors=True)
        worker.start()
        status = resuming.result(scaled(300))
        assert (status.start, status.rollback, bool(status.rescued_at)) == ("boot", None, True)
        assert (files(box), box.exec("echo $KEPT").stdout) == (["a"], b"yes\n")
    wait_until(lambda: not kept_disks(worker), "the disk to be removed")


@pytest.mark.full
def test_a_worker_that_stalls_past_its_lease_saves_processes_and_unsynced_files_too(fleet, worker):
    with fleet.sandbox(**AWAKE) as box:
        word = counts_on(counter := box.spawn(COUNT))
        box.write("a", b"a\n")
        with stalled(worker):
            until_lost(box)
            assert worker.name in box.status().waiting
            with pytest.raises(Conflict, match=r"is lost.*has its disk"):
                box.exec("true")
        assert box.resume().rollback is None
        assert (files(box), counts_on(counter)) == (["a"], word)


def test_a_sandbox_runs_on_while_its_freeze_cannot_be_stored(cluster, fleet, worker):
    with fleet.sandbox(idle_timeout=1, **SMALL) as box:
        keeping_awake = box.spawn("sleep 600")
        before = box.status().snapshot  # it may have frozen already
        with store_refuses_parts(cluster):
            write(box, "a")
            keeping_awake.kill()
            wait_until(lambda: logged(worker, "runs on until", job=box.id), "a freeze to fail", 120)
            write(box, "b")
            assert (box.state, box.status().snapshot, len(worker.vms())) == ("running", before, 1)
        wait_until(lambda: box.state == "frozen", "the freeze", 120)
        assert files(box) == ["a", "b"]


@pytest.mark.full
def test_a_freeze_and_a_drain_wait_for_the_store_with_the_sandbox_in_use(cluster, fleet, worker):
    with fleet.sandbox(**AWAKE) as box, ThreadPoolExecutor() as pool:
        word = counts_on(counter := box.spawn(COUNT))
        with store_refuses_parts(cluster):
            freezing = pool.submit(box.freeze)
            wait_until(lambda: logged(worker, "runs on until", job=box.id), "the freeze to fail", 120)
            write(box, "a")
            assert not freezing.done()
        assert freezing.result(scaled(120)).state == "frozen"
        write(box, "b")
        with store_refuses_parts(cluster):
            worker.signal(signal.SIGTERM)
            wait_until(
                lambda: len(logged(worker, "runs on until", job=box.id)) == 2, "the drain to wait", 120
            )
            box.write("c", b"c\n")
            worker.signal(signal.SIGTERM)
            assert worker.wait(120) == 0
        worker.start()
        box.resume()
        assert (files(box), counts_on(counter)) == (["a", "b", "c"], word)


@pytest.mark.full
def test_one_that_cannot_be_frozen_when_its_lifetime_pauses_it_stops_and_keeps_its_files(fleet, worker):
    with fleet.sandbox(on_expiry="pause", **AWAKE) as box:
        # A busy sandbox is never quiet, so only the stop syncs this file.
        box.exec("echo 0 > /proc/sys/vm/dirty_writeback_centisecs")
        box.spawn("sleep 1000000")
        box.write("a", b"a\n")
        [folder] = (worker.home / "worker/machines/vms").iterdir()
        (folder / "capture").touch()  # where each capture makes its folder
        box.extend(1)
        until_lost(box)
        status = box.status()
        assert (status.paused, worker.vms()) == ("memory", set())
        assert "it was paused and could not be frozen" in status.reason
        assert (box.resume().rollback, files(box)) == (None, ["a"])


@pytest.mark.full
@pytest.mark.parametrize("under_way", [None, "freeze", "snapshot"])
def test_a_paused_sandbox_stands_still_while_its_freeze_cannot_be_stored(cluster, fleet, worker, under_way):
    def failed_uploads():
        return sum("storing a snapshot" in str(each) for each in worker.events())

    with fleet.sandbox(on_expiry="pause", **AWAKE) as box, ThreadPoolExecutor() as pool:
        word = counts_on(counter := box.spawn(COUNT))
        with store_refuses_parts(cluster):
            if under_way:
                before = failed_uploads()
                request = pool.submit(getattr(box, under_way))
                wait_until(lambda: failed_uploads() > before, "an upload to fail", 120)
            box.extend(1)
            wait_until(lambda: logged(worker, "is paused, so it stands still", job=box.id), "the pause", 120)
            # The link is there only while the guest has not run since its capture.
            assert list(worker.home.glob("worker/disks/*/captured"))
        wait_until(lambda: box.state == "frozen", "the freeze", 120)
        if under_way:
            request.result(scaled(120))
        box.resume()
        assert counts_on(counter) == word


@pytest.mark.full
def test_a_file_that_nobody_synced_reaches_the_disk_once_the_sandbox_is_quiet(fleet, worker):
    with fleet.sandbox(**AWAKE) as box:
        # Left alone, this guest would never write it out.
        box.exec("echo 0 > /proc/sys/vm/dirty_writeback_centisecs")
        box.write("a", word := secrets.token_hex().encode())

        def is_on_the_host():
            return any(
                word in path.read_bytes() for path in worker.home.glob("worker/disks/*/files/overlay*")
            )

        wait_until(is_on_the_host, "the file to reach the host", 120)


@pytest.mark.full
def test_sigquit_stores_a_sandbox_before_the_worker_exits(fleet, worker):
    with fleet.sandbox(**AWAKE) as box:
        word = counts_on(counter := box.spawn(COUNT))
        worker.stop()
        assert (box.state, kept_disks(worker), worker.vms()) == ("frozen", [], set())
        worker.start()
        assert counts_on(counter) == word


@pytest.mark.full
def test_files_outlive_a_crash_of_the_vmm_a_panic_and_a_reboot_and_a_job_starts_from_them(fleet, worker):
    crashes = {
        "a": lambda box: signal_vms(worker, signal.SIGKILL),
        "b": lambda box: box.spawn("sleep 1; echo c > /proc/sysrq-trigger"),
        "c": lambda box: box.spawn("sleep 1; reboot -f"),
    }
    with fleet.sandbox(**AWAKE) as box:
        box.freeze()
        box.snapshot()
        for name, crash in crashes.items():
            write(box, name)
            box.snapshot()
            write(box, name * 2)
            crash(box)
            until_lost(box)
            box.resume()
        assert files(box) == ["a", "aa", "b", "bb", "c", "cc"]
        rescued = next(each for each in fleet.snapshots() if each.id == box.status().snapshot)
        assert rescued.disk_only
        assert fleet.run("cat cc", from_=rescued.id).stdout == b"cc\n"
        box.freeze()
        assert (len(files(box)), box.status().start) == (6, "restore")


@pytest.mark.full
def test_a_disk_waits_through_outages_a_second_death_and_the_loss_of_every_cache(cluster, fleet, worker):
    with fleet.sandbox(**AWAKE) as box:
        write(box, "a")
        box.freeze()
        write(box, "b")
        with store_refuses_parts(cluster):
            cluster.redis.kill()
            signal_vms(worker, signal.SIGKILL)
            wait_until(lambda: not list(worker.home.glob("worker/machines/vms/*")), "the VM's removal")
            cluster.redis.start()
            what = f"rescuing the disk of {box.id}"
            wait_until(lambda: logged(worker, "will try again", what=what), "the rescue to fail", 120)
            worker.kill()
        shutil.rmtree(worker.home / "worker/machines")
        worker.start()
        assert box.resume().rollback is None
        assert files(box) == ["a", "b"]


@pytest.mark.full
def test_the_disk_of_a_destroyed_sandbox_is_not_kept(fleet, worker):
    with fleet.sandbox(**AWAKE) as box:
        write(box, "a")
        worker.kill()
    assert kept_disks(worker)
    worker.start()
    wait_until(lambda: not kept_disks(worker), "the disk to be removed")
    assert box.id not in [each.source for each in fleet.snapshots()]


@pytest.mark.full
def test_a_sandbox_that_goes_back_says_so_and_its_late_disk_becomes_a_snapshot(tmp_path):
    with Cluster(tmp_path, lease=LEASE, rescue_within=2) as cluster:
        cluster.add_server()
        first = cluster.add_worker()
        with cluster.client() as fleet, fleet.sandbox(**AWAKE) as box, fleet.sandbox(**AWAKE) as bare:
            write(box, "a")
            older = box.snapshot().id
            write(box, "b")
            write(bare, "only")
            first.kill()
            cluster.add_worker()
            until_lost(box)
            told = cluster.cli("sandbox", "resume", box.id, check=True).stderr.decode()
            assert f"went back to snapshot {older}" in told
            assert (box.status().rollback.snapshot, files(box)) == (older, ["a"])
            with pytest.raises(Conflict, match=f"{first.name} has its disk.*no snapshot"):
                bare.resume()

            write(box, "c")
            first.start()
            late = wait_until(lambda: box.status().rollback.rescued, "the late disk", 120)
            assert f"is in snapshot {late}" in cluster.cli("sandbox", "show", box.id).stdout.decode()
            assert files(box) == ["a", "c"]
            assert fleet.run("cat *", from_=late).stdout == b"a\nb\n"
            bare.resume()
            assert files(bare) == ["only"]


@pytest.mark.full
def test_the_embedded_fleet_keeps_a_sandbox_through_the_death_of_all_its_processes(tmp_path):
    with Embedded(tmp_path) as embedded, embedded.client() as fleet:
        box = fleet.sandbox(**AWAKE)
        write(box, "a")
        for pid in processes_in(embedded.home):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not processes_in(embedded.home), "its processes to end")
        embedded.cli("up", check=True)
        box.resume()
        assert files(box) == ["a"]
        box.destroy()
