"""Walks /openapi.json, so a new route fails here until it has a line in ROUTES."""

import hashlib
from types import SimpleNamespace
from typing import NamedTuple, get_args

import pytest

from sandfleet.models.fleet import Role
from tests.support.stand_in import eventually


class Case(NamedTuple):
    needs: str  # `member` is any role
    foreign: int  # the status for the admin of another tenant
    request: dict = {}  # noqa: RUF012
    own: int | None = None  # the status for its owner, where that is not a success


def on_a_vm(**request):
    """acme's sandbox is destroyed, which only acme may learn."""
    return Case("submit", 404, request, own=409)


DATA = b"acme's data"
BOX = "/v1/sandboxes/{sandbox_id}"
TEMPLATE = "/v1/templates/{template}"
OF_ACME = {"params": {"tenant": "acme"}}
ITEMS = {"json": {"items": [{"job": {"command": "true"}}]}}
OPEN = {("GET", "/healthz"), ("GET", "/readyz"), ("GET", "/metrics")}
ROUTES = {
    ("POST", "/v1/jobs"): Case("submit", 422),
    ("GET", "/v1/jobs"): Case("member", 200),
    ("POST", "/v1/jobs/wait"): Case("member", 404),
    ("POST", "/v1/jobs/cancel"): Case("submit", 200, {"json": {"labels": {"run": "7"}}}),
    ("GET", "/v1/jobs/{job_id}"): Case("member", 404, {"params": {"wait": 1}}),
    ("POST", "/v1/jobs/{job_id}/cancel"): Case("submit", 404),
    ("POST", "/v1/jobs/{job_id}/tether"): Case("submit", 404, {"params": {"grace": 1}}),
    ("GET", "/v1/jobs/{job_id}/logs"): Case("member", 404),
    ("GET", "/v1/jobs/{job_id}/artifacts/{path}"): Case("member", 404),
    ("POST", "/v1/jobs/{job_id}/links"): Case("submit", 404, {"json": {"path": "out"}}),
    ("POST", "/v1/prune"): Case("admin", 200, {"json": {"older_than": "1d"}}),
    ("POST", "/v1/jobs/check"): Case("submit", 200, ITEMS),
    ("POST", "/v1/batches"): Case("submit", 201, {"json": {"name": "nightly"}}),
    ("GET", "/v1/batches"): Case("member", 200),
    ("GET", "/v1/batches/{batch_id}"): Case("member", 404),
    ("GET", "/v1/batches/{batch_id}/scores"): Case("member", 404),
    ("POST", "/v1/batches/{batch_id}/jobs"): Case("submit", 404, ITEMS),
    ("POST", "/v1/batches/{batch_id}/cancel"): Case("submit", 404),
    ("GET", "/v1/usage"): Case("member", 404, OF_ACME),
    ("GET", "/v1/limits"): Case("member", 200),
    ("GET", "/v1/uploads/{sha256}"): Case("submit", 404),
    ("PUT", "/v1/uploads/{sha256}"): Case("submit", 200, {"content": DATA}),
    ("POST", "/v1/uploads"): Case("submit", 200, {"content": b"streamed"}),
    ("PUT", "/v1/drafts/{draft}"): Case("submit", 204, {"json": {"content": {}}}),
    ("GET", "/v1/drafts/{draft}"): Case("submit", 200),
    ("POST", "/v1/sandboxes"): Case("submit", 404),
    ("GET", "/v1/sandboxes"): Case("member", 200),
    ("GET", BOX): Case("member", 404),
    ("GET", f"{BOX}/metrics"): Case("member", 404),
    ("DELETE", BOX): Case("submit", 404),
    ("POST", f"{BOX}/extend"): on_a_vm(json={"lifetime": 1}),
    ("POST", f"{BOX}/network"): on_a_vm(json={}),
    **{
        ("POST", f"{BOX}/{action}"): on_a_vm()
        for action in ("resume", "reset", "freeze", "pause", "snapshot", "fork")
    },
    ("POST", f"{BOX}/exec"): on_a_vm(json={"command": "true"}),
    ("POST", f"{BOX}/processes"): on_a_vm(json={"command": "true"}),
    ("GET", f"{BOX}/processes"): on_a_vm(),
    ("GET", f"{BOX}/processes/{{process_id}}"): on_a_vm(),
    ("GET", f"{BOX}/processes/{{process_id}}/output"): on_a_vm(),
    ("POST", f"{BOX}/processes/{{process_id}}/input"): on_a_vm(params={"offset": 0}),
    ("POST", f"{BOX}/processes/{{process_id}}/kill"): on_a_vm(),
    ("POST", f"{BOX}/processes/{{process_id}}/signal"): on_a_vm(json={"number": 2}),
    ("POST", f"{BOX}/processes/{{process_id}}/resize"): on_a_vm(json={}),
    ("POST", f"{BOX}/cells"): on_a_vm(json={"code": "1"}),
    ("GET", f"{BOX}/cells/{{cell_id}}/output"): on_a_vm(),
    ("POST", f"{BOX}/cells/{{cell_id}}/interrupt"): on_a_vm(),
    ("POST", f"{BOX}/contexts"): on_a_vm(json={}),
    ("GET", f"{BOX}/contexts"): on_a_vm(),
    ("POST", f"{BOX}/contexts/{{context_id}}/restart"): on_a_vm(),
    ("DELETE", f"{BOX}/contexts/{{context_id}}"): on_a_vm(),
    ("GET", f"{BOX}/stat"): on_a_vm(params={"path": "a"}),
    ("GET", f"{BOX}/files"): on_a_vm(params={"path": "a"}),
    ("PUT", f"{BOX}/files"): on_a_vm(params={"path": "a"}, content=DATA),
    **{("GET", f"{BOX}/{action}"): on_a_vm(params={"path": "a"}) for action in ("entry", "list", "watch")},
    ("POST", f"{BOX}/watchers"): on_a_vm(json={"path": "a"}),
    ("POST", f"{BOX}/watchers/{{watcher_id}}/take"): on_a_vm(),
    ("DELETE", f"{BOX}/watchers/{{watcher_id}}"): on_a_vm(),
    ("GET", f"{BOX}/user"): on_a_vm(),
    ("GET", f"{BOX}/search"): on_a_vm(params={"path": "a", "pattern": "b"}),
    **{("POST", f"{BOX}/{action}"): on_a_vm(json={"path": "a"}) for action in ("mkdir", "remove")},
    ("POST", f"{BOX}/move"): on_a_vm(json={"path": "a", "target": "b"}),
    ("POST", f"{BOX}/connections"): on_a_vm(json={"port": 80}),
    ("GET", f"{BOX}/connections/{{connection_id}}/output"): on_a_vm(),
    ("POST", f"{BOX}/connections/{{connection_id}}/input"): on_a_vm(params={"offset": 0}),
    ("DELETE", f"{BOX}/connections/{{connection_id}}"): on_a_vm(),
    ("POST", f"{BOX}/previews"): on_a_vm(json={"port": 80}),
    ("GET", f"{BOX}/previews"): Case("submit", 404),
    ("DELETE", f"{BOX}/previews"): Case("submit", 404),
    ("DELETE", f"{BOX}/previews/{{preview_id}}"): Case("submit", 404),
    ("GET", "/v1/volumes"): Case("member", 200),
    ("GET", "/v1/volumes/{name}"): Case("member", 404),
    ("DELETE", "/v1/volumes/{name}"): Case("submit", 404),
    ("GET", "/v1/snapshots"): Case("member", 200),
    ("GET", "/v1/snapshots/{snapshot_id}"): Case("member", 404),
    ("DELETE", "/v1/snapshots/{snapshot_id}"): Case("submit", 404),
    **{
        ("POST", f"{work}/{verdict}"): Case("approve", 404, own=409)
        for work in ("/v1/jobs/{job_id}", BOX)
        for verdict in ("approve", "reject")
    },
    **{("GET", f"{work}/spec"): Case("approve", 404) for work in ("/v1/jobs/{job_id}", BOX)},
    **{("GET", f"{work}/uploads/{{sha256}}"): Case("approve", 404) for work in ("/v1/jobs/{job_id}", BOX)},
    ("PUT", "/v1/secrets/{secret}"): Case("admin", 404, {**OF_ACME, "json": {"value": "acme's secret"}}),
    ("GET", "/v1/secrets"): Case("member", 404, OF_ACME),
    ("DELETE", "/v1/secrets/{secret}"): Case("admin", 404, OF_ACME),
    ("GET", "/v1/audit"): Case("approve", 404, OF_ACME),
    ("GET", "/v1/audit/head"): Case("approve", 404, OF_ACME),
    ("GET", "/v1/templates"): Case("member", 200),
    ("GET", TEMPLATE): Case("member", 404),
    ("GET", f"{TEMPLATE}/versions"): Case("member", 404),
    ("POST", f"{TEMPLATE}/builds"): Case(
        "templates", 422, {"json": {"recipe": {"dockerfile": "FROM acme-app"}}}
    ),
    ("POST", f"{TEMPLATE}/rollback"): Case("templates", 404, {"json": {"version": 1}}),
    ("PUT", f"{TEMPLATE}/tags/{{tag}}"): Case("templates", 404),
    ("GET", f"{TEMPLATE}/tags"): Case("member", 404),
    ("DELETE", f"{TEMPLATE}/tags/{{tag}}"): Case("templates", 404),
    ("PUT", f"{TEMPLATE}/warm"): Case("admin", 404, {"json": {"count": 1}}),
    ("PUT", "/v1/aliases"): Case("templates", 404, {"json": {"image": "acme/app", "template": "acme-app"}}),
    ("GET", "/v1/aliases"): Case("member", 200),
    ("DELETE", "/v1/aliases"): Case("templates", 404, {"params": {"image": "acme/app"}}),
    ("DELETE", TEMPLATE): Case("templates", 404),
    ("GET", "/v1/history"): Case("member", 200),
    ("GET", "/v1/whoami"): Case("member", 200),
    ("GET", "/v1/status"): Case("member", 200),
    ("GET", "/v1/workers"): Case("operator", 403),
    ("POST", "/v1/workers/{name}/drain"): Case("operator", 403),
    ("DELETE", "/v1/workers/{name}/drain"): Case("operator", 403),
    ("GET", "/v1/e2b"): Case("member", 200),
    ("PUT", "/v1/e2b"): Case("operator", 403, {"json": {"enabled": True}}, own=409),
    ("GET", "/v1/tenants"): Case("member", 200),
    ("GET", "/v1/tenants/{name}"): Case("member", 404),
    ("PATCH", "/v1/tenants/{name}"): Case("operator", 403, {"json": {"weight": 2}}),
    ("GET", "/v1/tenants/{name}/webhook-secret"): Case("admin", 404),
    ("POST", "/v1/tokens"): Case("admin", 404, {"json": {"tenant": "acme"}}),
    ("GET", "/v1/tokens"): Case("admin", 404, {"params": {"tenant": "acme"}}),
    ("DELETE", "/v1/tokens/{token_id}"): Case("admin", 404),
    ("DELETE", "/v1/jobs/{job_id}"): Case("submit", 404),
}

