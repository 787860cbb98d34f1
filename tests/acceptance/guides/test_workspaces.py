"""The guide's service runs on an embedded fleet, and its customers use it in Chromium."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from tests.support.browser import chromium, new_page
from tests.support.cluster import Embedded
from tests.support.guides import CHECKOUT, blocks
from tests.support.processes import Service, free_port, scaled

pytestmark = pytest.mark.full


class Workspaces(Service):
    def __init__(self, folder, env):
        super().__init__(folder)
        (self.folder / "examples").symlink_to(CHECKOUT / "examples")
        self.port, self._env = free_port(), env
        self.url = f"http://127.0.0.1:{self.port}/customers"

    def _environment(self):
        return {
            **self._env,
            "PORT": str(self.port),
            "PATH": f"{Path(sys.executable).parent}:{self._env['PATH']}",
        }

    def _command(self):
        return ["bash", "-c", "exec " + blocks("docs/guides/workspaces.md", "sh")[0]]

    def _answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/alice/", trust_env=False).is_success
        return False

    def post(self, path, **body):
        answer = httpx.post(f"{self.url}/{path}", json=body, timeout=scaled(800), trust_env=False)
        assert answer.is_success, answer.text
        return answer.json()


async def run(page):
    async with page.expect_response("**/cells", timeout=scaled(150_000)):
        await page.get_by_role("button", name="Run").click()


async def test_each_customer_has_a_sandbox_with_its_chart_and_its_live_site(tmp_path):
    with (
        Embedded(tmp_path / "home", share_bases=True, pool_size=0, idle_stop=0) as embedded,
        embedded.client() as fleet,
        Workspaces(tmp_path / "service", embedded.env) as service,
    ):
        assert service.post("alice/cells", code="x = 6")["output"] == ""
        async with chromium() as browser, new_page(browser) as page:
            await page.goto(f"{service.url}/alice/")
            site = page.frame_locator("iframe")
            await expect(site.get_by_role("heading")).to_have_css("color", "rgb(0, 128, 128)")  # /style.css
            await expect(site.locator("html")).to_have_attribute("data-live", "yes")

            await run(page)
            await expect(page.get_by_alt_text("Chart")).to_have_js_property("complete", True)
            assert await page.get_by_alt_text("Chart").evaluate("chart => chart.naturalWidth") > 100
            await expect(site.get_by_role("heading")).to_have_text("Squares")

            # Not through the page, so that only the WebSocket can tell the browser.
            await expect(site.locator("html")).to_have_attribute("data-live", "yes")
            [alice] = [fleet.get_sandbox(each.id) for each in fleet.sandboxes(labels={"customer": "alice"})]
            alice.write("site/index.html", '<h1>Reloaded</h1><img src="/chart.png">')
            await expect(site.get_by_role("heading")).to_have_text("Reloaded")

            url = await page.locator("iframe").get_attribute("src")
            await page.goto("about:blank")
            assert (await asyncio.to_thread(alice.freeze)).state == "frozen"
            await page.goto(url)
            await expect(page.get_by_role("heading")).to_have_text("Reloaded")
            assert await page.locator("img").evaluate("chart => chart.naturalWidth") > 100

        assert service.post("alice/cells", code="x * 7")["output"] == "42"
        assert "NameError" in service.post("bob/cells", code="x")["output"]
        for each in fleet.sandboxes():
            fleet.get_sandbox(each.id).destroy()
