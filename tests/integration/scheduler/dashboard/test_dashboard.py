"""The dashboard in Chromium, against a real server. tests/acceptance has it with a real VM."""

import re

import pytest
from playwright.async_api import expect

from sandfleet_store.ledger.leases.attempts import Outcome
from sandfleet_store.log_format import STDERR
from tests.support.browser import MARKUP, confirm, downloaded, log_lines, rows, state
from tests.support.stand_in import StandIn


async def test_its_files_need_no_token_and_allow_nothing_from_elsewhere(api):
    del api.headers["authorization"]
    index = await api.get("/", follow_redirects=True)
    assert (index.url.path, index.headers["content-type"]) == ("/dashboard/", "text/html; charset=utf-8")
    sources = {
        word for rule in index.headers["content-security-policy"].split(";") for word in rule.split()[1:]
    }
    assert sources == {"'none'", "'self'", "'script'"}
    assert (await api.get("/dashboard/", headers={"if-none-match": index.headers["etag"]})).status_code == 304
    for name in ("nothing.js", "..%2Ffiles.py", "pages"):
        await api.refusal(404, "GET", f"/dashboard/{name}")


async def test_a_deep_link_asks_for_a_token_which_stays_out_of_addresses_and_logs(cluster, page, api, fleet):
    job, server = await api.submit(), cluster.servers[0]
    link = f"{server.url}/dashboard/#/jobs/{job}"
    await page.goto(link)
    for token in ("wrong", api.token.token):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(
            page.get_by_text("The token is unknown" if token == "wrong" else "No worker is online")
        ).to_be_visible()
    other = await page.context.new_page()
    await other.goto(link)
    await expect(state(other)).to_have_text("Queued")
    await other.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    assert await page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert all(url.startswith(server.url) for url in page.urls)
    assert api.token.token not in "".join(page.urls) + server.log.read_text()


async def test_a_revoked_token_ends_the_session(page, visit, api, fleet):
    await visit(api)
    await expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert "token" not in page.url
    await fleet.ledger.tokens.revoke(api.token.id)
    await page.evaluate("location.hash = '#/batches'")  # no click: a poll may have ended the session already
    await expect(page.get_by_role("alert")).to_contain_text("revoked")


async def test_the_charts_have_a_past_when_the_page_opens(page, visit, api, worker):
    await worker.run(await api.submit())
    await worker.run(await api.submit(), outcome=Outcome("failed", exit_code=1))
    await visit(api)
    throughput = page.get_by_role("figure", name="Throughput")
    await expect(throughput.get_by_role("listitem")).to_contain_text(
        ["Succeeded 1", "Failed 1", "Timed out 0"]
    )
    await expect(throughput.locator("path[data-state=failed]")).to_be_visible()
    await expect(page.get_by_role("figure", name="Submit to result")).to_contain_text(
        re.compile(r"Median \d")
    )
    await expect(page.get_by_text("50%")).to_be_visible()
    await throughput.hover(position={"x": 70, "y": 100})
    await expect(throughput).to_contain_text("Succeeded 0")
    await page.get_by_role("link", name="7 days").click()
    await expect(throughput).to_contain_text("in each 2 h")


async def test_jobs_are_filtered_paged_and_opened_by_keyboard(page, visit, api):
    oldest = await api.submit(labels={"suite": "a & b"})
    await api.json("POST", f"/v1/jobs/{oldest}/cancel")
    newest = [await api.submit() for _ in range(50)][-1]
    await visit(api)
    await page.keyboard.type("gj")
    await expect(rows(page)).to_have_count(50)
    await page.keyboard.type("jjk")
    await api.submit(command="a newcomer")
    await expect(rows(page).first).to_contain_text("a newcomer")
    await page.keyboard.press("Enter")  # the focus has stayed with its row
    await expect(page.get_by_role("heading", level=1)).to_contain_text(newest)
    await page.go_back()
    await page.get_by_role("link", name="Older").click()
    await expect(rows(page)).to_have_count(2)
    await page.keyboard.type("/suite=a & b\n")
    await expect(rows(page)).to_have_text([re.compile(oldest[-8:])])
    await page.get_by_role("link", name="suite=a & b").click()
    await page.get_by_role("link", name="Queued").click()
    await page.reload()
    await expect(page.get_by_text("No jobs match")).to_be_visible()


