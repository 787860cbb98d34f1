"""Any order of the ledger's changes, however stale or repeated, keeps to the model and adds up."""

import asyncio
import itertools
import json
from collections import Counter, defaultdict
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sandfleet.models.fleet import TenantRules
from sandfleet_store.ledger import Ledger
from sandfleet_store.ledger.jobs.jobs import ArchivedJobs
from sandfleet_store.ledger.jobs.record import JobRecord, job_prefix
from sandfleet_store.ledger.leases.attempts import AttemptReport, Outcome
from sandfleet_store.ledger.scheduling.backlog import Choice
from sandfleet_store.ledger.scheduling.view import ResourceVector
from tests.support import ledger_model
from tests.support.ledger import NO_OUTAGE, fall_silent, join, submit

QUOTAS = {"red": 100, "blue": 3}
WORKERS = ("one", "two")
UPLOAD = "0" * 64
DEPTH = 3
# The whole ledger in one round trip, since it is read after every step.
DUMP = """
local keys = {}
for _, name in ipairs(redis.call('KEYS', 'sf:*')) do
  local kind, value = redis.call('TYPE', name).ok, {}
  if kind == 'hash' then
    local flat = redis.call('HGETALL', name)
    for i = 1, #flat, 2 do value[flat[i]] = flat[i + 1] end
  elseif kind == 'zset' then value = redis.call('ZRANGE', name, 0, -1)
  elseif kind == 'set' then value = redis.call('SMEMBERS', name)
  elseif kind == 'string' then value = redis.call('GET', name) end
  keys[name:sub(4)] = value
end
return cjson.encode(keys)
"""

workers = st.sampled_from(WORKERS)
picks = st.integers(0, 30)
outcomes = st.sampled_from(["fault", "failed", "succeeded", "timed_out", "cancelled"])
new_jobs = st.fixed_dictionaries(
    {
        "tenant": st.sampled_from(list(QUOTAS)),
        "cpus": st.integers(1, 2),
        "retries": st.sampled_from([1, 0, 2]),
        "max_faults": st.sampled_from([2, 0, 1]),
        "upload": st.booleans(),
    }
)


