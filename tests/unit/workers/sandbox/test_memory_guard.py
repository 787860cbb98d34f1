from types import SimpleNamespace

from sandfleet_workers.sandbox import memory_guard
from sandfleet_workers.vm.driver import Shape


def sandbox(memory, frozen):
    machine = SimpleNamespace(
        alive=True, is_destroyed=False, pid=0, spec=SimpleNamespace(shape=Shape(1, memory, 1))
    )
    activity = SimpleNamespace(idle_for=float)
    return SimpleNamespace(
        id="", machine=machine, activity=activity, is_vacating=False, vacate=lambda: frozen.append(1)
    )


async def test_a_sandbox_that_is_closing_does_not_seem_to_use_all_of_its_memory(monkeypatch):
    monkeypatch.setattr(memory_guard, "private_mebibytes", lambda _: 100)
    monkeypatch.setattr(memory_guard, "host_cpus", lambda: 2)
    frozen, sizes = [], [4096, *[1024] * 50]
    hosted = {("", str(number)): sandbox(size, frozen) for number, size in enumerate(sizes)}
    pool = SimpleNamespace(reserved_memory=sum(sizes), set_unused_memory=int)
    guard = memory_guard.MemoryGuard(hosted, pool, 8192)
    guard._check()
    closing = hosted.pop(("", "0")).machine
    for closing.alive in (True, False):
        guard._check()
    closing.is_destroyed, pool.reserved_memory = True, sum(sizes[1:])
    guard._check()
    assert (frozen, len(guard.unused)) == ([], 50)
