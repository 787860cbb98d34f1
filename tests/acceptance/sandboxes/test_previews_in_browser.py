"""What a guest's script can reach from its preview, in Chromium.

The API is on the very port of the previews here, and the other guest lets every origin read it.
"""

import pytest

from tests.support.browser import chromium
from tests.support.cluster import Cluster
from tests.support.visitors import start_app

pytestmark = pytest.mark.full

READ = """url => fetch(url, {credentials: "omit"}).then(answer => answer.text(), () => null)"""
READ_WITH_TOKEN = """([url, token]) =>
    fetch(url, {headers: {authorization: `Bearer ${token}`}}).then(answer => answer.text(), () => null)"""
OPEN_SOCKET = """url => new Promise(settle => Object.assign(
    new WebSocket(url.replace("http", "ws")), {onopen: () => settle(true), onerror: () => settle(false)}))"""
ADD_FRAME = """options => new Promise(settle => {
    const frame = Object.assign(document.createElement("iframe"), options);
    frame.onload = () => settle(frame.contentDocument !== null);
    document.body.append(frame);
})"""


async def test_a_script_reads_its_own_sandbox_and_neither_the_api_nor_another_preview(tmp_path):
    with Cluster(tmp_path) as cluster:
        api = cluster.add_server().url
        cluster.add_worker(cpus=4, memory="2G")
        with cluster.client() as fleet, fleet.sandbox(template="code", idle_timeout=0) as box:
            start_app(box, 8000, 8001)
            [neighbour] = box.fork()
            own, second_port, other = box.url(8000), box.url(8001), neighbour.url(8000)
            async with chromium() as browser, await browser.new_context() as context:
                page = await context.new_page()
                await page.goto(
                    f"{other}/raw?HTTP/1.0 200 OK%0D%0ASet-Cookie: a=1; Domain=localhost%0D%0A%0D%0Ahi"
                )
                assert await page.evaluate("localStorage.a = 1, document.cookie") == "a=1"

                await page.goto(own)
                assert await page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
                for url in (own, second_port):
                    assert "localhost:800" in await page.evaluate(READ, url)
                    assert await page.evaluate(OPEN_SOCKET, url)
                assert await page.evaluate(ADD_FRAME, {"src": own})

                assert "GET /v1/status" in await page.evaluate(READ_WITH_TOKEN, ["/v1/status", cluster.token])
                assert await page.evaluate(READ_WITH_TOKEN, [f"{api}/v1/status", cluster.token]) is None
                for url in (f"{api}/metrics", f"{api}/dashboard/", other):
                    assert await page.evaluate(READ, url) is None
                    assert not await page.evaluate(ADD_FRAME, {"src": url})
                assert not await page.evaluate(OPEN_SOCKET, other)

                await page.evaluate(
                    ADD_FRAME, {"name": "hidden", "sandbox": "allow-scripts", "srcdoc": "<p>"}
                )
                hidden = await (await page.query_selector("[name=hidden]")).content_frame()
                assert await hidden.evaluate("origin") == "null"
                assert await hidden.evaluate(READ, other) is None
                assert not await hidden.evaluate(OPEN_SOCKET, other)
            neighbour.destroy()