# Each of these needs less for some requests: those about the caller's own template, token or job.
DESCRIBED_AS = {
    ("GET", "/v1/audit"): "member",
    ("POST", f"{TEMPLATE}/builds"): "submit",
    ("POST", f"{TEMPLATE}/rollback"): "submit",
    ("PUT", f"{TEMPLATE}/tags/{{tag}}"): "submit",
    ("DELETE", f"{TEMPLATE}/tags/{{tag}}"): "submit",
    ("DELETE", TEMPLATE): "submit",
    ("POST", "/v1/tokens"): "submit",
    ("DELETE", "/v1/tokens/{token_id}"): "submit",
}
# What a token for one sandbox reaches: these, and all beneath these paths of that sandbox.
OF_ITS_SANDBOX = {("GET", BOX), ("GET", "/v1/whoami"), ("GET", "/v1/limits")}
INSIDE = ("resume", "freeze", "exec", "processes", "stat", "files", "connections")
INSIDE += (
    "entry",
    "list",
    "mkdir",
    "move",
    "remove",
    "search",
    "watch",
    "watchers",
    "user",
    "cells",
    "contexts",
)


@pytest.fixture
async def acme(api, connect, worker, fleet):
    """A request for every route, about objects that the tenant `acme` has."""
    inputs = [{"source": await api.upload(DATA), "path": "in"}]
    job = await api.submit(inputs=inputs)
    attempt, snapshot = await worker.claim(job), fleet.ledger.snapshots.new_id()
    await fleet.ledger.snapshots.publish(job, attempt.claim.token, snapshot, "0" * 64, [])
    await attempt.write(DATA)
    await attempt.end(artifacts={"out": DATA})
    await worker.build(api, "acme-app")
    await (await connect("acme", ["templates"])).json(
        "PUT", "/v1/aliases", json={"image": "acme/app", "template": "base"}
    )
    box = {"volumes": [{"name": "acme", "path": "v"}], "inputs": inputs}
    sandbox = (await api.json("POST", "/v1/sandboxes", json=box))["id"]
    await api.json("DELETE", f"/v1/sandboxes/{sandbox}")
    names = {"job_id": job, "path": "out", "sha256": hashlib.sha256(DATA).hexdigest()}
    names["token_id"] = (await connect("acme")).token.id
    names |= {
        "batch_id": (await api.json("POST", "/v1/batches", json={"name": "acme's"}))["id"],
        "sandbox_id": sandbox,
        "snapshot_id": snapshot,
        "secret": "KEY",
        "template": "acme-app",
        "tag": "stable",
        "draft": "plan",
        "cell_id": "a" * 16,
        "context_id": "python",
        "process_id": "a" * 16,
        "connection_id": "a" * 16,
        "watcher_id": "a" * 16,
        "preview_id": "prv_" + "a" * 32,
    }
    bodies = {"/v1/jobs": {"command": "true", "inputs": inputs}, "/v1/jobs/wait": {"ids": [job]}}
    bodies["/v1/sandboxes"] = {"from": snapshot}
    calls = []
    for (method, route), case in ROUTES.items():
        path = route.format(**names, name=worker.name if "workers" in route else "acme")
        request = {"json": bodies[route]} if method == "POST" and route in bodies else case.request
        calls.append(
            SimpleNamespace(case=case, route=(method, route), to=(method, path), request=request, **names)
        )
    return calls


