import pytest

from sandfleet import HostError
from sandfleet.models.secrets import SecretSpec

POLICY = {
    "templates": ["base"],
    "programs": ["/usr/bin/*", "true"],
    "secrets": ["CI_*"],
    "destinations": ["*.a.test"],
    "registries": ["pypi"],
    "cpus": 2,
    "memory": "1G",
    "timeout": "1h",
    "lifetime": "2d",
}
FINE = {"template": "base", "command": ["true"]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"template": "code"}, "the template code@"),
        ({"command": "true"}, "so give a list"),
        ({"command": ["/usr/bin/../../tmp/x"]}, "the program"),
        ({"cpus": 3}, "`cpus` may be at most 2"),
        ({"memory": "2G"}, "`memory` may be at most 1G"),
        ({"timeout": "2h"}, "`timeout` may be at most 3600 s"),
        ({"secrets": ["PROD"]}, "the secret PROD"),
        ({"network": {"allow": ["*"]}}, "the destination *"),
        ({"network": {"allow": ["xa.test"]}}, "the destination xa.test"),
        ({"network": {"allow": ["x.a.test:22"]}}, "the destination x.a.test:22"),
        ({"network": {"packages": ["npm"]}}, "the registry npm"),
    ],
    ids=str,
)
async def test_what_a_policy_does_not_allow_is_refused_with_the_rule(connect, fields, cause):
    api = await connect("acme", policy=POLICY)
    await api.submit(**FINE, network={"allow": ["*.x.a.test:443"], "packages": ["pypi"]})
    assert cause in await api.refusal(403, "POST", "/v1/jobs", json={**FINE, **fields})


async def test_a_sandbox_cannot_outlive_or_run_what_the_policy_does_not_allow(connect):
    api = await connect("acme", policy=POLICY)
    box = "/v1/sandboxes/" + (await api.json("POST", "/v1/sandboxes", json={"template": "base"}))["id"]
    assert "at most" in await api.refusal(403, "POST", f"{box}/extend", json={"lifetime": "3d"})
    assert "program" in await api.refusal(403, "POST", f"{box}/exec", json={"command": ["sh"]})


async def test_a_misspelt_policy_is_refused_and_only_an_operator_sets_one(operator, connect):
    wrong = {"policy": {"template": []}}
    assert "did you mean 'templates'" in await operator.refusal(422, "PATCH", "/v1/tenants/a", json=wrong)
    admin = await connect("acme", ["admin"], policy=POLICY)
    await admin.refusal(403, "PATCH", "/v1/tenants/acme", json={"policy": {}})


async def test_a_held_job_runs_only_once_someone_else_approves(connect, worker):
    api = await connect(
        "acme", ["submit", "approve"], policy={"hold": [{"what": "job", "labels": {"a": "1"}}]}
    )
    approver, held = await connect("acme", ["approve"]), await api.submit(labels={"a": "1"})
    await worker.run(await api.submit())
    assert (await api.job(held))["state"] == "held"
    assert "someone else" in await api.refusal(403, "POST", f"/v1/jobs/{held}/approve")
    for _ in range(2):
        assert (await approver.json("POST", f"/v1/jobs/{held}/approve"))["state"] == "queued"
    assert "approved already" in await approver.refusal(409, "POST", f"/v1/jobs/{held}/reject")
    await worker.run(held)
    assert (await api.job(held))["state"] == "succeeded"


async def test_a_rejection_or_a_cancel_ends_held_work_and_frees_its_place_in_the_quota(connect):
    api = await connect("acme", max_queued=1, policy={"hold": [{"what": ["job", "sandbox"]}]})
    approver, job = await connect("acme", ["approve"]), await api.submit()
    await api.refusal(429, "POST", "/v1/jobs", json={"command": "true"})
    rejected = await approver.json("POST", f"/v1/jobs/{job}/reject", json={"note": "not today"})
    assert (rejected["state"], rejected["reason"].endswith(": not today")) == ("cancelled", True)
    assert (await api.json("POST", f"/v1/jobs/{await api.submit()}/cancel"))["state"] == "cancelled"
    box = await api.json("POST", "/v1/sandboxes", json={})
    assert box["state"] == "held"
    assert (await approver.json("POST", f"/v1/sandboxes/{box['id']}/reject"))["state"] == "destroyed"


@pytest.mark.parametrize(("verdict", "status"), [("approve", 200), ("reject", 403)])
async def test_held_artifacts_leave_only_after_an_approval(connect, worker, verdict, status):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "reason": "customer data"}]})
    approver, job = await connect("acme", ["approve"]), await api.submit(artifacts=["out"])
    await worker.run(job, artifacts={"out": b"data"})
    file = f"/v1/jobs/{job}/artifacts/out"
    assert (await api.job(job))["export"] == "held"
    assert "customer data" in await api.refusal(403, "GET", file)
    assert (await approver.get(file)).content == b"data"
    await approver.json("POST", f"/v1/jobs/{job}/{verdict}")
    assert (await api.get(file)).status_code == status


