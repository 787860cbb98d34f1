"""A user of the first release leaves work of every kind in a fleet. It runs with that release's SDK and CLI.

It works in the current folder, and writes what it made to `made.json`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import sandfleet

SANDFLEET = [sys.executable, "-m", "sandfleet_cli"]
SMALL = {"memory": "128M", "disk": "256M"}
OWN = {**SMALL, "template": "tools"}
SECRET = "the value of a secret"
COUNT = "n=0; while :; do echo $((n += 1)) > /dev/shm/count; sleep 0.1; done"
# A guest's clock is set when it resumes, and its uptime is not, so this ends only after a suspension.
UNTIL_RESUMED = """
booted() { echo $(($(date +%s) - $(cut -d. -f1 /proc/uptime))); }
first=$(booted); mark=$(cat /proc/sys/kernel/random/uuid); echo "before $mark"
until [ $(($(booted) - first)) -gt 3 ]; do sleep 0.2; done
echo "after $mark" | tee resumed
"""


def cli(*arguments):
    return subprocess.run([*SANDFLEET, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def until(condition):
    while not condition():  # the test's timeout bounds it
        time.sleep(0.2)


def start_batch(items):
    lines = (json.dumps({"command": f"echo item {n}", **OWN}) + "\n" for n in range(items))
    Path("jobs.jsonl").write_text("".join(lines))
    return subprocess.Popen([*SANDFLEET, "batch", "jobs.jsonl", "--out", "results.jsonl"])


def finished_work(fleet):
    fleet.set_secret("PLAIN", SECRET)
    Path("context").mkdir()
    Path("context/Dockerfile").write_text(
        "FROM base\nENV TOOLS=1\nRUN echo built > /mark\nWORKDIR /workspace\n"
    )
    cli("template", "build", "tools", "context", "--memory", "128M", "--disk", "256M")
    script = (
        r"printf 'out\377\n'; echo err >&2; mkdir out; head -c 3000000 /dev/urandom >out/a; ln -s a out/b"
    )
    succeeded = fleet.run(script, artifacts=["out"], **OWN)
    fleet.job(succeeded.id).download("downloaded")
    assert start_batch(2).wait() == 0
    return {
        "succeeded": succeeded,
        "failed": fleet.run("echo try; exit 3", retries=1, **OWN),
        "stage": fleet.run("echo staged > /dev/shm/stage", after="freeze", **OWN),
    }


def frozen_sandboxes(fleet):
    box = fleet.sandbox(secrets=["PLAIN"], **OWN)
    box.exec("echo on disk > a; echo in memory > /dev/shm/b")
    counter = box.spawn(f"echo $$; {COUNT}")
    until(lambda: box.exec("test -s /dev/shm/count").exit_code == 0)
    snapshot = box.snapshot()
    box.freeze()
    stock = fleet.sandbox(template="base", **SMALL)
    stock.exec("echo in memory > /dev/shm/b")
    stock.freeze()
    return {"sandbox": box, "counter": counter, "snapshot": snapshot, "stock": stock}


def waiting_work(fleet):
    suspended = fleet.submit(UNTIL_RESUMED, priority="low", artifacts=["resumed"], **OWN)
    until(lambda: b"before" in b"".join(chunk.data for chunk in suspended.logs()))
    [worker] = json.loads(cli("workers", "--json"))
    cli("drain", worker["name"])
    until(lambda: suspended.status().state == "suspended")
    Path("input").write_text("an upload\n")
    script = 'cat input /mark; echo "$PLAIN ${#PLAIN}"'
    queued = fleet.submit(script, inputs=["input"], secrets=["PLAIN"], idempotency_key="once", **OWN)
    with start_batch(4) as batch:
        until(lambda: next(fleet.batches()).unfinished == 2)
        batch.kill()
    return {"suspended": suspended, "queued": queued}


def main():
    assert not hasattr(sandfleet.Client, "volumes"), "this is not the first release"
    with sandfleet.Client() as fleet:
        made = {name: each.id for make in STEPS for name, each in make(fleet).items()}
    for name in ("token", "revoked"):
        made[name] = json.loads(cli("token", "create", "--note", name, "--json"))
    cli("token", "revoke", made["revoked"]["id"])
    Path("trail.jsonl").write_text(cli("audit"))
    Path("made.json").write_text(json.dumps(made))


STEPS = (finished_work, frozen_sandboxes, waiting_work)

if __name__ == "__main__":
    main()
