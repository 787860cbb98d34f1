"""Uses a real fleet, kills it in mid-work, and keeps its ledger, its objects and its last answers."""

import json
import signal
import subprocess
from dataclasses import replace

from sandfleet_scheduler.scheduling.retention import Retention
from sandfleet_store.backup.create import back_up
from sandfleet_store.secrets.rotation import rotate
from tests.compatibility import freeze_later_features as later
from tests.compatibility.samples import FOR_EVER, SETTINGS, answer, dump_ledger, to_json, write_table
from tests.support.cluster import SANDFLEET, SMALL, Cluster, clean_environment, wait_for_output
from tests.support.processes import wait_until
from tests.support.receiver import Receiver
from tests.support.stand_in import fleet_of
from tests.support.templates import built

TENANT = "acme"
SECRET = "the value of a secret"
_RULES = {"weight": 2, "max_cpus": 16, "policy": {"hold": [{"what": "job", "labels": {"risky": "yes"}}]}}
_LARGEST_PART = 2000  # which keeps manifests and the host's states, but no disk and no memory
OWN = {**SMALL, "template": "tools"}


async def freeze(folder, scratch):
    with Cluster(scratch, **SETTINGS) as cluster, Receiver() as receiver:
        server = cluster.add_server()
        worker = cluster.add_worker(slots=4, lease="1h", webhook_allow="127.0.0.1/32")
        cluster.add_tenant(TENANT, **_RULES)
        roles = {"tenant": TENANT, "roles": ["submit", "approve", "admin"]}
        cluster.token, operator = cluster.call("POST", "/v1/tokens", json=roles)["token"], cluster.token
        with cluster.client() as client, server.http(cluster.token) as http:
            async with fleet_of(cluster) as fleet:
                ids = _first_work(cluster, client, scratch)
                at_once = fleet.settings.model_copy(update={"archive_after": 0})
                await Retention(replace(fleet, settings=at_once)).archive()
                await fleet.trail.seal(TENANT)
                await rotate(fleet)
                with cluster.redis.client() as redis:
                    await later.store_usage(fleet, redis, TENANT)
                whole = await later.save_volume(fleet, client)
                documents = later.documents(client, worker)
                ids |= _later_work(cluster, client, receiver, scratch)
                ids |= await later.finished_work(fleet, client, TENANT, ids)
                await fleet.ledger.sandboxes.extend(ids["sandbox"], FOR_EVER)
                await fleet.ledger.snapshots.keep(next(client.snapshots()).id, FOR_EVER)
                with server.http(operator) as operating:
                    operating.post(f"/v1/workers/{worker.name}/drain").raise_for_status()
                ids |= _waiting_work(cluster, client, ids, scratch)
                ids |= later.waiting_work(client, ids)
                worker.signal(signal.SIGKILL)
                # Asking may add to the audit trail, so that is read last here, and first by the tests.
                answers = {path: answer(http.get(path)) for path in _paths(ids)}
                answers = {"/v1/audit": answer(http.get("/v1/audit")), **answers}
                server.stop()
                cpu_time = await later.cpu_time(fleet, TENANT)
                with cluster.redis.client() as redis:
                    ledger = dump_ledger(redis)
                await back_up(fleet, folder / "backup.zip", FOR_EVER)
                objects = await _objects(fleet.store, whole)
        [(headers, body)] = receiver.received["/hook"]
    webhook = {"headers": {k: v for k, v in headers.items() if "webhook" in k}, "body": body.decode()}
    elsewhere = "file:///srv/".ljust(
        len(cluster.store_url), "s"
    )  # as long, since the ledger has counted sizes
    facts = {"token": cluster.token, "cpu_time": cpu_time, **ids}
    tables = {"ledger": ledger, "objects": objects, "answers": answers, "facts": facts, "webhook": webhook}
    for name, table in (tables | {"documents": documents}).items():
        text = json.dumps(table).replace(cluster.store_url, elsewhere)
        assert str(scratch) not in text
        write_table(folder / f"{name}.json", json.loads(text))
    (folder / "batch").mkdir()
    for file in (scratch / "batch").iterdir():
        text = file.read_text().replace(cluster.store_url, elsewhere)
        (folder / "batch" / file.name).write_text(text)


