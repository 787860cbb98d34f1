"""Getting to things: the overview's tiles, search, and the way back."""

import re

import pytest
from playwright.async_api import expect

from sandfleet_store.ledger.leases.attempts import Outcome
from tests.support.browser import MARKUP, rows
from tests.support.stand_in import queue_many

pytestmark = pytest.mark.full


async def shown_ids(page, ids):
    links = page.locator("a.row-link")
    await expect(links).to_have_count(len(ids))
    assert await links.evaluate_all("all => all.map(each => each.title)") == ids


async def test_each_tile_leads_to_what_it_counts(page, visit, connect, worker, fleet):
    api = await connect("acme", policy={"hold": [{"what": ["job", "sandbox"], "labels": {"risk": "high"}}]})

    async def sandbox(**fields):
        return (await api.json("POST", "/v1/sandboxes", json=fields))["id"]

    await worker.run(errored := await api.submit(), outcome=Outcome("errored", "it never ran"))
    await worker.run(succeeded := await api.submit())
    running, suspended, live = await api.submit(), await api.submit(), await sandbox()
    await worker.claim(running)
    await fleet.ledger.attempts.free_resources(suspended, (await worker.claim(suspended)).claim.token)
    await fleet.ledger.sandboxes.go_live(live, (await worker.claim(live)).claim.token, "pool")
    held, queued = await api.submit(labels={"risk": "high"}), await api.submit(delay="1h")
    held_box = await sandbox(labels={"risk": "high"})
    counted = {
        "Queued": [queued, held, suspended, held_box],
        "Running": [running, live],
        "Ended": [succeeded, errored],
        "Errored": [errored],
    }
    await visit(api)
    for name, ids in counted.items():
        tile = page.locator(".tile", has=page.get_by_role("term").get_by_text(name, exact=True))
        await tile.get_by_role("link", name=str(len(ids)), exact=True).press("Enter")
        await expect(page.locator(".tile")).to_have_count(0)
        await shown_ids(page, ids)
        await page.go_back()


async def test_search_finds_every_kind_however_far_back(page, visit, api, fleet):
    old = await api.submit(labels={"suite": "nightly", "note": MARKUP})
    box = (await api.json("POST", "/v1/sandboxes", json={"labels": {"chat": "7"}}))["id"]
    batch = (await api.json("POST", "/v1/batches", json={"name": "Monday's evals"}))["id"]
    await queue_many(fleet, "acme", 2001, labels={"suite": "nightly-2"})
    await visit(api)
    for text, found in {
        "  suite=nightly ": old,
        "suite = nightly": old,
        MARKUP[:6]: old,
        f"note={MARKUP}": old,
        old[:-6]: old,
        old[-8:]: old,
        "chat=7": box,
        box[:10]: box,
        "monday's": batch,
        "deskt": "desktop",
    }.items():
        await page.keyboard.type(f"/{text}\n")
        await expect(page.get_by_role("heading", level=1)).to_have_text(f"Search for “{text.strip()}”")
        await shown_ids(page, [found])
    await page.keyboard.type("/suite=nightly-2\n")
    await page.get_by_role("link", name="More jobs").click()
    await expect(rows(page)).to_have_count(50)
    await page.keyboard.type("/no such thing\n")
    await expect(page.get_by_text("Nothing found")).to_be_visible()
    await page.keyboard.type("gj")
    await page.get_by_label("Filter by text or label").fill(" suite = nightly ")
    await page.keyboard.press("Enter")
    await shown_ids(page, [old])


async def test_a_list_reads_on_past_the_servers_empty_pages(page, visit, api, fleet):
    old = await api.submit(labels={"n": "1"})
    # Each of these gets past Redis's sieve, and so counts against what one page reads.
    await queue_many(fleet, "acme", 2300, labels={"n": "10"})
    assert (await api.json("GET", "/v1/jobs", params={"search": "n=1"}))["jobs"] == []
    await visit(api, "search?q=n%3D1")
    await shown_ids(page, [old])


async def test_back_returns_to_the_row_that_was_opened(page, visit, api, fleet):
    await queue_many(fleet, "acme", 45)
    await visit(api, "jobs")
    link = page.locator(f"a[title={await rows(page).nth(35).get_attribute('data-key')}]")
    await link.scroll_into_view_if_needed()
    before = (await link.bounding_box())["y"]
    await link.locator("xpath=ancestor::tr").get_by_text("Queued").click()
    await expect(page.get_by_role("region", name="Details")).to_be_visible()
    assert await page.evaluate("scrollY") == 0
    await queue_many(fleet, "acme", 3)
    await page.go_back()
    await expect(link).to_be_focused()
    assert (await link.bounding_box())["y"] == pytest.approx(before, abs=1)

    await page.evaluate("document.activeElement.blur(); scrollTo(0, 700)")
    await page.keyboard.type("gb")
    await expect(page.get_by_text("No batches yet")).to_be_visible()
    await page.go_back()
    await expect(rows(page)).to_have_count(48)
    assert await page.evaluate("scrollY") == 700


async def test_a_batch_lists_each_item_by_its_last_run(page, visit, api, worker):
    batch = (await api.json("POST", "/v1/batches", json={"name": "eval"}))["id"]

    async def run(command, ending, rerun=0):
        item = {"job": {"command": command}, "occurrence": 0, "rerun": rerun}
        [job] = (await api.json("POST", f"/v1/batches/{batch}/jobs", json={"items": [item]}))["ids"]
        await worker.run(job, outcome=Outcome(ending, exit_code=int(ending == "failed")))

    await run("a", "succeeded")
    await run("b", "failed")
    await run("b", "succeeded", rerun=1)
    await visit(api, "batches")
    await expect(rows(page)).to_contain_text("2 of 2")
    await page.keyboard.type("j\n")
    await expect(page.locator(".legend li")).to_have_text(["Succeeded 2", re.compile("1 earlier run not")])
    await expect(rows(page).locator(".badge")).to_have_text(["Succeeded", "Succeeded"])
    await page.get_by_role("link", name="Show in the list").click()
    await expect(rows(page).locator(".badge")).to_have_text(["Succeeded", "Failed", "Succeeded"])