async def test_every_route_has_a_case_and_is_described_as_needing_a_token(api):
    paths = (await api.json("GET", "/openapi.json"))["paths"]
    described = {(method.upper(), path): paths[path][method] for path in paths for method in paths[path]}
    assert described.keys() == ROUTES.keys() | OPEN
    assert {route for route, operation in described.items() if not operation["security"]} == OPEN
    for route, case in ROUTES.items():
        needs = DESCRIBED_AS.get(route, case.needs)
        assert described[route]["security"] == [{"token": [] if needs == "member" else [needs]}], route


async def test_the_open_routes_need_no_token_and_name_no_tenant(api, acme):
    del api.headers["authorization"]
    for method, path in OPEN:
        response = await api.request(method, path)
        assert (response.status_code, "acme" in response.text) == (200, False)


@pytest.mark.parametrize("fault", ["missing", "malformed", "wrong", "expired", "revoked"])
async def test_no_route_answers_without_a_valid_token(acme, connect, operator, fleet, fault):
    caller = await connect("default", ["admin"], expires="1ms" if fault == "expired" else "1h")
    if fault == "missing":
        del caller.headers["authorization"]
    elif fault == "malformed":
        caller.headers["authorization"] = "Bearer hunter2"
    elif fault == "wrong":
        caller.headers["authorization"] = f"Bearer sf_{caller.token.id}_{'0' * 64}"
    elif fault == "revoked":
        await caller.json("GET", "/v1/status")
        await operator.json("DELETE", f"/v1/tokens/{caller.token.id}")
    else:

        async def expired():
            return await fleet.ledger.tokens.get(caller.token.id) is None

        await eventually(expired)
    for call in acme:
        assert "token" in await caller.refusal(401, *call.to, **call.request)
    assert (await caller.get("/v1/status")).headers["www-authenticate"] == "Bearer"


