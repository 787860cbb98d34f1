"""What the ledger promises about jobs and leases, in plain Python and with no counters of its own."""

from dataclasses import dataclass, field

from sandfleet_store.ledger.scheduling.backlog import DELIVERIES
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support.ledger import ROOM


@dataclass
class Job:
    id: str
    tenant: str
    cpus: int
    retries: int
    max_faults: int
    upload: bool
    place: str = "lane"  # then `assigned`, `running`, and `backoff` or `final`
    state: str = "queued"
    worker: str | None = None
    token: str | None = None
    deliveries: int = 0
    cancel: bool = False
    result: str | None = None  # the token of the attempt that committed it
    outcomes: list = field(default_factory=list)
    logs: list = field(default_factory=list)  # the live tail of each attempt

    @property
    def attempts(self):
        return len(self.logs)

    @property
    def need(self):
        return ResourceVector(1, self.cpus, 512, 4096)

    def assign(self, worker):
        self.place, self.worker, self.deliveries = "assigned", worker, 1

    def claim(self, token):
        self.place = self.state = "running"
        self.token, self.result = token, None
        self.logs.append(b"")

    def take_back(self):
        self.place, self.worker = "lane", None

    def finish(self, state):
        self.place, self.state, self.worker = "final", state, None

    def end_attempt(self, outcome):
        self.outcomes.append(outcome)
        self.worker = self.token = None
        spare = {"fault": self.max_faults, "failed": self.retries}.get(outcome, 0)
        if not self.cancel and self.outcomes.count(outcome) <= spare:
            self.place, self.state = "backoff", "queued"
        elif outcome == "fault":
            self.finish("cancelled" if self.cancel else "errored")
        else:
            self.finish(outcome)


@dataclass
class Worker:
    lease: str | None
    consuming: bool = True
    draining: bool = False


class Model:
    def __init__(self, quotas):
        self.quotas = quotas  # CPUs by tenant
        self.jobs, self.workers = {}, {}

    def where(self, **wanted):
        return [job for job in self.jobs.values() if all(getattr(job, k) == v for k, v in wanted.items())]

    def used(self, **owner):
        placed = [job.need for job in self.where(**owner) if job.worker]
        return ResourceVector(*map(sum, zip(*placed, strict=True)))

    def may_assign(self, job, name):
        worker = self.workers[name]
        return bool(
            job.place == "lane"
            and worker.lease
            and worker.consuming
            and not worker.draining
            and ROOM.holds(self.used(worker=name).plus(job.need))
            and self.used(tenant=job.tenant).cpus + job.cpus <= self.quotas[job.tenant]
        )

    def may_claim(self, job, attempt, lease):
        return job.place == "assigned" and (attempt, lease) == (
            job.attempts + 1,
            self.workers[job.worker].lease,
        )

    def redeliver(self):
        again = set()
        for job in self.where(place="assigned"):
            if job.deliveries < DELIVERIES:
                job.deliveries += 1
                again.add((job.id, job.attempts + 1, job.worker))
            else:
                self.workers[job.worker].consuming = False
                job.take_back()
        return again

    def end_lease(self, name):
        self.workers[name].lease = None
        for job in self.where(worker=name):
            if job.token:
                job.end_attempt("fault")
            else:
                job.take_back()
