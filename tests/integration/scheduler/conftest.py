"""One real server on a real Redis. Each test starts with an empty ledger and an empty store."""

import hashlib
import os
import ssl
from contextlib import AsyncExitStack

import httpx
import pytest

from sandfleet.models.fleet import TenantRules, TokenRequest
from tests.support.cluster import Cluster
from tests.support.processes import scaled
from tests.support.puppet import puppet_of
from tests.support.stand_in import StandIn, fleet_of


class Api(httpx.AsyncClient):
    async def json(self, method, path, **request):
        response = await self.request(method, path, **request)
        assert response.is_success, response.text
        return response.json()

    async def submit(self, **fields):
        return (await self.json("POST", "/v1/jobs", json={"command": "true", **fields}))["id"]

    async def job(self, job_id):
        return await self.json("GET", f"/v1/jobs/{job_id}")

    async def upload(self, data):
        path = f"/v1/uploads/{hashlib.sha256(data).hexdigest()}"
        return (await self.json("PUT", path, content=data))["source"]

    async def refusal(self, status, method, path, **request):
        """The detail of the problem document that must be the answer."""
        response = await self.request(method, path, **request)
        assert response.status_code == status, f"{method} {path}: {response.text}"
        assert response.headers["content-type"] == "application/problem+json"
        problem = response.json()
        assert problem.keys() - {"subcode"} == {"type", "title", "status", "detail", "code", "retryable"}
        assert (problem["status"], problem["retryable"]) == (status, "retry-after" in response.headers)
        return problem["detail"]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(
        tmp_path_factory.mktemp("api"), claim_within="1h", max_upload="2M", retention_every="1h"
    ) as cluster:
        # Without AWS credentials the server sends nothing to the buckets that jobs name.
        cluster.env |= dict.fromkeys(
            ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull
        )
        cluster.add_server()
        yield cluster


@pytest.fixture
async def fleet(cluster):
    with cluster.redis.client() as redis:
        redis.flushall()
    async with fleet_of(cluster) as fleet:
        async for found in fleet.store.list():
            await fleet.store.delete(found.key)
        yield fleet


@pytest.fixture
async def connect(cluster, fleet):
    """Make an HTTP client with a new token. The keywords are the rules of its tenant."""
    async with AsyncExitStack() as stack:

        async def connect(tenant, roles=("submit",), *, expires="1h", **rules):
            await fleet.ledger.tenants.put(tenant, TenantRules(**rules), replace=bool(rules))
            token = await fleet.ledger.tokens.create(tenant, TokenRequest(roles=roles, expires=expires))
            api = Api(
                base_url=cluster.servers[0].url,
                headers={"authorization": f"Bearer {token.token}"},
                verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                timeout=scaled(60),
                trust_env=False,
            )
            api.token = token
            return await stack.enter_async_context(api)

        yield connect


@pytest.fixture
async def api(connect):
    return await connect("acme")


@pytest.fixture
async def operator(connect):
    return await connect("default", ["admin"])


@pytest.fixture
async def worker(fleet):
    return await StandIn(fleet).join()


@pytest.fixture
async def puppet(worker):
    async with puppet_of(worker) as puppet:
        yield puppet
