import pytest

from sandfleet_store.ledger.scheduling.view import ResourceVector
from sandfleet_store.runtime.settings import Settings
from sandfleet_workers.host import capacity


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ResourceVector(4, 4, 6144, 9000)),
        ({"slots": 1}, ResourceVector(1, 4, 6144, 9000)),
        ({"slots": 16, "cpus": 2}, ResourceVector(16, 16, 6144, 9000)),
        ({"cpus": 2, "memory": 512, "disk": 64}, ResourceVector(2, 2, 512, 64)),
    ],
)
def test_a_worker_offers_its_host_unless_told_otherwise(monkeypatch, given, expected):
    monkeypatch.setattr(capacity, "host_cpus", lambda: 4)
    monkeypatch.setattr(capacity, "host_memory", lambda: 8192)
    monkeypatch.setattr(capacity, "free_disk", lambda folder: 9000)
    assert capacity.capacity(Settings.model_construct(**given)) == expected