async def test_neither_a_frozen_vm_nor_a_sandbox_is_a_way_round_held_artifacts(connect, worker, fleet):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "labels": {"a": "1"}}]})
    assert (await api.json("POST", "/v1/sandboxes", json={"labels": {"a": "1"}}))["state"] == "held"
    parent = await api.submit(after="freeze", labels={"a": "1"})
    child = await api.job(await api.submit(**{"from": parent}, artifacts=["*"]))
    assert (child["state"], child["export"]) == ("held", "held")
    assert "not approved" in await api.refusal(403, "POST", "/v1/sandboxes", json={"from": parent})
    await fleet.ledger.approvals.decide_export("acme", parent, "rejected", "test", "", 60)
    assert "was rejected" in await api.refusal(
        403, "POST", "/v1/jobs", json={"command": "ls", "from": parent}
    )


async def test_a_second_approval_of_the_run_releases_no_artifacts(connect, worker):
    api = await connect("acme", policy={"hold": [{"what": ["job", "artifacts"]}]})
    approver, job = await connect("acme", ["approve"]), await api.submit(artifacts=["out"], files={"a": "b"})
    assert (await approver.json("GET", f"/v1/jobs/{job}/spec"))["files"] == {"a": "b"}
    await approver.json("POST", f"/v1/jobs/{job}/approve")
    await worker.run(job, artifacts={"out": b"data"})
    assert (await approver.json("POST", f"/v1/jobs/{job}/approve"))["export"] == "held"


@pytest.mark.parametrize("command", [["deploy"], ["/usr/bin/deploy"], "cd x && deploy"], ids=str)
async def test_a_hold_on_a_program_is_met_however_it_is_written(connect, command):
    api = await connect("acme", policy={"hold": [{"what": "job", "programs": ["deploy"]}]})
    jobs = [await api.job(await api.submit(command=each)) for each in (command, ["ls"])]
    assert [job["state"] for job in jobs] == ["held", "queued"]


async def test_a_child_keeps_its_parents_rates_and_answers_for_its_secrets(connect, fleet):
    api = await connect("acme", ["admin"])
    await api.json("PUT", "/v1/secrets/PROD", json={"value": "hunter2"})
    parent = await api.submit(after="freeze", secrets=["PROD"], disk_rate="1M", network_rate="2M")
    spec = await api.json("GET", f"/v1/jobs/{await api.submit(**{'from': parent}, network_rate='1M')}/spec")
    assert (spec["disk_rate"], spec["network_rate"]) == (1, 1)
    await connect("acme", policy={"secrets": []})
    assert "may still hold" in await api.refusal(
        403, "POST", "/v1/jobs", json={"command": "ls", "from": parent}
    )


async def test_no_answer_repeats_a_secrets_value_and_only_an_operator_names_a_minter(connect):
    admin = await connect("acme", ["admin"])
    stored = await admin.put("/v1/secrets/KEY", json={"value": "hunter2"})
    refused = await admin.put("/v1/secrets/KEY", json={"value": "hunter2\n.", "hosts": ["a.test"]})
    assert (stored.status_code, refused.status_code) == (200, 422)
    assert "hunter2" not in stored.text + refused.text + (await admin.get("/v1/secrets")).text
    await admin.refusal(403, "PUT", "/v1/secrets/KEY", json={"minter": "cloud"})


@pytest.mark.parametrize("edit", [(b"a.test", b"b.test"), (b"/a", b"/*"), (b'["GET /a"]', b"null")])
async def test_a_secret_cannot_be_sent_elsewhere_by_a_write_to_redis(cluster, fleet, api, edit):
    spec = SecretSpec(value="hunter2", hosts=["a.test"], requests=["GET /a"])
    await fleet.vault.put("acme", "KEY", spec, "test")
    with cluster.redis.client() as redis:
        redis.hset("sf:secrets:acme", "KEY", redis.hget("sf:secrets:acme", "KEY").replace(*edit, 1))
    [stored] = await fleet.vault.get("acme", ["KEY"])
    with pytest.raises(HostError, match="does not decrypt"):
        stored.value(await fleet.keys.load())


async def test_a_repeat_gives_the_same_job_even_if_a_new_one_would_be_refused(connect):
    api = await connect("acme")
    job = await api.submit(idempotency_key="once")
    await connect("acme", policy={"templates": []})
    assert await api.submit(idempotency_key="once") == job
    await api.refusal(403, "POST", "/v1/jobs", json={"command": "other", "idempotency_key": "once"})


async def test_a_build_meets_the_policy_and_no_stock_template_can_be_changed(connect):
    api = await connect(
        "acme", policy={"templates": ["app", "base"], "registries": ["pypi"], "memory": "512M"}
    )

    def build(name, text="FROM base\nRUN true", **fields):
        return ("POST", f"/v1/templates/{name}/builds"), {"json": {"recipe": {"dockerfile": text}, **fields}}

    to, request = build("app")
    job = await api.json(*to, **request)
    spec = await (await connect("acme", ["approve"])).json("GET", f"/v1/jobs/{job['id']}/spec")
    assert (spec["network"]["packages"], spec["memory"], spec["bases"]) == (["pypi"], 512, {"base": "base@1"})
    for (to, request), status, cause in [
        (build("other"), 403, "the template other"),
        (build("app", "FROM code"), 403, "the template code@2"),
        (build("app", network={"packages": ["npm"]}), 403, "the registry npm"),
        (build("base"), 403, "stock template"),
        (build("app", "FROM base\nEXPOSE x"), 422, "line 2, EXPOSE"),
    ]:
        assert cause in await api.refusal(status, *to, **request)
