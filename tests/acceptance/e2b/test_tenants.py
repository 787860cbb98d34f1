"""One tenant's key reaches nothing of another's. It walks the front's routes, so it covers a new one too."""

import re

import httpx
import pytest
from e2b import Sandbox, SandboxException

from sandfleet_scheduler.e2b import app
from tests.support.e2b import BUSYBOX
from tests.support.processes import scaled

# With these, a request gets past the checks of its form.
BODIES = {
    "/sandboxes/{sandbox_id}/timeout": {"timeout": 1},
}


def routes(routers):
    return sorted(
        (method, route.path) for router in routers for route in router.routes for method in route.methods
    )


@pytest.fixture(scope="module")
def acme(front):
    key = front.add_tenant("acme")
    with Sandbox.create(**BUSYBOX, api_key=key, timeout=3600, metadata={"secret": "acme's"}) as box:
        yield box, box.create_snapshot("acme-saved")


@pytest.fixture(scope="module")
def http(front):
    with httpx.Client(base_url=front.servers[0].url, timeout=scaled(60), trust_env=False) as client:
        yield client


def test_no_control_route_shows_or_changes_what_another_tenant_has(front, acme, http):
    (box, snapshot), before = acme, acme[0].get_info()
    operator = {"x-api-key": front.token}
    for method, path in routes(app.CONTROL):
        for other in ("acme-saved", snapshot.snapshot_id):
            target = re.sub(r"{[^}]+}", other, path.replace("{sandbox_id}", box.sandbox_id))
            query = {"sandboxID": box.sandbox_id, "sandbox_ids": box.sandbox_id} if method == "GET" else {}
            body = None if method == "GET" else BODIES.get(path, {})
            assert http.request(method, target, params=query, json=body).status_code == 401, (method, path)
            answer = http.request(method, target, params=query, json=body, headers=operator)
            if "{sandbox_id}" in path:
                assert answer.status_code == 404, (method, path, answer.text)
            elif answer.is_success:
                assert method == "GET", (method, path)
                assert not re.search(f"acme|{box.sandbox_id}", answer.text), (method, path)
    for reference in ("acme-saved", snapshot.snapshot_id):
        with pytest.raises(SandboxException, match="404"):
            Sandbox.create(reference)
    assert (box.get_info(), box.list_snapshots().next_items()) == (before, [snapshot])


def test_no_route_inside_a_sandbox_takes_anything_but_its_own_access_token(front, acme, create, http):
    box, own = acme[0], create()
    for method, path in routes(app.INSIDE):
        for token in ("", own._envd_access_token, box.traffic_access_token, front.token):
            headers = {"e2b-sandbox-id": box.sandbox_id, "x-access-token": token, "x-api-key": front.token}
            answer = http.request(method, re.sub(r"{[^}]+}", "x", path), headers=headers)
            assert answer.status_code == 401, (method, path)


def test_an_access_token_has_the_roles_of_its_key_and_ends_with_it(front, acme, http):
    box = acme[0]
    with front.client() as fleet:
        reader, submitter = (fleet.create_token(tenant="acme", roles=[role]) for role in ("read", "submit"))

        def listing_with(key):
            found = http.get(f"/sandboxes/{box.sandbox_id}", headers={"x-api-key": key.token}).json()
            headers = {"e2b-sandbox-id": box.sandbox_id, "x-access-token": found["envdAccessToken"]}
            return lambda: http.post("/process.Process/List", json={}, headers=headers).status_code

        as_reader, as_submitter = listing_with(reader), listing_with(submitter)
        assert (as_reader(), as_submitter()) == (403, 200)
        fleet.revoke_token(submitter.id)
        assert as_submitter() == 401


def test_a_policy_narrows_the_default_network_and_refuses_an_explicit_rule(front):
    key = front.add_tenant(
        "strict", policy={"destinations": ["a.test"], "registries": ["npm"], "lifetime": 900}
    )
    with pytest.raises(SandboxException, match=r"403.*b\.test"):
        Sandbox.create(**BUSYBOX, api_key=key, network={"allow_out": ["b.test"]})
    with Sandbox.create(**BUSYBOX, api_key=key), front.client(token=key) as fleet:
        assert [each.network.packages for each in fleet.sandboxes()] == [["npm"]]
