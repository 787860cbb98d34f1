"""Artifact links, on a server that has no wildcard name and is reached over loopback."""

import asyncio
import json
import random
import re

import httpx
import pytest

from tests.support.browser import chromium, new_page
from tests.support.processes import wait_until
from tests.support.visitors import visitor

DATA = random.Random(0).randbytes(3 << 20)
PAGE = b"<title></title><script>localStorage.a = 1; document.title = location.hostname</script>"


@pytest.fixture
def http():
    with visitor() as http:
        yield http


async def ended_job(api, worker, **artifacts):
    await worker.run(job := await api.submit(artifacts=["*"]), artifacts=artifacts)
    return job


async def link(api, job, path, **more):
    return (await api.json("POST", f"/v1/jobs/{job}/links", json={"path": path, **more}))["url"]


async def test_a_link_gives_the_file_or_a_range_of_it(api, worker, http):
    url = await link(api, await ended_job(api, worker, data=DATA), "data")
    whole, head = http.get(url), http.head(url)
    assert (whole.content, head.headers["content-length"]) == (DATA, str(len(DATA)))
    part = http.get(url, headers={"range": "bytes=7-2000000", "if-range": whole.headers["etag"]})
    assert (part.status_code, part.content) == (206, DATA[7:2000001])
    assert part.headers["content-range"] == f"bytes 7-2000000/{len(DATA)}"
    assert http.get(url, headers={"range": "bytes=-5"}).content == DATA[-5:]
    assert http.get(url, headers={"range": "bytes=-5", "if-range": '"other"'}).content == DATA
    assert http.get(url, headers={"range": f"bytes={len(DATA)}-"}).status_code == 416
    assert http.delete(url).status_code == 405


@pytest.mark.parametrize("path", ["a/b c?#%2F;é.txt", "new\nline", "empty"])
async def test_odd_files_have_links_too(api, worker, http, path):
    data = path.encode().removeprefix(b"empty")
    answer = http.get(await link(api, await ended_job(api, worker, **{path: data}), path))
    assert (answer.status_code, answer.content) == (200, data)


async def test_a_link_obeys_the_hold_at_the_time_of_each_request(connect, worker, http):
    api = await connect("acme", policy={"hold": [{"what": "artifacts", "reason": "customer data"}]})
    approver = await connect("acme", ["admin"])
    for verdict, status in (("approve", 200), ("reject", 403)):
        job = await ended_job(api, worker, report=b"data")
        url = await link(approver, job, "report")
        held = http.get(url)
        assert (held.status_code, "customer" in held.text) == (403, False)
        await approver.json("POST", f"/v1/jobs/{job}/{verdict}")
        assert http.get(url).status_code == status
    assert "rejected" in await api.refusal(403, "POST", f"/v1/jobs/{job}/links", json={"path": "report"})


async def test_a_link_ends_at_its_time_or_with_its_job(api, worker, http):
    job = await ended_job(api, worker, out=b"data")
    brief, long = await link(api, job, "out", expires="100ms"), await link(api, job, "out")
    wait_until(lambda: http.get(brief).status_code == 404, "it to expire")
    assert [http.get(url).status_code for url in (long, f"{long}.html")] == [200, 404]
    assert (await api.delete(f"/v1/jobs/{job}")).is_success
    assert http.get(long).status_code == 404


async def test_only_a_file_of_an_ended_job_has_a_link(api, worker):
    for job in (await ended_job(api, worker, out=b"data"), await api.submit()):
        assert "no artifact" in await api.refusal(404, "POST", f"/v1/jobs/{job}/links", json={"path": "x"})


async def test_a_page_is_a_download_everywhere_but_at_its_own_origin(api, worker, http):
    job = await ended_job(api, worker, **{"a.html": PAGE, "b.html": PAGE})
    url, other = await link(api, job, "a.html"), await link(api, job, "b.html")
    own = httpx.URL(http.get(url, headers={"sec-fetch-dest": "document"}).headers["location"])
    assert http.get(own).headers["content-type"].startswith("text/html")
    for elsewhere in (url, httpx.URL(other).copy_with(host=own.host)):
        headers = http.get(elsewhere).headers
        assert (headers["content-type"], headers["content-security-policy"]) == (
            "application/octet-stream",
            "sandbox",
        )
        assert headers["content-disposition"].startswith("attachment")
    assert http.get(own.join("/healthz")).status_code == 404


async def test_without_a_wildcard_a_link_is_a_download_and_a_preview_names_the_setting(api, worker, http):
    job = await ended_job(api, worker, **{"a.html": PAGE})
    api.headers["host"] = f"fleet.test:{api.base_url.port}"
    answer = http.get(url := await link(api, job, "a.html"), headers={"sec-fetch-dest": "document"})
    assert (httpx.URL(url).host, answer.headers["content-type"]) == ("fleet.test", "application/octet-stream")
    box = (await api.json("POST", "/v1/sandboxes", json={}))["id"]
    assert "preview_url" in await api.refusal(422, "POST", f"/v1/sandboxes/{box}/previews", json={"port": 80})


async def test_a_flood_of_visits_is_refused_to_that_tenants_visitors_alone(connect, worker, http):
    apis = await connect("popular", max_requests=20), await connect("quiet")
    flooded, calm = [await link(api, await ended_job(api, worker, out=b"data"), "out") for api in apis]
    assert any(http.get(flooded).status_code == 429 for _ in range(2000))
    assert http.get(calm).is_success
    assert (await apis[0].get("/v1/status")).is_success


async def test_visits_to_a_link_that_has_ended_stop_counting_against_its_tenant(connect, worker, http):
    api = await connect("popular", max_requests=20)
    url = await link(api, await ended_job(api, worker, out=b"data"), "out", expires="1s")
    wait_until(lambda: http.get(url).status_code == 404, "it to expire")
    assert {http.get(url).status_code for _ in range(60)} == {404}


@pytest.mark.full
async def test_a_browser_shows_the_page_of_the_command_lines_link_on_its_own_origin(cluster, api, worker):
    job = await ended_job(api, worker, **{"report.html": PAGE})
    words = ("artifact-url", job, "report.html", "--expires", "5m", "--json")
    done = await asyncio.to_thread(cluster.cli, *words, token=api.token.token, check=True)
    async with chromium() as browser, new_page(browser) as page:
        await page.goto(json.loads(done.stdout)["url"])
        assert re.fullmatch(r"file-\w+\.localhost", await page.title())