def _first_work(cluster, client, scratch):
    """What is archived afterwards."""
    client.set_secret("PLAIN", SECRET)
    built(cluster, "tools", scratch / "context", "FROM base\nENV TOOLS=1\nWORKDIR /workspace\n")
    script = r"printf 'out\377\n'; echo err >&2; mkdir out; echo hi >out/a; ln -s a out/b"
    return {"archived": client.run(script, artifacts=["out", "absent"], **OWN).id}


def _later_work(cluster, client, receiver, scratch):
    client.set_secret("BROKERED", SECRET, hosts=["api.example.test"], templates=["tools"])
    failed = client.submit("echo try; exit 3", retries=1, webhook=f"{receiver.url}/hook", **OWN)
    wait_until(lambda: failed.status().webhook == "delivered", "the webhook", 300)
    # Its log takes two segments, and its list of artifacts becomes an object of its own.
    script = "for n in $(seq 80); do mkdir -p out/$(printf %0200d $n); done; yes | head -c 1100000"
    large = client.run(script, artifacts=["out"], **OWN)
    box = client.sandbox(secrets=["PLAIN"], env={"A": "1"}, **OWN)
    box.spawn("echo ready; sleep 9999")
    box.exec("true")
    box.freeze()
    (scratch / "batch").mkdir()
    assert _batch(cluster, scratch, "echo 1", "exit 2").wait() == 1
    running = client.submit("echo live; sleep 9999", timeout="30d", **OWN)
    suspended = client.submit("echo before; sleep 9999", priority="low", **OWN)
    wait_for_output(running, b"live")
    wait_for_output(suspended, b"before")
    work = {"failed": failed, "large": large, "sandbox": box, "running": running, "suspended": suspended}
    return {name: each.id for name, each in work.items()}


def _waiting_work(cluster, client, ids, scratch):
    wait_until(lambda: client.job(ids["suspended"]).status().state == "suspended", "the suspension", 300)
    (source := scratch / "input").write_text("an upload\n")
    inputs = [{"source": str(source), "path": "input"}]
    work = {
        "queued": client.submit(["cat", "input"], inputs=inputs, secrets=["PLAIN"], **SMALL),
        "keyed": client.submit("true", idempotency_key="once", **OWN),
        "held": client.submit("true", labels={"risky": "yes"}, **OWN),
        "cancelled": client.submit("true", **OWN).cancel(),
    }
    with _batch(cluster, scratch, "echo 1", "exit 2", "echo 3") as command:
        wait_until(lambda: next(client.batches()).unfinished, "the batch's third job")
        command.kill()
    return {name: each.id for name, each in work.items()}


def _batch(cluster, scratch, *commands):
    lines = (json.dumps({"command": command, **OWN}) + "\n" for command in commands)
    (scratch / "batch/jobs.jsonl").write_text("".join(lines))
    env = clean_environment(url=cluster.servers[0].url, token=cluster.token)
    argv = [*SANDFLEET, "batch", "jobs.jsonl", "--out", "results.jsonl"]
    return subprocess.Popen(argv, cwd=scratch / "batch", env=env)


def _paths(ids):
    lists = "jobs batches sandboxes snapshots templates/tools templates/tools/versions secrets tokens"
    yield from (f"/v1/{name}" for name in (*lists.split(), f"tenants/{TENANT}"))
    yield f"/v1/tenants/{TENANT}/webhook-secret"
    yield f"/v1/sandboxes/{ids['sandbox']}/spec"
    yield from (f"/v1/jobs/{ids[name]}" for name in ("archived", "failed"))
    yield from (f"/v1/jobs/{ids[name]}/spec" for name in ("archived", "queued"))
    yield from (f"/v1/jobs/{ids[name]}/logs" for name in ("archived", "failed", "running", "suspended"))
    yield f"/v1/jobs/{ids['failed']}/logs?attempt=1"
    yield f"/v1/jobs/{ids['archived']}/artifacts/out/a"
    yield from (*later.PATHS, f"/v1/jobs/{ids['graded']}", f"/v1/sandboxes/{ids['sandbox']}/previews")


async def _objects(store, whole):
    def is_kept(found):
        return found.size <= _LARGEST_PART or found.key[:6] != "parts/" or found.key in whole

    kept = [each async for each in store.list() if is_kept(each)]
    return {each.key: to_json(await store.get_bytes(each.key)) for each in kept}
