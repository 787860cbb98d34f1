import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sandfleet import Conflict
from sandfleet.models.local import config
from tests.support import die_at
from tests.support.cluster import SMALL, Cluster, Embedded, wait_for_output
from tests.support.counter import COUNT, counts_on
from tests.support.processes import scaled, wait_until
from tests.support.s3 import S3Server
from tests.testhost import qemu_10_folder


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_server()
        yield cluster


@pytest.mark.full
def test_a_sandbox_moves_through_s3_after_its_first_worker_is_gone_for_good(tmp_path):
    with S3Server(tmp_path / "s3") as s3, Cluster(tmp_path, s3=s3, share_bases=False) as cluster:
        cluster.add_server()
        cluster.add_server()
        first = cluster.add_worker()
        with cluster.client(0) as fleet, cluster.client(1) as other, fleet.sandbox(**SMALL) as box:
            counter = box.spawn(COUNT)
            word = counts_on(counter)
            box.write("kept", b"on disk")
            second = cluster.add_worker()
            box.freeze()
            assert counts_on(counter) == word
            assert box.status().worker == first.name

            box.freeze()
            first.stop()
            shutil.rmtree(first.home)
            same = other.get_sandbox(box.id)
            assert counts_on(same.process(counter.id)) == word
            assert (same.read("kept"), same.status().worker) == (b"on disk", second.name)


def test_a_drain_and_sigterm_move_sandboxes_and_preemptible_jobs(cluster):
    first = cluster.add_worker(slots=3)
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as busy, fleet.sandbox(**SMALL) as idle:
        counter = busy.spawn(COUNT)
        word = counts_on(counter)
        job = fleet.submit(COUNT, priority="low", **SMALL)
        wait_for_output(job, b" 1\n")
        second = cluster.add_worker(slots=3)

        def both_run_on(worker):
            places = {(status.state, status.worker) for status in (busy.status(), job.status())}
            return places == {("running", worker.name)}

        cluster.cli("drain", first.name, "--wait", check=True)
        wait_until(lambda: both_run_on(second) and idle.state == "frozen", "the move", 180)
        assert first.vms() == set()
        assert counts_on(counter) == word
        counts_on(job)

        cluster.cli("drain", first.name, "--undo", check=True)
        second.signal(signal.SIGTERM)
        assert second.wait(180) == 0
        wait_until(lambda: both_run_on(first), "the move back", 180)
        assert counts_on(counter) == word
        counts_on(job)
        assert (job.status().attempts, job.status().suspensions) == (1, 2)
        assert idle.exec("echo here").stdout == b"here\n"


@pytest.mark.full
def test_a_kill_at_each_step_of_a_freeze_loses_no_file_and_once_it_is_captured_no_process(cluster, tmp_path):
    armed = tmp_path / "die-at"
    worker = cluster.add_worker(prefix=[sys.executable, "-P", die_at.__file__, str(armed)])
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
        box.write("step", b"old")
        box.freeze()
        for step in die_at.STEPS:
            word = counts_on(counter := box.spawn(COUNT))
            box.write("step", step.encode())
            armed.write_text(step)
            with ThreadPoolExecutor() as pool:
                freezing = pool.submit(box.freeze)
                assert worker.wait(180) == -signal.SIGKILL, step
                armed.unlink()
                shutil.rmtree(worker.home / "worker/machines/parts")  # as the cache may evict them
                worker.start()
                with suppress(Conflict):
                    freezing.result(scaled(120))
            assert worker.vms() == set()
            assert (box.resume().rollback, box.read("step")) == (None, step.encode())
            if step == "the VM is stopped":
                assert box.processes() == []
            else:
                assert counts_on(counter) == word, step
                counter.kill()


@pytest.mark.full
def test_a_damaged_snapshot_is_named_and_the_sandbox_stays_frozen(cluster):
    first = cluster.add_worker()
    parts = cluster.folder / "objects" / "parts"
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
        box.freeze()
        before = set(parts.iterdir())
        box.exec("head -c 1000000 /dev/urandom > noise; echo fine > kept")
        box.freeze()
        part = max(set(parts.iterdir()) - before, key=lambda path: path.stat().st_size)
        whole = part.read_bytes()
        middle = len(whole) // 2
        part.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
        first.stop()
        cluster.add_worker()
        with pytest.raises(Conflict, match=f"(?s)did not resume.*{part.name[:12]}"):
            box.exec("true")
        assert box.state == "frozen"
        part.write_bytes(whole)
        assert box.read("kept") == b"fine\n"


@pytest.mark.full
@pytest.mark.parametrize("other", ["cpu", "qemu"])
def test_memory_that_no_worker_can_resume_is_explained_and_its_disk_opens(cluster, other):
    first = cluster.add_worker()
    version = cluster.worker_status(first.name)["vmm_version"]
    if other == "qemu" and version.startswith("10."):
        pytest.skip("this host's QEMU is 10 too, and the test needs two versions")
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
        box.spawn(COUNT)
        box.write("kept", b"on disk")
        box.freeze()
        first.stop()
        if other == "cpu":
            cluster.add_worker(cpu_model="EPYC")
            both = "CPU max.*CPU EPYC"
        else:
            cluster.add_worker(prefix=["env", f"PATH={qemu_10_folder()}{os.pathsep}{os.environ['PATH']}"])
            both = rf"qemu {version}.*qemu 10\."
        with pytest.raises(Conflict, match=f"{both}.*resume --disk-only"):
            box.exec("true")
        with pytest.raises(Conflict, match=both):
            fleet.submit("true", from_=box.status().snapshot)
        box.resume(disk_only=True)
        assert (box.read("kept"), box.status().start, box.processes()) == (b"on disk", "boot", [])
        box.freeze()
        assert box.read("kept") == b"on disk"
        assert fleet.run("echo new base", **SMALL).stdout == b"new base\n"


@pytest.mark.full
def test_a_worker_that_has_lost_a_stock_image_gets_the_same_one_for_sandboxes_and_new_jobs(cluster, tmp_path):
    cache = tmp_path / "cache"
    shutil.copytree(
        config.cache(), cache, symlinks=True, ignore=shutil.ignore_patterns("code", "testhost*", "release-*")
    )
    worker = cluster.add_worker(cache=cache)
    image = "echo 3 > /proc/sys/vm/drop_caches; md5sum /dev/vdb"
    with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
        original = box.exec(image)
        assert original.exit_code == 0
        box.freeze()
        worker.stop()
        shutil.rmtree(cache / "stock" / "base")
        shutil.rmtree(worker.home)
        worker.start()
        assert fleet.run(image, **SMALL).stdout == original.stdout
        assert box.exec(image).stdout == original.stdout


@pytest.mark.full
def test_the_embedded_fleet_keeps_a_running_sandbox_across_down_and_up(tmp_path):
    with Embedded(tmp_path) as embedded, embedded.client() as fleet:
        box = fleet.sandbox(**SMALL)
        counter = box.spawn(COUNT)
        word = counts_on(counter)
        embedded.cli("down", check=True)
        embedded.cli("up", check=True)
        assert counts_on(counter) == word
        box.destroy()
