"""The SDK's calls for templates, tenants, tokens, workers and the rest. Each test runs with both clients."""

import asyncio
import io
import json
import tarfile

import pytest

from sandfleet import (
    AsyncClient,
    BatchEntry,
    Client,
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    Unauthorized,
    WaitTimeout,
)
from sandfleet.models.audit import verify
from sandfleet.models.batches import job_json
from sandfleet.transfer import packing
from sandfleet_store.ledger.leases.attempts import Outcome
from tests.integration.scheduler.with_clients.test_sdk import call, rest, step
from tests.support.oci import Layout, Registry, needs_image_tools
from tests.support.stand_in import eventually


@pytest.fixture(params=[Client, AsyncClient])
async def client_with(request, cluster):
    clients = []

    def client_with(token):
        clients.append(cluster.client(token=token.token, kind=request.param))
        return clients[-1]

    yield client_with
    for client in clients:
        await call(client.close)


@pytest.fixture
async def sdk(client_with, connect):
    """It may read the specs of its jobs, as an approver does."""
    return client_with((await connect("acme", ["submit", "approve"])).token)


@pytest.fixture
def admin(client_with, operator):
    return client_with(operator.token)


@pytest.fixture
def uploaded(monkeypatch):
    """The bytes of each upload, by the `source` that names it."""
    found, pack = {}, packing.pack

    def recording(*arguments):
        packed = pack(*arguments)
        packed.file.seek(0)
        found[f"upload:{packed.sha256}"] = packed.file.read()
        return packed

    monkeypatch.setattr(packing, "pack", recording)
    return found


def names_in(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return archive.getnames()


async def test_a_dockerfile_is_queued_with_its_context_and_options(sdk, worker, tmp_path, uploaded):
    (tmp_path / "Dockerfile").write_text(text := "FROM base\nARG WORD\nCOPY . /app\n")
    (tmp_path / ".dockerignore").write_text("*\n!kept\n")
    for name in ("kept", "ignored"):
        (tmp_path / name).touch()
    ready = []
    options = {"args": {"WORD": "a"}, "start": ["serve"], "memory": "2G", "cache": False, "cpus": None}
    job = await call(
        sdk.build_template,
        "app",
        context=tmp_path,
        on_uploaded=lambda: ready.append(len(uploaded)),
        **options,
    )
    spec = await call(sdk.spec, job.id)
    recipe = spec["recipe"]
    assert (recipe["dockerfile"], recipe["args"], recipe["start"]) == (text, {"WORD": "a"}, ["serve"])
    assert (spec["memory"], spec["cache"], list(spec["bases"]), ready) == (2048, False, ["base"], [1])
    assert names_in(uploaded[recipe["context"]["source"]]) == ["kept"]


async def test_a_base_and_commands_need_no_upload(sdk, worker, uploaded):
    job = await call(sdk.build_template, "app", base="base", run="echo hi", network="none")
    spec = await call(sdk.spec, job.id)
    assert spec["recipe"]["dockerfile"] == 'FROM base\nRUN ["/bin/sh", "-c", "echo hi"]\n'
    assert (spec["network"], uploaded) == ({"allow": [], "packages": []}, {})


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("App", {}, "not a template's name"),
        ("app", {"base": "base"}, "either a Dockerfile"),
        ("app", {"memroy": "1G"}, "did you mean 'memory'"),
        ("app", {"memory": "much"}, "not a size"),
        ("app", {"target": "test"}, "Dockerfile: the Dockerfile has no stage 'test'"),
    ],
)
async def test_a_wrong_build_is_refused_before_any_upload(sdk, tmp_path, uploaded, name, options, says):
    (tmp_path / "Dockerfile").write_text("FROM base\nCOPY . /\n")
    with pytest.raises(InvalidRequest, match=says):
        await call(sdk.build_template, name, dockerfile=tmp_path / "Dockerfile", **options)
    assert (uploaded, await rest(sdk.jobs())) == ({}, [])