def pick(items, number):
    """Small numbers, which Hypothesis favours, give the newest."""
    return items[-1 - number % len(items)]


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self, ledger, redis, run):
        super().__init__()
        self.ledger, self.redis, self.run = ledger, redis, run
        self.model = ledger_model.Model(QUOTAS)
        self.deliveries = []  # all there ever were, as (job, attempt, lease)
        self.claims = []  # all that won, as (job, attempt, lease, token)
        self.tokens = (f"token{n}" for n in itertools.count())
        self.endings = {}
        self.gone = []  # jobs that have left the ledger
        self.artifacts = defaultdict(dict)  # sizes, by job and attempt
        self.archived = Counter()  # bytes, by tenant
        self.mirror = ledger.backlog.mirror(DEPTH)

    @initialize(jobs=st.lists(new_jobs, min_size=3, max_size=3))
    def open(self, jobs):
        self.redis.flushall()
        for tenant, cpus in QUOTAS.items():
            self.run(self.ledger.tenants.put(tenant, TenantRules(max_cpus=cpus)))
            self.run(self.ledger.uploads.complete(tenant, UPLOAD, f"object of {tenant}", 1))
        for name in WORKERS:
            self.model.workers[name] = ledger_model.Worker(self.run(join(self.ledger, name)))
        for job in jobs:
            self.submit(job)
        self.fill_the_workers()

    @rule(job=new_jobs)
    def submit(self, job):
        fields = {name: job[name] for name in ("cpus", "retries", "max_faults")}
        inputs = [{"source": f"upload:{UPLOAD}", "path": "in"}] if job["upload"] else []
        job_id = self.run(submit(self.ledger, job["tenant"], inputs=inputs, **fields))
        self.model.jobs[job_id] = ledger_model.Job(job_id, **job)

    @rule(number=picks, worker=workers)
    def assign(self, number, worker):
        """Like a server whose view is out of date, it may choose any job."""
        self._assign(pick(self.model.where(place="lane") * 2 + self.model.where(), number), worker)

    def _assign(self, job, worker):
        allowed = self.model.may_assign(job, worker)
        bound = self.run(self.ledger.backlog.assign([Choice(job.id, worker)], 0))
        assert bound == ([(job.id, job.attempts + 1, worker)] if allowed else [])
        if allowed:
            job.assign(worker)
            self.deliveries.append((job, job.attempts + 1, self.model.workers[worker].lease))
        return allowed

    @rule()
    def fill_the_workers(self):
        """All of an ordinary start in one step, so that short runs reach later attempts."""
        self.end_backoff()
        for job, worker in itertools.product(self.model.where(place="lane"), WORKERS):
            if self._assign(job, worker):
                self.claim(0)

    @precondition(lambda self: self.deliveries)
    @rule(number=picks)
    def claim(self, number):
        """The first, a doubled or a stale delivery."""
        job, attempt, lease = pick(self.deliveries, number)
        token, allowed = next(self.tokens), self.model.may_claim(job, attempt, lease)
        assert bool(self.run(self.ledger.attempts.claim(job.id, attempt, lease, token))) == allowed
        if allowed:
            job.claim(token)
            for earlier, _, _, stale in self.claims:  # a stale result does most harm just now
                if earlier is job:
                    self._commit(job, stale, "succeeded")
            self.claims.append((job, attempt, lease, token))

    @rule(number=picks)
    def claim_again_after_a_lost_reply(self, number):
        job, attempt, lease, token = pick(self.claims, number)
        assert bool(self.run(self.ledger.attempts.claim(job.id, attempt, lease, token))) == (
            job.token == token
        )

    @rule(number=picks, shift=st.sampled_from([0, -1, 1]), data=st.sampled_from([b"a", b"bc", b"def"]))
    def append_log(self, number, shift, data):
        """At the end, again over the last byte, or past a hole that a failover has left."""
        job, _, _, token = pick(self.claims, number)
        offset = max(len(job.logs[-1]) + shift, 0)
        length = self.run(self.ledger.attempts.append_log(job.id, token, 0, offset, data))
        if job.token == token and shift <= 0:
            job.logs[-1] = job.logs[-1][:offset] + data
        assert length == (len(job.logs[-1]) if job.token == token else None), "the fence let a log through"

    @rule(number=picks, outcome=outcomes)
    def commit(self, number, outcome):
        job, _, _, token = pick(self.claims, number)
        self._commit(job, token, outcome)

    def _commit(self, job, token, state):
        outcome = Outcome(state, "a reason", {"succeeded": 0, "failed": 1}.get(state))
        counted = self.run(
            self.ledger.attempts.commit(job.id, token, outcome, AttemptReport({"stdout": token}))
        )
        assert counted == (job.token == token), "the fence let a result through"
        if counted:
            job.result, job.logs[-1] = token, b""
            job.end_attempt(state)

    @rule(number=picks, tenant=st.sampled_from(list(QUOTAS)))
    def cancel(self, number, tenant):
        job = pick(self.model.where(), number)
        self.run(self.ledger.jobs.cancel(tenant, job.id))
        if job.tenant == tenant and job.place == "running":
            job.cancel = True
        elif job.tenant == tenant and job.place != "final":
            job.finish("cancelled")

    @rule()
    def end_backoff(self):
        self.run(self.ledger.backlog.end_backoff())
        for job in self.model.where(place="backoff"):
            job.place = "lane"

    @rule()
    def redeliver(self):
        assert set(self.run(self.ledger.backlog.redeliver(0))) == self.model.redeliver()

    @rule(name=workers)
    def expire(self, name):
        fall_silent(self.redis, name)
        assert self.run(self.ledger.workers.expire(NO_OUTAGE)) == [name] * bool(
            self.model.workers[name].lease
        )
        self.model.end_lease(name)

    @rule(name=workers)
    def register_again(self, name):
        self.model.end_lease(name)
        lease = self.run(join(self.ledger, name, process=next(self.tokens)))
        self.model.workers[name] = ledger_model.Worker(lease)

    @rule(name=workers, draining=st.sampled_from([False, False, True]))
    def renew(self, name, draining):
        worker = self.model.workers[name]
        renewal = self.run(self.ledger.workers.renew(name, worker.lease or "lost", draining=draining))
        if not worker.lease:
            assert renewal is None
            return
        worker.consuming, worker.draining = True, worker.draining or draining
        owned = {
            job.token: (job.id, job.cancel, False, 0)
            for job in self.model.where(worker=name, place="running")
        }
        assert renewal == (owned, worker.draining, ())
        for job in self.model.where(worker=name, place="assigned") if worker.draining else ():
            job.take_back()

    @rule(number=picks, size=st.sampled_from([100, 7]))
    def count_artifacts(self, number, size):
        job, attempt, _, token = pick(self.claims, number)
        self.run(self.ledger.accounts.count_artifacts(job.id, token, size))
        if job.token == token:
            self.artifacts[job.id][attempt] = size

    @precondition(lambda self: len(self.model.jobs) > 1 and self.model.where(place="final"))
    @rule(number=picks, removed=st.booleans())
    def leave_the_ledger(self, number, removed):
        """For the archive, or at its tenant's request. Each step is taken twice."""
        job = pick(self.model.where(place="final"), number)
        record = self.run(self.ledger.jobs.read(None, [job.id], without=()))[job.id]
        for _ in range(2):
            if removed:
                assert self.run(self.ledger.removal.remove(record, "somebody", keep_jobs=0))
                self.run(self.ledger.uploads.deleted(job_prefix(job.tenant, job.id)))
            else:
                self.run(self.ledger.jobs.forget([job.id], ArchivedJobs("a list", 1, {job.id: 1000})))
        self.archived[job.tenant] += 0 if removed else 1000
        self.gone.append(self.model.jobs.pop(job.id))

    @rule()
    def recount(self):
        async def uncounted():
            return [job async for job in self.ledger.accounts.recount()]

        assert self.run(uncounted()) == []

    @invariant()
    def the_ledger_matches_the_model(self):
        keys = json.loads(self.redis.eval(DUMP, 0))
        self._check_records(keys)
        self._check_places(keys)
        self._check_accounts(keys)
        self._check_bytes(keys)

    @invariant()
    def a_mirror_misses_no_change(self):
        def facts(view):
            lanes = {
                lane.key: (lane.length, [head._replace(waited=0) for head in lane.heads])
                for lane in view.lanes
            }
            return (
                {host.name: host for host in view.hosts},
                lanes,
                {key: view.shares[key.tenant] for key in lanes},
            )

        assert facts(self.run(self.mirror.view())) == facts(self.run(self.ledger.backlog.view(DEPTH)))

    def _check_records(self, keys):
        for job in self.model.where():
            record = JobRecord.parse(keys[f"job:{job.id}"])
            assert (record.state, record.attempts, record.done) == (
                job.state,
                job.attempts,
                job.place == "final",
            )
            assert [record.ended(n + 1).outcome for n in range(len(job.outcomes))] == job.outcomes
            assert json.loads(keys[f"job:{job.id}"].get("result", "{}")).get("stdout") == job.result
            assert [keys.get(f"tail:{job.id}:{n + 1}", "").encode() for n in range(job.attempts)] == job.logs
            if record.done:
                assert self.endings.setdefault(job.id, record) == record, "a job changed after its end"

    def _check_places(self, keys):
        def modelled(**wanted):
            return sorted(job.id for job in self.model.where(**wanted))

        lanes = [keys[f"lane:{lane}"] for lane in keys.get("lanes", ())]
        assert sorted(itertools.chain(*lanes)) == modelled(place="lane")
        for name, place in {"unclaimed": "assigned", "backoff": "backoff", "finished": "final"}.items():
            assert sorted(keys.get(name, ())) == modelled(place=place)
        for name in WORKERS:
            assert sorted(keys.get(f"assigned:{name}", ())) == modelled(worker=name)

    def _check_bytes(self, keys):
        charges = {name[3:]: charge.split() for name, charge in keys["charges"].items()}
        for tenant in QUOTAS:
            fields, jobs = keys[f"tenant:{tenant}"], self.model.where(tenant=tenant)
            charged = {name: int(size) for name, (payer, size, _) in charges.items() if payer == tenant}
            assert charged.keys() == {f"upload:{tenant}:{UPLOAD}", *(f"job:{job.id}" for job in jobs)}
            assert int(fields["ledger_bytes"]) == sum(charged.values())
            assert int(fields.get("passing_bytes", 0)) == sum(charged[f"job:{job.id}"] for job in jobs)
            for job in jobs:
                content = "".join(itertools.chain(*keys[f"job:{job.id}"].items()))
                assert charged[f"job:{job.id}"] > len(content) + sum(map(len, job.logs))
            artifacts = sum(sum(self.artifacts[job.id].values()) for job in jobs)
            assert int(fields["stored_bytes"]) == 1 + artifacts + self.archived[tenant]

    def _check_accounts(self, keys):
        model = self.model
        for name in WORKERS:
            assert ResourceVector.read(keys[f"worker:{name}"], "used_") == model.used(worker=name)
        for tenant in QUOTAS:
            fields, jobs = keys[f"tenant:{tenant}"], model.where(tenant=tenant)
            assert ResourceVector.read(fields, "used_") == model.used(tenant=tenant)
            assert int(fields.get("queued", 0)) == sum(job.state == "queued" for job in jobs)
            waiting = Counter(job.cpus for job in jobs if job.state == "queued")
            assert sorted(map(int, dict(keys.get(f"waiting_lanes:{tenant}", {})).values())) == sorted(
                waiting.values()
            )
            users = sum(job.upload and job.place != "final" for job in jobs)
            assert int(keys[f"upload:{tenant}:{UPLOAD}"]["users"]) == users
        ever = model.where() + self.gone
        counts = Counter(f"jobs|{job.state}" for job in ever if job.place == "final")
        counts.update(submitted=len(ever), faults=sum(job.outcomes.count("fault") for job in ever))
        assert (
            Counter({name: int(n) for name, n in keys["counts"].items() if name != "redeliveries"}) == counts
        )


@pytest.fixture(scope="module")
def explore(server):
    with server.client() as redis, closing(asyncio.new_event_loop()) as loop:
        ledger = Ledger(server.url, timeout=60)

        def explore(**options):
            run_state_machine_as_test(
                lambda: LedgerMachine(ledger, redis, loop.run_until_complete),
                settings=settings(stateful_step_count=40, suppress_health_check=list(HealthCheck), **options),
            )

        yield explore
        loop.run_until_complete(ledger.close())


def test_every_job_ends_once_and_the_accounts_add_up(explore):
    explore(max_examples=4)  # the integration tier explores far more
