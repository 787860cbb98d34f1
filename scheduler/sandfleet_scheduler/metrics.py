"""The fleet's Prometheus metrics, from the ledger. They need no token, so they name no tenant and no job."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from sandfleet.models.results import FINAL_STATES
from sandfleet.models.spec.units import MIB, PRIORITIES
from sandfleet_store.histograms import histograms
from sandfleet_store.ledger.scheduling.view import ResourceVector, View

from .scheduling.wait_reasons import online

_WORKER_STATES = ("ready", "draining", "quarantined", "stalled", "offline")
_STARTS = ("pool", "restore", "boot")
_UNITS = {
    "slots": ("slots", 1),
    "cpus": ("cpus", 1),
    "memory": ("memory_bytes", MIB),
    "disk": ("disk_bytes", MIB),
}


def unmet_demand(view: View) -> ResourceVector:
    """The capacity to add so that every queued job which its tenant's quota allows could start now."""
    wanted = ResourceVector()
    used = {name: share.used for name, share in view.shares.items()}
    for lane in sorted(view.lanes, key=lambda lane: -lane.key.priority):
        tenant, need, jobs = lane.key.tenant, lane.key.need, lane.length
        share = view.shares[tenant]
        for quota, taken, each in (
            (share.max_cpus, used[tenant].cpus, need.cpus),
            (share.max_memory, used[tenant].memory, need.memory),
        ):
            if quota is not None:
                jobs = min(jobs, max(quota - taken, 0) // each)
        total = ResourceVector(*(jobs * amount for amount in need))
        used[tenant], wanted = used[tenant].plus(total), wanted.plus(total)
    return wanted


def _gauge(name: str, about: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"sandfleet_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


@dataclass(frozen=True)
class FleetMetrics(Collector):
    view: View
    counts: dict[str, int]
    oldest: dict[int, float]  # seconds, by priority
    webhooks: int
    sandboxes: dict[str, int]  # by state

    def collect(self) -> Iterator[Metric]:
        yield from self._backlog()
        yield from self._workers()
        yield from self._counters()
        yield self._histogram("wait", "priority", "Time from the queue to a worker's claim")
        yield self._histogram("phase", "phase", "Time in each phase of an attempt")
        yield _gauge("sandboxes", "Sandboxes that have not ended", "state", self.sandboxes)
        about = "Time from the queue until a sandbox takes calls"
        yield self._histogram("sandbox_create", "start", f"{about} for the first time", _STARTS)
        yield self._histogram("sandbox_wake", "start", f"{about} again", ("restore", "boot"))
        for name, about in (("volumes", "Volumes and caches"), ("volume_bytes", "The size of their files")):
            yield GaugeMetricFamily(f"sandfleet_{name}", about, self.counts.get(name, 0))

    def _backlog(self) -> Iterator[Metric]:
        levels = dict.fromkeys(PRIORITIES.values(), 0)
        queued = Counter(levels)
        for lane in self.view.lanes:
            queued[lane.key.priority] += lane.length
        oldest = {**levels, **self.oldest}
        yield _gauge("backlog_jobs", "Jobs waiting for a worker", "priority", queued)
        yield _gauge(
            "backlog_oldest_seconds", "How long the oldest queued job has waited", "priority", oldest
        )
        yield GaugeMetricFamily("sandfleet_webhooks_pending", "Webhooks not yet delivered", self.webhooks)
        demand = unmet_demand(self.view)
        for resource, (name, factor) in _UNITS.items():
            about = "Wanted by queued jobs within their quotas; scale on this"
            yield GaugeMetricFamily(f"sandfleet_unmet_{name}", about, getattr(demand, resource) * factor)

    def _workers(self) -> Iterator[Metric]:
        states = Counter(host.state for host in self.view.hosts)
        yield _gauge("workers", "Known workers", "state", {state: states[state] for state in _WORKER_STATES})
        hosts = online(self.view.hosts)
        pooled = sum(sum(host.warm.values()) for host in hosts)
        yield GaugeMetricFamily("sandfleet_pooled_vms", "VMs waiting in warm pools", pooled)
        for resource, (name, factor) in _UNITS.items():
            for side in ("capacity", "used"):
                total = sum(getattr(getattr(host, side), resource) for host in hosts)
                yield GaugeMetricFamily(
                    f"sandfleet_{side}_{name}", "Summed over online workers", total * factor
                )

    def _counters(self) -> Iterator[Metric]:
        for name, about in (
            ("submitted", "Jobs accepted"),
            ("faults", "Attempts ended by a fault of the fleet"),
            ("suspensions", "Jobs frozen for a more urgent one or a drain"),
            ("freezes", "Sandboxes frozen"),
            ("sandbox_rollbacks", "Lost sandboxes that went on without their newest files"),
            ("redeliveries", "Assignments sent again because nobody claimed them"),
        ):
            yield CounterMetricFamily(f"sandfleet_{name}", about, self.counts.get(name, 0))
        for name, about, label, values in (
            ("jobs", "Jobs that reached a final state", "state", sorted(FINAL_STATES)),
            ("starts", "Attempts by where their VM came from", "start", _STARTS),
            ("webhooks", "Tries of webhooks", "outcome", ("delivered", "retrying", "abandoned")),
            ("sandbox_losses", "Running sandboxes whose VM ended unasked", "cause", ("fleet", "guest")),
            ("volume_saves", "New versions of volumes", "mode", ("exclusive", "cache")),
        ):
            family = CounterMetricFamily(f"sandfleet_{name}", about, labels=[label])
            for value in values:
                family.add_metric([value], self.counts.get(f"{name}|{value}", 0))
            yield family

    def _histogram(self, name: str, label: str, about: str, always: Sequence[str] = ()) -> Metric:
        """A series that begins at zero lets Prometheus see its first observation as an increase."""
        counts = {f"{name}|{value}|sum": 0 for value in always} | self.counts
        family = HistogramMetricFamily(f"sandfleet_{name}_seconds", about, labels=[label])
        for value, (buckets, total) in histograms(counts, name).items():
            family.add_metric([value], buckets, total)
        return family
