import asyncio
from functools import partial

import pytest

from sandfleet_templates.models import Image, Startup
from sandfleet_workers.guest import ChannelState
from sandfleet_workers.vm.bases import BasePlatform, BaseSnapshots
from sandfleet_workers.vm.driver import Shape, VmFault
from sandfleet_workers.vm.warm_shapes import BaseKey

PLATFORM = BasePlatform(vmm="qemu", version="7.2.0", accel="tcg", cpu_model="max", fingerprint="f", kit="k")
A, B, C = (BaseKey(template=name, image=name, shape=Shape(1, 128, 64)) for name in "abc")
PLAIN = Image("app", 1, "digest", None, identity="v1", tenant="t")
SERVICE = Image("db", 1, "digest", None, identity="v2", tenant="t", startup=Startup(start=("serve",)))
MIB = 1 << 20


class Maker:
    def __init__(self):
        self.calls = 0
        self.begun = asyncio.Event()
        self.gate = asyncio.Event()
        self.error = None

    async def __call__(self, base):
        self.calls += 1
        await make(base)
        self.begun.set()
        await self.gate.wait()
        if self.error:
            raise self.error
        return ChannelState(received=7)


async def make(base, written=0):
    base.folder.mkdir(parents=True)
    with open(base.folder / "disk", "wb") as disk:
        disk.write(b"x" * written)
        disk.truncate(MIB)
    return ChannelState(received=7)


async def use(bases, *keys):
    for key in keys:
        await bases.release(await bases.acquire(key, make))


async def test_racing_callers_share_one_making_even_if_the_first_is_cancelled(tmp_path):
    bases, maker = BaseSnapshots(tmp_path, PLATFORM, 1), Maker()
    first, *others = (asyncio.create_task(bases.acquire(A, maker)) for _ in range(4))
    await maker.begun.wait()
    first.cancel()
    assert not bases.has(A)
    assert not BaseSnapshots(tmp_path, PLATFORM, 1).has(A)
    maker.gate.set()
    (base,) = set(await asyncio.gather(*others))
    assert (maker.calls, base.users, bases.ready()) == (1, 3, [A])


async def test_a_failed_making_reaches_every_caller_leaves_nothing_and_is_tried_again(tmp_path):
    bases, maker = BaseSnapshots(tmp_path, PLATFORM, 1), Maker()
    maker.error = VmFault("no boot")
    maker.gate.set()
    outcomes = await asyncio.gather(*(bases.acquire(A, maker) for _ in range(3)), return_exceptions=True)
    assert outcomes == [maker.error] * 3
    assert not list(tmp_path.iterdir())
    await use(bases, A)
    assert bases.has(A)


async def test_a_making_ends_with_the_last_caller_that_waits_for_it(tmp_path):
    bases, maker = BaseSnapshots(tmp_path, PLATFORM, 1), Maker()
    caller = asyncio.create_task(bases.acquire(A, maker))
    await maker.begun.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert not list(tmp_path.iterdir())


async def test_the_bases_of_warm_shapes_stay_past_the_limit_and_a_restart(tmp_path):
    bases = BaseSnapshots(tmp_path / "bases", PLATFORM, 0)
    (tmp_path / "bases").mkdir()
    for key in (A, B):
        assert bases.shapes.admit("t", key, 2, 600)
    await use(bases, A, B, C)
    await bases.shapes.save()
    restarted = BaseSnapshots(tmp_path / "bases", PLATFORM, 0)
    await restarted.trim()
    assert set(restarted.ready()) == {A, B}


async def test_on_a_full_disk_the_tenant_with_most_bases_loses_one_first(tmp_path):
    bases = BaseSnapshots(tmp_path, PLATFORM, 0)
    for tenant, key in (("quiet", A), ("noisy", B), ("noisy", C)):
        bases.shapes.admit(tenant, key, None, 600)
    await use(bases, A, B, C)
    assert (await bases.shrink(1), bases.ready()) == (True, [A, C])
    await bases.acquire(C, make)
    assert [await bases.shrink(1), await bases.shrink(1), bases.ready()] == [True, False, [C]]


async def test_the_least_recently_used_base_goes_first(tmp_path):
    bases = BaseSnapshots(tmp_path, PLATFORM, 2)
    await use(bases, A, B, A, C)
    assert bases.ready() == [A, C]
    assert len(list(tmp_path.iterdir())) == 2


