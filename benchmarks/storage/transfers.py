"""The cases in which a large image goes to the store and comes back. They share its import."""

import json
import statistics
from functools import cache, cached_property

from .figures import Figure
from .fleet import succeeded, timed
from .meters import PeakMemory
from .plan import MB, MIB
from .sharing import READ_DRIVE

LINK = 50 * MB
FLAT = 1.25  # ten times the image may take this many times the memory, and the time for each byte

_SHORT = ["python3", "-c", "import json, re; print(json.dumps(re.findall('[0-9]+', 'a 42')))"]
_READ_FILES = "find /etc /opt /usr /var -type f -exec cat {} + > /dev/null"
_DROP_CACHE = "sync && echo 3 > /proc/sys/vm/drop_caches"


class StoredImage:
    """An image in a fleet of its own. No worker has stock, whose chunks it could use instead."""

    def __init__(self, plan, fleets, name):
        self.name, self.fleet = name, (fleet := fleets(name))
        self.facts = json.loads(plan.input(f"{name}.json").read_text())
        worker = fleet.only_worker()
        fleet.settle_first_worker()
        at_start = fleet.stored()
        with PeakMemory(worker.pid) as memory:
            result = succeeded(fleet.client.import_template(name, plan.input(name)).wait())
        fleet.settle()
        self.stored = fleet.stored() - at_start
        self.storing = memory, result.timings["upload"] / 1000

    def run(self, command):
        return succeeded(self.fleet.client.run(command, template=self.name, timeout="1h"))

    @cached_property
    def fetching(self):
        """Leaves a worker that has all of the image."""
        self.link = self.fleet.link()
        worker = self.fleet.only_worker(link=self.link)
        self.fleet.settle()
        with PeakMemory(worker.pid) as memory:
            timings = self.run(READ_DRIVE).timings
        return memory, (timings["template"] + timings["run"]) / 1000


_stored_image = cache(StoredImage)


def cold(plan, fleets):
    image = _stored_image(plan, fleets, "large")
    fleet = image.fleet
    for which in ("first run", "later run"):
        known = _has_read_order(fleet)
        if known and which == "first run":
            raise RuntimeError("the ledger has a read order before any job has run")
        fleet.only_worker(link=(link := fleet.link(LINK)))
        fleet.settle()
        seconds, result = timed(image.run, _SHORT)
        fetched = link.replies.bytes  # since the worker started
        if result.stdout != b'["42"]\n':
            raise RuntimeError(f"the command printed {result.stdout!r}")
        note = (
            f"{fetched / MB:.1f} MB of {image.stored / MB:.0f}; {'a' if known else 'no'} read order was known"
        )
        yield Figure(f"cold worker, {which}: fetched", 100 * fetched / image.stored, "%", note, at_most=15)
        note = ", ".join(f"{phase} {ms / 1000:.1f} s" for phase, ms in result.timings.items() if ms >= 100)
        yield Figure(f"cold worker, {which}: first result", seconds, "s", note, at_most=0.25, of_before=True)
        fleet.settle()


def _has_read_order(fleet):
    with fleet.cluster.redis.client() as redis:
        return any(redis.hstrlen(key, "order") for key in redis.scan_iter("sf:part:*", 1000, "hash"))


def read(plan, fleets):
    image = _stored_image(plan, fleets, "large")
    _ = image.fetching
    with image.fleet.client.sandbox(template=image.name, idle_timeout=0) as sandbox:

        def rate(what, command, size, rounds):
            fetched, samples = image.link.replies.bytes, []
            for _ in range(rounds):
                succeeded(sandbox.exec(_DROP_CACHE))
                seconds, result = timed(sandbox.exec, command, timeout="1h")
                samples.append(size / MB / seconds)
                succeeded(result)
            if (fetched := image.link.replies.bytes - fetched) > image.stored / 100:
                raise RuntimeError(f"the image was not local: {fetched / MB:.0f} MB came from the store")
            note = f"{size / MB:.0f} MB, at {', '.join(f'{each:.0f}' for each in samples)} MB/s"
            return Figure(what, statistics.median(samples), "MB/s", note, at_least=0.8, of_before=True)

        drive = 512 * int(succeeded(sandbox.exec("cat /sys/block/vdb/size")).stdout)
        image.fleet.settle()
        yield rate("local image: reading its drive", READ_DRIVE, drive, plan.scaled(3))
        yield rate("local image: reading its files", _READ_FILES, image.facts["bytes"], 1)


def scaling(plan, fleets):
    large = _stored_image(plan, fleets, "large")
    _ = large.fetching
    both = large, _stored_image(plan, fleets, "small")
    sizes = [image.facts["bytes"] / MIB for image in both]
    for work in ("storing", "fetching"):
        memories, times = zip(*(getattr(image, work) for image in both), strict=True)
        note = "; ".join(
            f"{memory.idle:.0f} to {memory.peak:.0f} MiB for {size:.0f} MiB"
            for memory, size in zip(memories, sizes, strict=True)
        )
        ratio = memories[0].peak / memories[1].peak
        yield Figure(f"ten times the image, {work}: peak memory", ratio, "times", note, at_most=FLAT)
        note = "; ".join(f"{each:.1f} s for {size:.0f} MiB" for each, size in zip(times, sizes, strict=True))
        ratio = times[0] / sizes[0] / (times[1] / sizes[1])
        yield Figure(f"ten times the image, {work}: time per byte", ratio, "times", note, at_most=FLAT)
