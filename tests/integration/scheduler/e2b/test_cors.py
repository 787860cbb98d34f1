"""Pages of other origins may call a sandbox with its token, and nothing else."""

import pytest

from sandfleet_scheduler.e2b.access import Access
from sandfleet_scheduler.e2b.ids import public_id

pytestmark = pytest.mark.full  # it starts a server of its own

PAGE = {"origin": "https://app.test"}
NAMES = "connect-protocol-version,content-type,e2b-sandbox-id,x-access-token"
PREFLIGHT = PAGE | {"access-control-request-method": "POST", "access-control-request-headers": NAMES}
START = "/process.Process/Start"


@pytest.fixture
def page(e2b):
    del e2b.headers["authorization"], e2b.headers["x-api-key"]
    return e2b


def cors(response):
    named = ((name.removeprefix("access-control-"), name) for name in response.headers)
    return {short: response.headers[name] for short, name in named if short != name}


async def test_a_preflight_for_a_sandbox_is_allowed_without_cookies(page):
    by_host = {"host": f"49983-sbx{'0' * 25}.localhost", "access-control-request-headers": "x-access-token"}
    signed = {"access-control-request-headers": "content-type"}
    # More often than a connection may have requests that never count as begun.
    for path, headers in [(START, {}), (START, by_host), ("/files", signed)] * 7:
        response = await page.options(path, headers=PREFLIGHT | headers)
        assert (response.status_code, cors(response)) == (
            200,
            {
                "allow-origin": "*",
                "allow-methods": "HEAD, GET, POST, PUT, PATCH, DELETE",
                "allow-headers": (PREFLIGHT | headers)["access-control-request-headers"],
                "max-age": "7200",
            },
        )


async def test_a_page_reads_answers_and_errors_but_needs_the_token(e2b, fleet):
    box = (await e2b.json("POST", "/v1/sandboxes", json={}))["id"]
    token = await Access(fleet).token("access", box, e2b.token.id)
    named = PAGE | {"e2b-sandbox-id": public_id(box)}
    for method, headers, status in (
        ("GET", {"x-access-token": token}, 204),
        ("GET", {}, 401),
        ("OPTIONS", {}, 401),
    ):
        response = await e2b.request(method, "/health", headers=named | headers)
        assert (response.status_code, cors(response)["allow-origin"]) == (status, "*")
        assert "should-retry" in cors(response)["expose-headers"]


async def test_no_preflight_is_allowed_for_the_apis_or_while_the_front_is_off(page, cluster):
    for path in ("/v1/jobs", "/sandboxes"):
        response = await page.options(path, headers=PREFLIGHT)
        assert (response.status_code, cors(response)) == (401, {})
    assert (await page.options(cluster.servers[0].url + START, headers=PREFLIGHT)).status_code == 403