async def test_a_base_in_use_stays_even_past_the_limit_or_when_retired(tmp_path):
    bases = BaseSnapshots(tmp_path, PLATFORM, 1)
    a, b = await bases.acquire(A, make), await bases.acquire(B, make)
    assert bases.ready() == [A, B]
    bases.retire(a)
    await bases.trim()
    assert (bases.ready(), a.folder.exists()) == ([B], True)
    await bases.release(a)
    assert list(tmp_path.iterdir()) == [b.folder]


async def test_a_base_outlives_its_worker(tmp_path):
    await use(BaseSnapshots(tmp_path, PLATFORM, 1), A)
    base = await BaseSnapshots(tmp_path, PLATFORM, 1).acquire(A, None)
    assert base.channel.received == 7


@pytest.mark.parametrize("field", BasePlatform.model_fields)
async def test_a_base_of_another_platform_is_not_used(tmp_path, field):
    await use(BaseSnapshots(tmp_path, PLATFORM, 1), A)
    assert not BaseSnapshots(tmp_path, PLATFORM.model_copy(update={field: "other"}), 1).has(A)


@pytest.mark.parametrize(
    ("old", "new"), [('"format": 1', '"format": 2'), ("}", ""), ('"image": "a"', '"image": "z"')]
)
async def test_a_base_with_another_format_or_image_or_a_broken_manifest_is_not_used(tmp_path, old, new):
    await use(BaseSnapshots(tmp_path, PLATFORM, 1), A)
    (manifest,) = tmp_path.glob("*/manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    assert not BaseSnapshots(tmp_path, PLATFORM, 1).has(A)


async def disks_cloned(bases, image, *disks, written=0):
    """The disk of the base that serves each of these in turn."""
    found = []
    for disk in disks:
        key = bases.key_for(image, Shape(1, 128, disk))
        await bases.release(await bases.acquire(key, partial(make, written=written)))
        found.append(key.shape.disk)
    return found


async def test_without_services_a_base_has_the_least_disk_of_its_class(tmp_path):
    served = {255: 64, 64: 64, 4095: 256, 131071: 4096, 4096: 4096, 262143: 131072, 262144: 262144}
    assert await disks_cloned(BaseSnapshots(tmp_path, PLATFORM, 8), PLAIN, *served) == [*served.values()]


async def test_services_start_on_a_disk_that_was_asked_for_and_then_serve_larger_ones(tmp_path):
    bases = BaseSnapshots(tmp_path, PLATFORM, 8)
    assert await disks_cloned(bases, SERVICE, 300, 9000, 20000, 5000, 6000) == [300, 9000, 9000, 5000, 5000]
    assert await disks_cloned(BaseSnapshots(tmp_path, PLATFORM, 8), SERVICE, 400, 9001) == [300, 9000]


async def test_a_base_whose_services_filled_most_of_its_disk_serves_no_larger_one(tmp_path):
    bases = BaseSnapshots(tmp_path, PLATFORM, 8)
    assert await disks_cloned(bases, SERVICE, 5000, 6000, written=MIB * 3 // 4) == [5000, 6000]
    assert await disks_cloned(BaseSnapshots(tmp_path, PLATFORM, 8), SERVICE, 7000) == [7000]


async def test_a_warm_shape_keeps_only_the_base_that_it_used_last(tmp_path):
    bases = BaseSnapshots(tmp_path / "bases", PLATFORM, 0)
    bases.shapes.admit("t", BaseKey.of(SERVICE, Shape(1, 128, 9000)), 1, idle=600)
    await disks_cloned(bases, SERVICE, 9000, 8000, 7000)
    assert [key.shape.disk for key in bases.ready()] == [7000]


@pytest.mark.parametrize("end", ["made", "failed", "cancelled", "forgotten"])
async def test_a_base_serves_until_its_replacement_is_whole_and_only_one_of_them_stays(tmp_path, end):
    async def primed(base):
        base.primed = ("python3",)
        return await maker(base)

    bases, maker = BaseSnapshots(tmp_path, PLATFORM, 1), Maker()
    await use(bases, A)
    replacing = asyncio.create_task(bases.replace(A, primed))
    await maker.begun.wait()
    old = await bases.acquire(A, None)
    maker.error = OSError("full") if end == "failed" else None
    if end == "cancelled":
        replacing.cancel()
    if end == "forgotten":
        await bases.forget({A.image})
    maker.gate.set()
    await asyncio.gather(replacing, return_exceptions=True)
    assert old.folder.exists()
    await bases.release(old)
    assert len(list(tmp_path.glob("*/"))) == (end != "forgotten")
    for each in (bases, BaseSnapshots(tmp_path, PLATFORM, 1)):
        assert each.lacks_priming(A, ("python3",)) == (end in ("failed", "cancelled"))