async def test_an_archive_is_imported_as_it_is(sdk, worker, tmp_path, uploaded):
    (archive := tmp_path / "image.tar").write_bytes(b"the worker reads this")
    job = await call(sdk.import_template, "app", archive, image="v1", systemd=True)
    recipe = (await call(sdk.spec, job.id))["recipe"]
    [(label, image)] = recipe["images"].items()
    assert (recipe["dockerfile"], recipe["systemd"], image["image"]) == (f"FROM {label}\n", True, "v1")
    assert uploaded[image["source"]] == archive.read_bytes()


@needs_image_tools
async def test_an_image_in_from_is_pulled_by_the_client(sdk, worker, tmp_path, uploaded):
    layout, lines = Layout(tmp_path / "layout"), []
    with Registry(tmp_path / "registry") as registry:
        reference = registry.push(layout, "app:1")
        (tmp_path / "Dockerfile").write_text(f"FROM {reference}\n")
        job = await call(sdk.build_template, "app", context=tmp_path, on_progress=lines.append)
    image = (await call(sdk.spec, job.id))["recipe"]["images"][reference]
    assert f"blobs/{layout.descriptor['digest'].replace(':', '/')}" in names_in(uploaded[image["source"]])
    assert (lines[0], lines[-1]) == (f"Pulling {reference}", f"Uploading {reference}")


async def test_versions_are_listed_rolled_back_kept_warm_and_removed(admin, operator, worker):
    for _ in range(2):
        await worker.build(operator, "app")
    current = {each.name: each.version for each in await call(admin.templates)}
    assert (current["app"], "base" in current) == (2, True)
    assert [each.version for each in await call(admin.template_versions, "app")] == [2, 1]
    assert (await call(admin.rollback_template, "app")).version == 1
    with pytest.raises(Conflict, match="no version before 1"):
        await call(admin.rollback_template, "app")
    assert (await call(admin.warm_template, "app", 3, memory="1G")).memory == 1024
    assert [(await call(admin.template, ref)).warm for ref in ("app", "app@2")] == [3, 0]
    assert [each.version for each in await call(admin.remove_template, "app@2")] == [2]
    await call(admin.remove_template, "app")
    with pytest.raises(NotFound):
        await call(admin.template, "app")


async def test_a_tenants_rules_change_only_where_given(admin, sdk):
    await call(admin.set_tenant, "evals", weight=2, max_cpus=8, max_memory="8G", policy={"timeout": "1m"})
    changed = await call(admin.set_tenant, "evals", max_cpus=None)
    assert (changed.weight, changed.max_cpus, changed.max_memory, changed.policy) == (
        2,
        None,
        8192,
        {"timeout": 60},
    )
    assert await call(admin.tenant, "evals") == changed
    assert {each.name for each in await call(admin.tenants)} == {"acme", "default", "evals"}
    assert (await call(admin.webhook_secret, "evals")).startswith("whsec_")
    with pytest.raises(Forbidden):
        await call(sdk.set_tenant, "acme", weight=9)
    with pytest.raises(InvalidRequest, match="is not a name"):
        await call(admin.tenant, "../tokens")


async def test_a_token_works_until_it_is_revoked(admin, api, client_with):
    new = await call(admin.create_token, tenant="acme", roles=["approve"], expires="1h", note="nightly")
    listed = {each.id: (each.roles, each.note) for each in await call(admin.tokens, tenant="acme")}
    assert listed[new.id] == (["approve"], "nightly")
    client = client_with(new)
    assert (await call(client.status)).tenant == "acme"
    with pytest.raises(InvalidRequest, match="not the token") as refusal:
        await call(admin.revoke_token, new.token)
    assert new.token not in str(refusal.value)
    assert (await call(admin.revoke_token, new.id)).id == new.id
    with pytest.raises(Unauthorized):
        await call(client.ping)


