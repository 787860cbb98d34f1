"""The control plane's rate and its costs, with no VM."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from sandfleet_store.runtime import celery_tasks
from tests.support.cluster import Cluster
from tests.support.processes import Service, scaled, wait_until

from . import simulated
from .bench import JOB, check, submit_batch
from .meters import cpu_ms
from .row import Figure, Row, timed

_HOSTS = 2
_CLIENTS = 8


class Simulated(Service):
    def __init__(self, cluster, role, number):
        self.role, self.name, self._env = role, f"{role}-{number}", cluster.env
        super().__init__(cluster.folder / self.name)

    def _environment(self):
        return self._env | {"PYTHONPATH": str(Path(__file__).parents[2])}

    def _command(self):
        return [sys.executable, "-m", simulated.__name__, self.role, self.name]

    def _answers(self):
        return "ready" in self.log.read_text().split()


def control(bench):
    """A batch from its first request to its last result in the ledger, against as many no-op Celery tasks."""
    count = bench.size(4000, 200)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(stack.enter_context(bench.folder()), retention_every=3600))
        plane = _Plane(cluster, stack)
        plane.celery(_HOSTS)
        turns = [(plane.costs(plane.batch, count), plane.celery(count)) for _ in range(bench.size(3, 1))]
        singly = plane.costs(plane.one_by_one, count // 4)
    batched = {name: statistics.median(costs[name] for costs, _ in turns) for name in singly}
    ours, celery = 1000 / batched.pop("ms"), 1000 * count / statistics.median(ms for _, ms in turns)
    facts = batched | {f"single_{name}": singly[name] for name in ("server_cpu_ms", "redis_cpu_ms")}
    return Row([Figure("control plane", ours, "no-op Celery tasks", celery, "jobs/s", at_least=0.25)], facts)


class _Plane:
    """One Redis that flushes each write, one server, and two consumers for each side."""

    def __init__(self, cluster, stack):
        self._redis_pid, self._server = cluster.redis.pid, cluster.add_server()
        self._hosts, self._plain = (
            [stack.enter_context(Simulated(cluster, role, number)) for number in range(_HOSTS)]
            for role in ("host", "celery")
        )
        self._client = stack.enter_context(cluster.client())
        self._redis = stack.enter_context(cluster.redis.client())
        self._app = stack.enter_context(celery_tasks.celery_app(cluster.redis.url))
        self._redis.config_set("auto-aof-rewrite-percentage", 0)  # a rewrite would hide what is written

    def costs(self, work, count):
        """For each job."""
        before = self._spent()
        work(count)
        return {name: (value - before[name]) / count for name, value in self._spent().items()}

    def _spent(self):
        return {
            "ms": time.perf_counter() * 1000,
            "redis_cpu_ms": cpu_ms(self._redis_pid),
            "server_cpu_ms": cpu_ms(self._server.pid),
            "hosts_cpu_ms": sum(cpu_ms(host.pid) for host in self._hosts),
            "redis_kib": self._redis.info("memory")["used_memory"] / 1024,
            "log_kib": self._redis.info("persistence")["aof_current_size"] / 1024,
        }

    def batch(self, count):
        submit_batch(self._client, count)
        wait_until(lambda: not next(self._client.batches(limit=1)).unfinished, "the batch to end", 300)
        if (counts := next(self._client.batches(limit=1)).counts) != {"succeeded": count}:
            raise RuntimeError(f"a batch of {count} jobs ended with {counts}")

    def one_by_one(self, count):
        with ThreadPoolExecutor(_CLIENTS) as clients:
            for result in clients.map(lambda _: self._client.run(**JOB), range(count)):
                check(result)

    def celery(self, count):
        """Milliseconds. A queue is served in order, so its last task says that all have run."""
        queues = [plain.name for plain in self._plain]

        def send_and_wait():
            with self._app.producer_or_acquire() as producer:
                options = {"producer": producer, "ignore_result": True}
                for n in range(count):
                    self._app.send_task(
                        simulated.NOTHING, (f"job_{n:025}", 1), queue=queues[n % _HOSTS], **options
                    )
                for queue in queues:
                    self._app.send_task(simulated.MARK, queue=queue, **options)
            for _ in queues:
                wait_until(lambda: self._redis.blpop([simulated.MARK], scaled(1)), "Celery", 15)

        return timed(send_and_wait)
