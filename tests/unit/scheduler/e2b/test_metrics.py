from datetime import UTC, datetime
from types import SimpleNamespace

from sandfleet import MetricsSample
from sandfleet.errors import InvalidRequest
from sandfleet_scheduler.e2b.control import metrics

SIZES = dict.fromkeys(("memory_total", "memory_used", "memory_cached", "disk_total", "disk_used"), 1)


async def find(id):
    async def samples():
        if id == "sbx_bad":
            raise InvalidRequest("the guest's answer is malformed")
        return [MetricsSample(at=datetime.now(UTC), cpu_percent=0, **SIZES)]

    return SimpleNamespace(metrics=samples), SimpleNamespace(id=id, cpus=1)


async def test_a_guest_that_gives_no_figures_does_not_hide_the_others(monkeypatch):
    call = SimpleNamespace(turn=SimpleNamespace(measure=lambda work: work))
    monkeypatch.setattr(metrics, "current", SimpleNamespace(get=lambda: call))
    latest = await metrics.list_latest(SimpleNamespace(find=find), ["sbx_bad,sbx_good"])
    assert list(latest["sandboxes"]) == ["sbxgood"]
