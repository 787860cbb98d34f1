"""Workers agree on one build of each stock template. Redis is real, and a build only writes a few MiB."""

import asyncio
import hashlib
import os
import shutil
import signal
import sys
import threading
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest

from sandfleet.errors import Forbidden, HostError, Unavailable
from sandfleet_store.chunks.names import FLEET
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.storage.shared_builds import SharedBuildsView
from sandfleet_store.objects import open_store
from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.progress import silent
from sandfleet_workers.fleet_builds import host_setup, publisher
from sandfleet_workers.fleet_builds.kit import obtain_kit
from sandfleet_workers.fleet_builds.local import IMAGE, Buildable, LocalBuild
from sandfleet_workers.fleet_builds.transfer import upload
from sandfleet_workers.parts.cache import PartCache
from sandfleet_workers.parts.lazy_file import LazyFile
from sandfleet_workers.parts.part import PartDamaged
from sandfleet_workers.parts.pins import Pins
from sandfleet_workers.pool import stock_images
from tests.support.redis import RedisServer
from tests.support.snapshots import part_store

BASE, KIT, SIZE = "base@1", "kit-0", 3 << 20
_STUCK_BUILDER = """
import asyncio, sys
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.storage.shared_builds import BuildLeaseHolder

async def main():
    builds, me = Ledger(sys.argv[1]).shared_builds, BuildLeaseHolder("t", "worker doomed")
    while await builds.lease("base@1", me, 2) == me:
        print(flush=True)
        await asyncio.sleep(0.1)

asyncio.run(main())
"""


class Host:
    """Like Debian's packages on different days, each of its builds has other bytes."""

    def __init__(self, folder, ledger, store):
        self.folder, self.store, self.cached, self.built, self.failure = folder, store, {}, [], None
        folder.mkdir()
        self.known = {key: self._buildable(key) for key in (BASE, KIT)}
        self.parts = part_store(PartCache(folder / "parts"), store, ledger.parts)
        settings = Settings.load().model_copy(update={"lease": 30})
        self.builds = publisher.BuildPublisher(
            f"worker {folder.name}", self.known, ledger.shared_builds, self.parts, store, settings
        )
        self.images = stock_images.StockImages(self.builds)

    def _buildable(self, key):
        def build(progress):
            self.built.append(key)
            if self.failure:
                raise self.failure
            return self.fill(key)

        return Buildable(key, key, lambda: self.cached.get(key), build, is_kit=key == KIT)

    def fill(self, key=BASE):
        files, total = {}, hashlib.sha256()
        for role in ("kernel", "initramfs", "tools") if key == KIT else (IMAGE,):
            files[role] = self.folder / os.urandom(8).hex()
            files[role].write_bytes(content := os.urandom(SIZE))
            total.update(content)
        self.cached[key] = LocalBuild(total.hexdigest(), files)
        return self.cached[key]

    async def publish(self, key=BASE):
        await self.builds.get(key, silent)
        await self.builds.wait_until_published(key)

    def lose_the_store(self, monkeypatch):
        async def fail(*_):
            raise Unavailable("the store is away")

        for name in ("check", "put_bytes", "get_bytes", "read_range"):
            monkeypatch.setattr(self.store, name, fail)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
async def ledger(redis):
    ledger = Ledger(redis.url)
    await ledger.connection.call("FLUSHALL")
    yield ledger
    await ledger.close()


@pytest.fixture
async def host(tmp_path, ledger):
    async def start(name):
        stack.push_async_callback((store := open_store(f"file://{tmp_path}/store")).close)
        await stack.enter_async_context((new := Host(tmp_path / name, ledger, store)).builds.running())
        return new

    with patch.object(publisher, "POLL", 0.1), patch.object(publisher, "_PUBLISH_AFTER", 3600):
        async with AsyncExitStack() as stack:
            yield start


async def content_of(image):
    if isinstance(image.source, LazyFile):
        return bytes(await asyncio.wrap_future(await asyncio.to_thread(image.source.read, 0, SIZE)))
    return image.path.read_bytes()


async def published(ledger):
    return (await ledger.shared_builds.read(SharedBuildsView())).builds


