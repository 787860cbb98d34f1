"""A page says when the server, Redis or a worker cannot do what it shows."""

import pytest
from playwright.async_api import expect

from tests.support.browser import log_lines
from tests.support.faults import stalled

pytestmark = pytest.mark.full


@pytest.mark.parametrize("part", ["server", "redis"])
async def test_a_log_is_not_called_live_while_nothing_answers(cluster, page, visit, api, worker, part):
    job = await api.submit()
    attempt = await worker.claim(job)
    await visit(api, f"jobs/{job}")
    status = page.get_by_role("region", name="Log").locator("header .faint")
    await expect(status).to_have_text("Live")
    with stalled(cluster.servers[0] if part == "server" else cluster.redis):
        await expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
        await expect(status).to_have_text("No answer from the server")
    await attempt.write(b"after\n")
    await expect(log_lines(page)).to_have_text(["after"])
    await expect(status).to_have_text("Live")
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_signing_in_to_a_server_that_hangs_says_so(cluster, page, api):
    await page.goto(f"{cluster.servers[0].url}/dashboard/")
    await page.get_by_label("Token").fill(api.token.token)
    with stalled(cluster.servers[0]):
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    await expect(page.get_by_text("No jobs yet")).to_be_visible()


async def test_a_worker_that_is_stopping_says_why_it_cannot_be_resumed(page, visit, operator, worker):
    await operator.json("POST", f"/v1/workers/{worker.name}/drain")
    await visit(operator, "workers")
    await page.get_by_role("button", name="Resume").click()
    await worker.begin_to_stop()
    await page.get_by_role("dialog").get_by_role("button", name="Resume").click()
    await expect(page.get_by_role("alert")).to_contain_text("was told to stop on its host")
    await page.keyboard.press("Escape")
    hosts = page.get_by_role("region", name="Hosts")
    await expect(hosts.locator(".badge")).to_have_text("Stopping")
    await expect(hosts).to_contain_text("Start it again there")
    await expect(hosts.get_by_role("button")).to_have_count(0)
