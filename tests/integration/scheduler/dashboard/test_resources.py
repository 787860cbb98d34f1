"""The pages of templates, volumes and usage."""

import json
import re

import pytest
from playwright.async_api import expect

from sandfleet_store.ledger.storage.volumes import NewVersion
from tests.support.browser import MARKUP, confirm, rows, state
from tests.support.usage import backdate, reading


async def save_volume(api, worker, name, mode="exclusive"):
    job = await api.submit(volumes=[{"name": name, "path": "v", "mode": mode}])
    attempt, ledger = await worker.claim(job), worker.fleet.ledger
    version = NewVersion(ledger.snapshots.new_id(), json.dumps({"size": 3 << 20, "files": 1200}), [])
    assert await ledger.volumes.stage(job, attempt.claim.token, {name: version}) == "staged"
    await attempt.end()
    return job


async def test_a_reader_reaches_each_page_by_keyboard_and_gets_no_buttons(page, visit, api, connect, worker):
    await save_volume(api, worker, "data@v1+x=y")
    await visit(await connect("acme", ["read"]))
    await page.keyboard.type("gv")
    await expect(rows(page)).to_contain_text("1,2003 MiB")
    await page.keyboard.type("j\n")
    await expect(page.get_by_role("heading", level=1)).to_contain_text("data@v1+x=y")
    await expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    await page.keyboard.type("gt")
    await page.get_by_role("link", name="base", exact=True).press("Enter")
    await expect(page.get_by_text("This is a stock template")).to_be_visible()
    await page.keyboard.type("gu")
    await expect(page.locator(".tile", has_text="Runs").locator("dd").first).to_have_text("1")
    await expect(page.get_by_role("link", name="All tenants")).to_have_count(0)


@pytest.mark.full
async def test_a_volume_shows_who_holds_it_and_can_be_removed_once_it_is_free(page, visit, connect, worker):
    await visit(api := await connect("acme", ["admin"]), "volumes")
    await expect(page.get_by_text("No volumes yet")).to_be_visible()
    saver = await save_volume(api, worker, "work")
    await save_volume(api, worker, "pip", "cache")
    mounts = [{"name": "work", "path": "w"}]
    holder, waiter = await api.submit(volumes=mounts), await api.submit(volumes=mounts)
    await expect(rows(page).locator(".badge")).to_have_text(["Cache", "Volume"])
    await expect(rows(page).last).to_contain_text(f"{holder[-8:]} 1 waiting")
    await page.get_by_label("Filter by name").fill("WOR")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_have_count(1)
    await page.get_by_role("link", name="work", exact=True).click()
    await expect(page.locator(".facts a")).to_have_text([holder, saver])
    await expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    await page.get_by_text("Events").click()
    await expect(page.get_by_text("volume.saved")).to_be_visible()
    for job in (waiter, holder):
        await api.json("POST", f"/v1/jobs/{job}/cancel")
    await confirm(page, "Remove volume")
    await expect(rows(page).locator(".row-link")).to_have_text(["pip"])


@pytest.mark.full
async def test_a_template_shows_its_versions_and_recipe_and_is_rolled_back(page, visit, connect, worker):
    api = await connect("acme", ["templates"])
    details = {"recipe": {"dockerfile": f"FROM base\nRUN echo {MARKUP}"}}
    details["packages"] = [{"kind": "pip", "name": MARKUP, "version": "1.0"}]
    await worker.build(api, "app", details)
    await api.json("PUT", "/v1/templates/app/tags/stable")
    await api.json("PUT", "/v1/aliases", json={"image": "registry.test/app:1", "template": "app@1"})
    job = await api.submit(template="app")
    await worker.build(api, "app")
    await visit(api, "templates")
    await expect(page.get_by_role("region", name="Image aliases").get_by_role("cell")).to_have_text(
        ["registry.test/app:1", "app@1", "app@1"]
    )
    await page.get_by_role("link", name="app", exact=True).click()
    await expect(page.get_by_role("heading", level=1)).to_contain_text("app@2")
    await expect(page.get_by_role("region", name="Versions").locator(".chips")).to_have_text(
        ["Current", "stable"]
    )
    await visit(api, f"jobs/{job}")
    await page.get_by_role("link", name="app@1").click()
    for region in ("Dockerfile", "Packages"):
        await expect(page.get_by_role("region", name=region)).to_contain_text(MARKUP)
    await confirm(page, "Make current")
    await expect(state(page)).to_have_text("Current")
    assert (await api.json("GET", "/v1/templates/app"))["version"] == 1
    await visit(api, "templates/gone")
    await expect(page.get_by_role("alert")).to_contain_text("has no template gone")


@pytest.mark.full
async def test_usage_is_shown_by_day_template_label_and_tenant(cluster, page, visit, api, operator, worker):
    async def use(who, cpu_seconds, hours=0, **fields):
        attempt = await worker.claim(job := await who.submit(**fields))
        with cluster.redis.client() as redis:
            backdate(redis, job, attempt.claim.token, hours)
        used = reading(cpu_ms=cpu_seconds * 1000, sent_bytes=2048)
        await worker.fleet.ledger.meters.report(job, attempt.claim.token, used, last=True)
        await attempt.end()

    async def shows(*expected):
        """The name and the CPU time of each row that has any."""
        found = rows(page).filter(has=page.locator(".meter span"))
        await expect(found).to_have_text([re.compile(re.escape(each)) for each in expected])

    await visit(api, "usage")
    await expect(page.get_by_text("Nothing was used in this time")).to_be_visible()
    await use(api, 30, template="base", labels={"customer": MARKUP})
    await use(api, 600, hours=60)
    await use(operator, 5)
    await page.get_by_role("link", name="7 days").click()
    await expect(page.locator(".tile dd:not(.faint)")).to_contain_text(["10 min 30 s", "4 KiB", "2"])
    await shows("code10 min", "base30 s")
    cpu = page.get_by_role("figure", name="CPU time")
    assert (await cpu.locator("path").get_attribute("d")).count("M") in (3, 4)  # the days that 60 hours touch
    await page.get_by_label("By a label's name").fill("customer")
    await page.keyboard.press("Enter")
    await shows("Without this label10 min", f"{MARKUP}30 s")
    await expect(page.get_by_label("By a label's name")).to_be_in_viewport()
    await visit(operator, "usage")
    await shows("code5 s")
    await page.get_by_role("link", name="All tenants").click()
    await shows("acme10 min 30 s", "default5 s")
