import asyncio
import itertools
import json

import pytest

from sandfleet import SandfleetError
from sandfleet.models.audit import AuditHead, canonical, digest, verify


@pytest.fixture
async def auditor(connect):
    return await connect("acme", ["approve"])


async def export(auditor):
    head = AuditHead.model_validate(await auditor.json("GET", "/v1/audit/head"))
    return (await auditor.get("/v1/audit")).content.splitlines(), head


async def test_the_trail_says_who_ran_what_but_holds_no_argument_content_or_output(api, auditor, worker):
    job = await api.submit(command=["python3", "-c", "PRIVATE"], files={"a": "PRIVATE"}, env={"A": "PRIVATE"})
    await worker.run(job, stdout=b"PRIVATE", artifacts={"out": b"PRIVATE"})
    await api.get(f"/v1/jobs/{job}/artifacts/out")
    text = (await api.get("/v1/audit", params={"subject": job})).text
    submitted, *_ = events = [json.loads(line) for line in text.splitlines()]
    assert [each["event"] for each in events] == [
        "job.submitted",
        "attempt.started",
        "attempt.ended",
        "job.ended",
        "artifact.downloaded",
    ]
    assert (submitted["actor"], submitted["program"]) == (f"token {api.token.id}", "python3")
    assert (submitted["template"][:5], submitted["files"][0]["path"], events[2]["exit_code"]) == (
        "code@",
        "a",
        0,
    )
    assert "PRIVATE" not in text


async def test_servers_that_seal_at_once_make_one_chain_with_every_event(fleet, auditor):
    async def write(name):
        for number in range(5):
            await fleet.ledger.audit.note_all("acme", [{"event": name, "subject": f"é\n{number}"}] * 130)
            await fleet.trail.seal("acme")

    await asyncio.gather(*map(write, "abc"))
    lines, head = await export(auditor)
    assert verify(lines, head).seq == len(lines) == 3 * 5 * 130


def rewritten(lines):
    """With every later hash made to fit."""
    events = [json.loads(line) for line in lines]
    events[1]["actor"] = "someone else"
    for before, event in itertools.pairwise(events):
        event["prev"] = before["hash"]
        event["hash"] = digest(event)
    return list(map(canonical, events))


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (
            lambda lines: [lines[0], lines[1].replace(b"token", b"nekot"), *lines[2:]],
            "does not match its hash",
        ),
        (lambda lines: [lines[0], *lines[2:]], "does not follow"),
        (lambda lines: lines[1:], "are missing"),
        (lambda lines: lines[:-1], "does not lead to its head"),
        (rewritten, "does not lead to its head"),
    ],
    ids=["edited", "removed", "beheaded", "cut", "rewritten"],
)
async def test_tampering_is_detected(api, auditor, tamper, cause):
    for _ in range(4):
        await api.submit()
    lines, head = await export(auditor)
    assert verify(lines, head) == head
    with pytest.raises(SandfleetError, match=cause):
        verify(tamper(lines), head)


async def test_the_chain_still_verifies_after_old_events_have_expired(fleet, api, auditor):
    await api.submit()
    await fleet.trail.seal("acme")
    await fleet.trail.expire("acme", keep=-1)
    await api.submit()
    lines, head = await export(auditor)
    assert (len(lines), verify(lines, head).first) == (1, 2)


async def test_reading_one_job_opens_only_the_parts_that_can_have_it_and_makes_none(fleet, api, monkeypatch):
    jobs, opened, get = [], [], fleet.store.get_bytes
    for _ in range(3):
        jobs.append(await api.submit())
        await fleet.trail.seal("acme")
        await asyncio.sleep(0.002)  # so that the ids' times differ
    await api.json("POST", f"/v1/jobs/{jobs[0]}/cancel")
    monkeypatch.setattr(fleet.store, "get_bytes", lambda key: opened.append(key) or get(key))
    lines = b"".join([chunk async for chunk in fleet.trail.read("acme", jobs[0])]).splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["job.submitted", "job.cancelled", "job.ended"]
    assert (len(opened), await fleet.ledger.audit.waiting("acme")) == (1, 2)


async def test_the_trail_says_as_which_of_the_guests_users_each_call_acts(api, fleet):
    box = (await api.json("POST", "/v1/sandboxes", json={"user": "usual"}))["id"]
    await fleet.ledger.jobs.cancel("acme", box)  # so that no call waits for a worker
    as_ada = {"path": "a", "user": "ada"}
    for method, route, fields in (
        ("POST", "exec", {"command": "id"}),
        ("POST", "processes", {"command": "id", "user": "ada"}),
        ("POST", "contexts", {"user": "ada"}),
        ("PUT", "files", as_ada),
        *(("GET", route, as_ada) for route in ("files", "list", "watch")),
        ("GET", "search", as_ada | {"pattern": "x"}),
        *(("POST", route, as_ada) for route in ("watchers", "remove", "mkdir")),
        ("POST", "move", as_ada | {"target": "b", "as_root": True}),
    ):
        request = {"json" if method == "POST" else "params": fields}
        await api.refusal(409, method, f"/v1/sandboxes/{box}/{route}", **request)
    events = map(json.loads, (await api.get("/v1/audit", params={"subject": box})).text.splitlines())
    found = [
        (each["event"].removeprefix("sandbox."), each.get("user"), each.get("as_root")) for each in events
    ]
    calls = "command", "context", "write", "read", "list", "watch", "search", "watch", "remove", "mkdir"
    assert found[0] == ("submitted", "usual", None)
    assert found[3:] == [
        ("command", None, None),
        *((each, "ada", None) for each in calls),
        ("move", "ada", True),
    ]
