"""A sandbox's metrics through E2B's stock Python SDK."""

from datetime import timedelta

import httpx
import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException

from sandfleet.models.http.e2b import key_of_token
from tests.support.processes import scaled, wait_until

NONE = "sbx" + "0" * 25


def test_the_first_request_has_a_sample_and_a_range_selects_by_time(box):
    [first, *_], info = box.get_metrics(), box.get_info()
    assert first.cpu_count == info.cpu_count
    assert 0 <= first.cpu_used_pct <= 100
    assert 0 < first.mem_used < first.mem_total <= info.memory_mb << 20
    assert 0 < first.mem_cache < first.mem_total
    assert 0 < first.disk_used < first.disk_total
    at, second = first.timestamp, timedelta(seconds=1)
    assert box.get_metrics(start=at, end=at) == [first]
    assert box.get_metrics(end=at - second) == []
    assert first not in box.get_metrics(start=at + second)
    with pytest.raises(SandboxException, match="must not be after"):
        box.get_metrics(start=at + second, end=at)


def test_only_its_own_tenant_gets_them_also_among_several(front, box):
    def latest(key):
        url, ids = f"{front.servers[0].url}/sandboxes/metrics", f"{box.sandbox_id},{NONE}"
        answer = httpx.get(url, params={"sandbox_ids": ids}, headers={"x-api-key": key}, timeout=scaled(60))
        return answer.json()["sandboxes"]

    foreign = key_of_token(front.add_tenant("measurer"))
    assert (list(latest(front.token)), latest(foreign)) == ([box.sandbox_id], {})
    with pytest.raises(SandboxNotFoundException):
        Sandbox.get_metrics(box.sandbox_id, api_key=foreign)


@pytest.mark.full
def test_later_samples_follow_the_load_and_asking_leaves_a_paused_sandbox_paused(create):
    box = create()
    before = box.get_metrics()[-1]
    box.commands.run(
        "dd if=/dev/urandom of=/fill bs=1M count=8; sync; while :; do :; done", background=True, timeout=0
    )

    def shows_it():
        last = box.get_metrics()[-1]
        return last.cpu_used_pct > 80 and last.disk_used >= before.disk_used + (8 << 20)

    wait_until(shows_it, "a sample of the load")
    box.pause()
    assert box.get_metrics() == []
    assert box.get_info().state == "paused"