async def test_of_workers_that_race_one_builds_and_the_others_read_its_bytes(host):
    hosts = [await host(name) for name in "abcd"]
    images = await asyncio.gather(*(each.images.get("base", silent) for each in hosts))
    assert sum(len(each.built) for each in hosts) == 1
    assert len({image.digest for image in images}) == len({await content_of(each) for each in images}) == 1
    assert sum(isinstance(image.source, LazyFile) for image in images) == 3


async def test_a_worker_that_gets_the_lease_just_after_a_publication_builds_nothing(
    host, ledger, monkeypatch
):
    first, late, lease = await host("a"), await host("b"), ledger.shared_builds.lease

    async def overtaken(key, holder, seconds):
        monkeypatch.setattr(ledger.shared_builds, "lease", lease)
        await first.publish()
        return await lease(key, holder, seconds)

    monkeypatch.setattr(ledger.shared_builds, "lease", overtaken)
    assert ((await late.images.get("base", silent)).digest, late.built) == (first.cached[BASE].digest, [])


async def test_a_waiting_worker_says_so_and_takes_over_from_a_builder_that_is_killed(host, redis):
    worker, lines = await host("a"), asyncio.Queue()
    doomed = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _STUCK_BUILDER, redis.url, stdout=asyncio.subprocess.PIPE
    )
    try:
        await doomed.stdout.readline()
        getting = asyncio.create_task(worker.images.get("base", lines.put_nowait))
        assert (await lines.get(), worker.built) == ("Waiting for worker doomed to build base@1", [])
    finally:
        doomed.send_signal(signal.SIGKILL)
        await doomed.communicate()
    assert (await getting).digest == worker.cached[BASE].digest


async def test_a_failed_build_fails_its_own_jobs_and_leaves_the_lease_to_another(host):
    failing, other = await host("a"), await host("b")
    failing.failure = HostError("the mirror is away")
    with pytest.raises(HostError, match="the mirror is away"):
        await failing.images.get("base", silent)
    made = await other.images.get("base", silent)
    assert (await failing.images.get("base", silent)).digest == made.digest


async def test_jobs_do_not_wait_for_the_upload_even_on_a_worker_that_shares_the_cache(host, ledger):
    first, second = await host("a"), await host("b")
    second.cached[BASE] = local = first.fill()
    for each in (first, second):
        assert (await each.images.get("base", silent)).path == local.files[IMAGE]
    assert not await published(ledger)
    await second.images.wait_until_published("base")
    assert [each.digest for each in await published(ledger)] == [local.digest]
    assert not list(first.folder.glob("parts/*"))


async def test_a_worker_offers_a_build_that_it_has_never_used(host):
    old, new = await host("a"), await host("b")
    local, new.failure = old.fill(), HostError("the mirror is away")
    with patch.object(publisher, "_ASK_FOR", 600):
        assert await content_of(await new.images.get("base", silent)) == local.files[IMAGE].read_bytes()


async def test_the_fleets_bytes_come_before_a_workers_own_unless_the_store_is_away(host, monkeypatch):
    first, second, cut_off = [await host(name) for name in "abc"]
    for each in (first, second, cut_off):
        each.fill(BASE), each.fill(KIT)
    await first.publish(BASE), await first.publish(KIT)
    cut_off.lose_the_store(monkeypatch)
    for worker, source in ((second, first), (cut_off, cut_off)):
        await worker.builds.read()
        image = await worker.images.get("base", silent)
        kit = await obtain_kit(worker.builds, Pins(worker.parts.cache, FLEET))
        assert (image.digest, kit.digest) == (source.cached[BASE].digest, source.cached[KIT].digest)
        assert kit.kernel.read_bytes() == source.cached[KIT].files["kernel"].read_bytes()


@pytest.mark.parametrize("lost", ["everything", "packs"])
@pytest.mark.parametrize("has_original", [True, False])
async def test_an_unreadable_build_is_repaired_or_replaced(host, tmp_path, lost, has_original):
    first, second = await host("a"), await host("b")
    await first.publish()
    original = first.cached[BASE].digest
    if has_original:
        second.failure = HostError("the mirror is away")
    else:
        first.cached.clear()
    for path in (tmp_path / "store/parts").iterdir():
        if lost == "everything" or path.stat().st_size > 10_000:
            path.unlink()
    await second.builds.read()
    with patch.object(publisher, "_ASK_FOR", 600 if has_original else 0):
        if lost == "packs":
            with pytest.raises(PartDamaged):
                await content_of(await second.images.get("base", silent))
        await second.images.get("base", silent)
    await second.images.wait_until_published("base")
    image = await (await host("c")).images.get("base", silent)
    assert hashlib.sha256(await content_of(image)).hexdigest() == image.digest
    assert (image.digest == original) == has_original