async def test_a_drain_that_waits_returns_once_the_last_job_has_ended(admin, api, worker):
    attempt = await worker.claim(await api.submit())
    draining = asyncio.create_task(call(admin.drain, worker.name, wait=True))

    async def shown():
        return [each for each in await call(admin.workers) if each.state == "draining"]

    [busy] = await eventually(shown)
    assert (busy.used.slots, draining.done()) == (1, False)
    await attempt.end()
    assert (await draining).used.slots == 0
    assert (await call(admin.undrain, worker.name)).state == "ready"


async def test_an_operator_manages_the_secrets_and_audit_trail_of_another_tenant(admin, sdk):
    await call(admin.set_secret, "KEY", minter="cloud", tenant="acme")
    assert [(each.name, each.minter) for each in await call(sdk.secrets)] == [("KEY", "cloud")]
    assert await call(admin.secrets) == []
    await call(admin.remove_secret, "KEY", tenant="acme")
    assert await call(admin.secrets, tenant="acme") == []
    lines = await rest(admin.audit_lines(tenant="acme"))
    assert await rest(admin.audit(tenant="acme")) == [json.loads(line) for line in lines]
    head = await call(admin.verify_audit, tenant="acme")
    assert (head, head.seq) == (verify(lines), 2)


async def test_a_prepared_job_runs_only_once_it_is_enqueued(sdk, worker):
    spec = await call(sdk.prepare, {"command": "cat", "stdin": b"\xff", "retries": 1})
    assert (len(spec.uploads), await rest(sdk.jobs())) == (1, [])
    job = await call(sdk.enqueue, spec)
    await worker.run(job.id, b"first", outcome=Outcome("failed", exit_code=1))
    with pytest.raises(WaitTimeout):
        await call(job.wait_status, 0)
    await worker.run(job.id, b"second")
    await call(job.tether, 60)
    assert (await call(job.wait_status)).stdout == "second"
    chunks = await rest(job.logs(follow=True, all_attempts=True))
    assert [(chunk.attempt, chunk.data) for chunk in chunks] == [(1, b"first"), (2, b"second")]
    with pytest.raises(InvalidRequest, match="needs `follow`"):
        await step(job.logs(all_attempts=True))


async def test_a_batch_is_checked_filled_awaited_and_cancelled(sdk, worker):
    good, bad = [
        job_json(await call(sdk.prepare, {"command": "true", "template": name})) for name in ("base", "no")
    ]
    entries = [BatchEntry(0, good, 0), BatchEntry(1, good, 1), BatchEntry(2, bad, 0)]
    assert (await call(sdk.check_jobs, entries[:2]), (await call(sdk.check_jobs, entries)).index) == (None, 2)
    batch = await call(sdk.open_batch, name="nightly", concurrency=5)
    receipt = await call(sdk.add_to_batch, batch.id, entries)
    assert (len(receipt.ids), receipt.refusal.index) == (2, 2)
    assert await call(sdk.wait_any, receipt.ids, 0) == {}
    await worker.run(receipt.ids[0])
    assert list(await call(sdk.wait_any, receipt.ids, 3600)) == receipt.ids[:1]
    assert (await call(sdk.batch, batch.id)).counts["succeeded"] == 1
    assert (await call(sdk.cancel_batch, batch.id, patience=5)).reason


async def test_only_a_checked_handle_asks_whether_its_sandbox_exists(sdk):
    with pytest.raises(NotFound):
        await call(sdk.get_sandbox, missing := "sbx_" + "0" * 25)
    assert (await call(sdk.get_sandbox, missing, check=False)).id == missing


async def test_a_raw_request_carries_the_token_and_keeps_an_errors_status(sdk):
    response = await call(sdk.send_request, "GET", "/v1/tenants/default")
    body = await (response.aread() if isinstance(sdk, AsyncClient) else call(response.read))
    assert (response.status_code, json.loads(body)["code"]) == (404, "not_found")
