"""A fleet has one build of the kit and of each stock template, which a refresh replaces."""

import shutil
import signal

import pytest

from sandfleet.models.local import config
from sandfleet_templates import stock
from sandfleet_templates.cache import stamp
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.progress import silent
from sandfleet_templates.rootfs import ImageBuilder, ImageLimits
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.reader import Ext4Reader
from tests.support.cluster import SMALL, Cluster, Embedded
from tests.support.faults import logged
from tests.support.processes import free_port, wait_until
from tests.support.tars import file, tar
from tests.support.templates import SHAPE, template

MIB = 1 << 20
STEP = ["--base", "base", "--run", "cat /proc/sys/kernel/random/uuid > /id"]
WHICH = "test -e /old && echo old || echo new"


def stored(cluster):
    return sum(path.stat().st_size for path in cluster.folder.glob("objects/parts/*"))


@pytest.mark.full
def test_a_new_worker_needs_no_mirror_and_reuses_anothers_build_steps(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_server()
        first = cluster.add_worker()
        with cluster.client() as fleet:
            template(cluster, "build", "one", *STEP)
            expected = fleet.run("cat /id", template="one", **SHAPE).stdout
            cluster.add_worker(cache=tmp_path / "empty", mirror=f"http://127.0.0.1:{free_port()}/debian")
            first.signal(signal.SIGTERM)
            first.wait()
            template(cluster, "build", "two", *STEP)
            assert fleet.run("cat /id", template="two", **SHAPE).stdout == expected != b""
            assert fleet.run("true", **SMALL).state == "succeeded"
    assert not list(tmp_path.glob("empty/**/manifest.json"))


def test_a_first_freeze_has_only_its_changes_left_to_store(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_server()
        worker = cluster.add_worker()
        with cluster.client() as fleet, fleet.sandbox(**SMALL) as box:
            wait_until(lambda: logged(worker, "base snapshot stored"), "the base to be stored")
            wait_until(lambda: len(logged(worker, "build published")) == 2, "the kit and the image")
            before = stored(cluster)
            box.freeze()
            assert 0 < stored(cluster) - before < 3 * MIB < before / 10


def outdated_cache(cache):
    """It has the kit, and a `base` with the file /old."""
    kit = ensure_kit(config.cache()).tools.parent
    shutil.copytree(kit, cache / kit.relative_to(config.cache()), copy_function=shutil.copy)

    def build(out, work, progress):
        current = stock.ensure_stock("base", config.cache()).path
        with current.open("rb") as base, ImageBuilder(out / "image.ext4") as image:
            image.start_from(Ext4Reader(base, Budget(ImageLimits())))
            image.add_tar(tar(file("old")))
            image.finish()
        return stamp(out / "image.ext4")

    stock._slot(cache, "base", 1).ensure(build, silent)
    return cache


@pytest.mark.full
def test_a_refresh_reaches_new_jobs_and_nothing_that_is_pinned(tmp_path):
    with Embedded(tmp_path / "home", cache=outdated_cache(tmp_path / "cache"), slots=1) as embedded:
        embedded.cli("template", "build", "derived", "--base", "base", "--run", "true", check=True)
        with embedded.client() as fleet:
            box = fleet.sandbox(**SMALL)
            box.exec("echo kept > /dev/shm/note")
            queued = fleet.submit(WHICH, **SMALL)  # the sandbox has the only slot
        embedded.cli("down", check=True)
        assert embedded.json("setup", "--refresh", timeout=1800)["refreshed"] == ["base@1", "code@2"]
        with embedded.client() as fleet:
            assert fleet.job(queued.id).wait().stdout == b"old\n"
            assert fleet.run(WHICH, **SMALL).stdout == b"new\n"
            assert fleet.run(WHICH, template="derived", **SHAPE).stdout == b"old\n"
            assert fleet.get_sandbox(box.id).exec(f"{WHICH}; cat /dev/shm/note").stdout == b"old\nkept\n"