async def test_a_jobs_text_stays_text_and_its_artifacts_download(page, visit, connect, worker):
    admin = await connect("acme", ["admin"])
    job = await admin.submit(command=f"echo {MARKUP}\u202e", labels={"<b>": MARKUP}, env={"A": MARKUP})
    files = {f"{MARKUP}.html": MARKUP.encode(), "a/new\nline\u202e#?%.svg": b"<svg onload='alert(3)'/>"}
    await worker.run(job, MARKUP.encode(), outcome=Outcome("failed", MARKUP, exit_code=1), artifacts=files)
    await visit(admin, "jobs")
    await expect(rows(page)).to_contain_text(f"echo {MARKUP}\\u{{202e}}<b>={MARKUP}")
    await expect(page.locator("main :is(img, script)")).to_have_count(0)
    await page.locator(".row-link").click()
    for title in ("As submitted", "Events"):
        await page.get_by_text(title).click()
    await expect(page.get_by_text("job.ended")).to_be_visible()
    await expect(page.locator("[data-key=Environment]")).to_contain_text("<script>")
    for place in (
        "[aria-label=Command]",
        ".note.bad",
        "[role=log]",
        "[aria-label=Details]",
        "[aria-label=Artifacts]",
    ):
        await expect(page.locator(place)).to_contain_text(MARKUP)
    await expect(page.locator("main :is(img, script)")).to_have_count(0)
    saved = [await downloaded(page, name) for name in (".html", ".svg")]
    assert [data for _, data in saved] == list(files.values())
    assert (saved[1][0], len(page.context.pages), page.url.endswith(job)) == ("new_line_#_%.svg", 1, True)
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<i>'")


async def test_a_log_is_live_follows_a_retry_and_is_bounded(page, visit, api, worker):
    job = await api.submit(retries=1)
    first = await worker.claim(job)
    await visit(api, f"jobs/{job}")
    await first.write(b"10%\r99%\r\n\x1b]0;title\x07\x1b[1;31mred\x1b[0m caf\xc3")
    await expect(log_lines(page)).to_have_text(["99%", "red caf"])
    await first.write(b"trouble\n", STDERR)
    await first.write(b"\xa9")
    await expect(log_lines(page)).to_have_text(["99%", "red café", "trouble"])
    await expect(page.locator("b[data-colour='1']")).to_have_text("red")
    await first.end(Outcome("failed", exit_code=1))
    second = await worker.claim(job)
    await expect(log_lines(page).last).to_contain_text("starting again as attempt 2")
    flood = b"".join(b"line %d\n" % number for number in range(200_000))
    await second.write(flood)
    await second.end()
    await expect(state(page)).to_have_text("Succeeded")
    await expect(page.locator("[role=log] > :last-child")).to_have_text("line 199999")
    await expect(page.locator("[role=log] > :last-child")).to_be_in_viewport()
    assert await page.locator("[role=log] > *").count() == 5000
    await expect(page.locator("text=Shortened")).to_be_visible()
    assert await downloaded(page, "stdout") == (f"{job}.stdout.txt", flood)
    await page.get_by_role("link", name="Attempt 1").click()
    await expect(log_lines(page)).to_have_text(["99%", "red café", "trouble"])