async def try_all(caller, calls, reaches):
    for call in calls:
        if reaches(call):
            response = await caller.request(*call.to, **call.request)
            assert response.status_code == call.case.own if call.case.own else response.is_success, call.to
        else:
            assert "this needs" in await caller.refusal(403, *call.to, **call.request)


REACHES = {
    "read": {"member"},
    "approve": {"member", "approve"},
    "submit": {"member", "submit"},
    "templates": {"member", "submit", "templates"},
    "admin": {"member", "submit", "templates", "approve", "admin"},
}


@pytest.mark.parametrize("role", get_args(Role))
async def test_a_role_reaches_its_routes_and_no_others(acme, connect, role):
    await try_all(await connect("acme", [role]), acme, lambda call: call.case.needs in REACHES[role])


@pytest.mark.parametrize(("role", "is_its_own"), [("read", True), ("submit", True), ("submit", False)])
async def test_a_token_for_one_sandbox_works_only_inside_that(acme, api, role, is_its_own):
    def reaches(call):
        inside = call.route[1].removeprefix(f"{BOX}/").partition("/")[0] in INSIDE
        of_its_own = is_its_own or not call.route[1].startswith(BOX)
        return (inside or call.route in OF_ITS_SANDBOX) and of_its_own and call.case.needs in REACHES[role]

    sandbox = acme[0].sandbox_id if is_its_own else (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    made = await api.json("POST", "/v1/tokens", json={"roles": [role], "sandbox": sandbox})
    api.headers["authorization"] = f"Bearer {made['token']}"
    await try_all(api, acme, reaches)


async def test_only_an_admin_of_the_default_tenant_runs_the_fleet(acme, connect, operator):
    member = await connect("default", ["submit", "approve"])
    for call in (call for call in acme if call.case.needs == "operator"):
        await member.refusal(403, *call.to, **call.request)
        response = await operator.request(*call.to, **call.request)
        assert response.status_code == call.case.own if call.case.own else response.is_success, call.to


async def test_another_tenants_admin_sees_and_reaches_nothing(acme, connect):
    rival = await connect("rival", ["admin"])
    for call in acme:
        response = await rival.request(*call.to, **call.request)
        assert response.status_code == call.case.foreign, call.to
        assert not response.is_success or "acme" not in response.text, call.to


async def test_nobody_else_can_cancel_a_job_not_even_the_operator(api, connect, operator):
    job = await api.submit()
    for other in (await connect("rival", ["admin"]), operator):
        await other.refusal(404, "POST", f"/v1/jobs/{job}/cancel")
    assert (await api.job(job))["state"] == "queued"


async def test_a_token_is_shown_once_and_stored_as_a_hash(cluster, operator):
    made = await operator.json("POST", "/v1/tokens", json={"note": "ci", "expires": "1d"})
    listed = await operator.get("/v1/tokens")
    with cluster.redis.client() as redis:
        stored = redis.get(f"sf:token:{made['id']}").decode()
    assert made["id"] in listed.text
    assert made["token"][-64:] not in listed.text + stored