async def test_what_is_replaced_or_unused_goes_and_a_current_template_stays(host, ledger, monkeypatch):
    first, second = await host("a"), await host("b")
    await first.publish(BASE), await first.publish(KIT), await second.builds.read()
    old = await second.images.get("base", silent)
    new = await upload(first.parts, first.known[BASE], first.fill(), repair=False)
    assert await ledger.shared_builds.publish([new], replace=True)
    await second.builds.read()
    assert (await second.images.get("base", silent)).digest == new.digest
    assert await second.images.tidy() == set()
    monkeypatch.setattr(stock_images, "_OUTDATED_AFTER", 0)
    assert await second.images.tidy() == {old.digest}

    await ledger.shared_builds.collect([], 3600)
    assert len(await published(ledger)) == 3
    first.cached.clear()
    await ledger.shared_builds.collect([], -60)
    await ledger.snapshots.collect(-60, -60)
    assert [each.digest for each in await published(ledger)] == [new.digest]
    assert await ledger.parts.find(old.source.name) is None
    shutil.rmtree(first.folder)
    image = await (await host("c")).images.get("base", silent)
    assert hashlib.sha256(await content_of(image)).hexdigest() == new.digest


@pytest.mark.parametrize("refusal", [Forbidden("access is denied"), HostError("the disk is full")])
async def test_setup_ends_with_the_cause_if_the_store_refuses_an_upload(setup, ledger, refusal):
    with patch.object(publisher, "upload", side_effect=refusal), pytest.raises(type(refusal)):
        await host_setup.prepare(*setup[1])
    digests = await host_setup.prepare(*setup[1])
    assert {each.key: each.digest for each in await published(ledger)} == digests


async def test_a_job_that_arrives_just_as_a_publication_ends_begins_another(host):
    worker = await host("a")
    await worker.builds.get(BASE, silent)
    ending = worker.builds._publications[BASE].task
    ending.cancel()
    while not ending.done():
        await asyncio.sleep(0)
    assert worker.builds._begin(BASE).task is not ending  # or `get` would spin, and block the loop
    await worker.publish()
    assert worker.builds.view.find(BASE)


@pytest.fixture
async def setup(tmp_path, ledger, redis, monkeypatch):
    """A host, and the arguments with which `sandfleet setup` runs on it."""
    store = open_store(url := f"file://{tmp_path}/store")
    settings = Settings.load(
        redis_url=redis.url, store_url=url, fleet_key="k" * 64, cache=tmp_path, allow_lossy_redis=True
    )
    new = Host(tmp_path / "a", ledger, store)
    monkeypatch.setattr(host_setup, "buildables", lambda _: new.known)
    monkeypatch.setattr(host_setup, "DEFAULT", BASE)
    monkeypatch.setattr(publisher, "POLL", 0.1)
    yield new, (settings, lambda: nullcontext(settings), silent)
    await store.close()


async def test_a_refresh_keeps_its_builds_through_an_outage(setup, ledger, monkeypatch):
    outages = [Unavailable("Redis is away")]

    async def flaky(*arguments, **keywords):
        if outages:
            raise outages.pop()
        return await upload(*arguments, **keywords)

    monkeypatch.setattr(host_setup, "upload", flaky)
    digests = await host_setup.refresh(*setup[1])
    assert {each.key: each.digest for each in await published(ledger)} == digests


async def test_setup_lets_one_build_end_though_the_other_has_failed(setup):
    (host, arguments), has_failed = setup, threading.Event()

    def fail(progress):
        has_failed.set()
        raise HostError("the mirror is away")

    def build(progress):
        has_failed.wait()
        for _ in range(200):  # turns of the loop, in which the failure gets through
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()
        return host.fill(KIT)

    loop = asyncio.get_running_loop()
    host.known |= {BASE: replace(host.known[BASE], build=fail), KIT: replace(host.known[KIT], build=build)}
    with pytest.raises(HostError, match="the mirror is away"):
        await host_setup.prepare(*arguments)
    assert KIT in host.cached