async def test_it_rides_out_a_restart_of_the_server(cluster, page, visit, api, worker):
    job = await api.submit()
    attempt = await worker.claim(job)
    await attempt.write(b"before\n")
    await visit(api, f"jobs/{job}")
    await expect(log_lines(page)).to_have_text(["before"])
    cluster.servers[0].kill()
    try:
        await expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
        await expect(state(page)).to_have_text("Running")
        await attempt.write(b"meanwhile\n")
    finally:
        cluster.servers[0].start()
    await expect(log_lines(page)).to_have_text(["before", "meanwhile"])
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_each_role_gets_its_own_buttons_and_they_work(page, visit, connect, worker):
    holds = {"hold": [{"what": ["job", "artifacts"], "reason": "it can deploy"}]}
    submitter, approver = await connect("acme", policy=holds), await connect("acme", ["approve"])
    doomed, job = (
        await submitter.submit(),
        await submitter.submit(env={"TARGET": "production"}, artifacts=["out"]),
    )
    await visit(submitter, f"jobs/{doomed}")
    await expect(page.locator(".heading button")).to_have_text(["Cancel job"])
    await confirm(page, "Cancel job")
    await expect(state(page)).to_have_text("Cancelled")

    await visit(approver, f"jobs/{job}")
    await expect(page.locator(".heading button")).to_have_text(["Approve job", "Reject job"])
    await expect(page.get_by_text("TARGET=production")).to_be_visible()
    await confirm(page, "Approve job", note="ticket 4711")
    await worker.run(job, artifacts={"out": b"report"})
    await confirm(page, "Reject artifacts")
    await expect(page.get_by_role("button", name="Download out")).to_have_count(0)
    assert (await submitter.job(job))["export"] == "rejected"
    assert "ticket 4711" in (await approver.get("/v1/audit", params={"subject": job})).text


async def test_a_refused_verdict_is_explained(page, visit, connect):
    submitter = await connect("acme", policy={"hold": [{"what": "sandbox"}]})
    admin = await connect("acme", ["admin"])
    box = (await submitter.json("POST", "/v1/sandboxes", json={"labels": {"for": "review"}}))["id"]
    await visit(admin, "sandboxes")
    await rows(page).get_by_text("Held").click()
    await page.get_by_role("button", name="Reject sandbox").click()
    await admin.json("POST", f"/v1/sandboxes/{box}/approve")
    await page.get_by_role("dialog").get_by_role("button", name="Reject sandbox").click()
    await expect(page.get_by_role("alert")).to_contain_text("was approved already")
    await page.keyboard.press("Escape")
    await confirm(page, "Destroy sandbox")
    await expect(state(page)).to_have_text("Destroyed")


async def test_a_batch_shows_its_progress_and_its_own_jobs_and_can_be_cancelled(page, visit, api, worker):
    await api.submit(command="an outsider")
    batch = (await api.json("POST", "/v1/batches", json={"name": MARKUP, "concurrency": 1}))["id"]
    added = await api.json(
        "POST", f"/v1/batches/{batch}/jobs", json={"items": [{"job": {"command": "true"}}] * 3}
    )
    await worker.run(added["ids"][0])
    await visit(api, "batches")
    await expect(rows(page)).to_contain_text("1 of 3")
    await page.get_by_role("link", name=MARKUP).click()
    await expect(rows(page).locator(".badge")).to_have_text(["Queued", "Queued", "Succeeded"])
    await expect(page.get_by_role("region", name="Graph")).to_have_count(0)
    await confirm(page, "Cancel batch")
    await expect(rows(page).locator(".badge")).to_have_text(["Cancelled", "Cancelled", "Succeeded"])
    await expect(state(page)).to_have_text("Cancelled")


async def add_jobs(api, batch, *jobs):
    items = [{"job": {"command": "true", **job}} for job in jobs]
    receipt = await api.json("POST", f"/v1/batches/{batch}/jobs", json={"items": items})
    assert not receipt["refusal"]
    return receipt["ids"]


async def test_a_pipeline_shows_its_graph_and_each_job_its_parents(page, visit, api, worker):
    batch = (await api.json("POST", "/v1/batches", json={"name": "ci"}))["id"]
    for job in await add_jobs(api, batch, {"name": "build"}, {"name": "test", "needs": "build"}):
        await api.json("POST", f"/v1/jobs/{job}/cancel")
    build, test, _ = await add_jobs(
        api,
        batch,
        {"name": "build"},
        {"name": "test", "needs": "build"},
        {"name": "diagnose", "needs": ["build", "test"], "when": "failure", "group": MARKUP},
    )
    await visit(api, f"batches/{batch}")
    graph = page.get_by_role("region", name="Graph")
    nodes = graph.get_by_role("link")
    await expect(nodes).to_have_text(["build Queued", "test Queued", "diagnose Queued"])
    await expect(graph.locator("path")).to_have_count(3)
    await worker.run(build)
    await worker.run(test)
    await expect(nodes).to_have_text(["build Succeeded", "test Succeeded", "diagnose Skipped"])
    await nodes.last.click()
    await expect(state(page)).to_have_text("Skipped")
    await expect(page.locator("[data-key=Name] dd")).to_have_text("diagnose")
    await expect(page.locator("[data-key=Group] dd")).to_have_text(MARKUP)
    await expect(page.locator("[data-key=Needs] a")).to_have_text([build, test])
    await page.get_by_role("link", name=build).click()
    await expect(page.locator("[data-key=Name] dd")).to_have_text("build")


async def test_a_batch_shows_its_scores_by_a_label_and_a_job_its_grader(page, visit, api, worker):
    batch = (await api.json("POST", "/v1/batches", json={"name": "eval"}))["id"]
    labels = [{"level": "easy", "n": "1"}, {"level": MARKUP}, {"level": MARKUP, "n": "3"}]
    jobs = await add_jobs(api, batch, *({"grade": "true", "labels": each} for each in labels))
    for job, score in zip(jobs, (1, 0, None), strict=True):
        await worker.run(job)
        await worker.run((await api.job(job))["grade"]["id"], MARKUP.encode(), score=score)
    await visit(api, f"batches/{batch}")
    scores = page.get_by_role("region", name="Scores")
    await expect(scores.get_by_role("cell")).to_have_text(
        ["All", "first", "score", "", "0.5", "0.5", "1: 50.0%", "2", "1"]
    )
    await scores.get_by_role("link", name="by level").click()
    await expect(scores.locator("td:first-child")).to_have_text(["All", f"level={MARKUP}", "level=easy"])
    await visit(api, f"jobs/{jobs[1]}")
    await expect(page.locator("[data-key=Score] dd")).to_have_text("0")
    await expect(page.get_by_role("region", name="Grader").locator("pre")).to_have_text(MARKUP)


@pytest.mark.full
async def test_the_graph_of_a_wide_pipeline_is_bounded_and_shows_what_failed(page, visit, api, worker):
    batch = (await api.json("POST", "/v1/batches", json={"name": "ci"}))["id"]
    shards = [f"shard-{n}" for n in range(30)]
    build, *jobs = await add_jobs(
        api,
        batch,
        {"name": "build"},
        *({"name": name, "needs": "build", "delay": 0 if name == "shard-29" else "1h"} for name in shards),
        {"name": "report", "needs": ["build", *shards], "when": "always"},
    )
    await worker.run(build)
    await worker.run(jobs[29], outcome=Outcome("failed", exit_code=1))
    await visit(api, f"batches/{batch}")
    graph = page.get_by_role("region", name="Graph")
    await expect(graph.get_by_role("link")).to_have_count(13)
    await expect(graph.get_by_role("link", name="shard-29 Failed")).to_be_visible()
    await expect(graph).to_contain_text("19 more")


async def test_only_an_operator_sees_workers_and_nobody_another_tenants_job(
    page, visit, api, operator, fleet
):
    worker = await StandIn(fleet).join(warm={"base@1/2/128/1024": 3})
    job = await api.submit()
    await visit(api, "workers")
    await expect(page.get_by_text("Workers that are ready: 1")).to_be_visible()
    await expect(page.get_by_role("main")).not_to_contain_text(worker.name)
    await visit(operator, "workers")
    await expect(page.get_by_role("region", name="Warm pools").get_by_role("cell")).to_have_text(
        ["base@1", "2 CPUs · 128 MiB · 1 GiB disk", worker.name, "3"]
    )
    await confirm(page, "Drain")
    await expect(page.get_by_role("region", name="Hosts")).to_contain_text("Draining")
    await page.keyboard.type(f"/{job}\n")
    await expect(page.get_by_role("alert")).to_contain_text("No job has the id")


async def test_the_theme_follows_the_system_until_it_is_switched(page, visit, api):
    light, dark = "rgb(247, 247, 245)", "rgb(16, 17, 20)"
    await page.emulate_media(color_scheme="dark")
    await visit(api, "nowhere")
    await expect(page.get_by_text("No page has this address")).to_be_visible()
    await expect(page.locator("html")).to_have_css("background-color", dark)
    await page.keyboard.press("t")
    await page.reload()
    await expect(page.locator("html")).to_have_css("background-color", light)
