"""`sandfleet dashboard`, and a real VM's job in Chromium."""

import json
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.async_api import expect

from tests.support.browser import chromium, confirm, downloaded, new_page, rows
from tests.support.cluster import SMALL, Cluster, clean_environment, wait_for_output
from tests.support.embedded import assert_one_message, running
from tests.support.processes import scaled, wait_until
from tests.support.s3 import S3Server


@contextmanager
def bridge(env, *arguments):
    with running(SimpleNamespace(env=env), "dashboard", *arguments) as process:
        link = process.stdout.readline().decode().strip()
        assert link, process.stderr.read()
        base, token = link.partition("/dashboard/")[0], link.rpartition("token=")[2]
        with httpx.Client(base_url=base, timeout=scaled(60), trust_env=False) as http:
            yield SimpleNamespace(
                process=process, link=link, http=http, signed={"authorization": f"Bearer {token}"}
            )


@pytest.mark.full
async def test_it_opens_a_browser_on_a_job_in_a_vm(embedded, sdk, tmp_path):
    opener = tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/draft && mv {tmp_path}/draft {tmp_path}/arguments\n')
    opener.chmod(0o755)
    endless = sdk.submit("echo still going; sleep 600", **SMALL)
    ended = sdk.submit(
        "echo '<h1>report</h1>' >out.html; wget http://a.test/", artifacts=["out.html"], **SMALL
    )
    with bridge({**embedded.env, "BROWSER": str(opener)}, endless.id) as opened:
        wait_until((tmp_path / "arguments").exists, "the browser")
        address = (tmp_path / "arguments").read_text().strip()
        private = Path(urlsplit(address).path).parent
        assert (opened.link[-20:] in address, private.stat().st_mode & 0o077) == (False, 0)
        async with chromium() as browser, new_page(browser) as page:
            await page.goto(address, wait_until="commit")
            await expect(page.get_by_role("log")).to_contain_text("still going")
            await confirm(page, "Cancel job")
            await expect(page.locator(".heading .badge")).to_have_text("Cancelled")

            network = ended.wait().network
            await page.keyboard.type(f"/{ended.id}\n")
            await expect(page.locator(".timeline li")).to_contain_text(
                ["Waiting", "Start", "Run", "Artifacts", "Store"]
            )
            assert await downloaded(page, "Download out.html") == ("out.html", b"<h1>report</h1>\n")
            if embedded.json("workers")[0]["network"]:
                await expect(page.get_by_role("region", name="Network")).to_contain_text(
                    f"Denieda.test{network.denied[0].reason}"
                )
        opened.process.send_signal(signal.SIGTERM)
        assert (opened.process.wait(scaled(30)), private.exists()) == (0, False)


def test_the_bridge_serves_only_its_own_link_and_ends_quietly_under_a_live_log(embedded, sdk):
    job = sdk.submit("sleep 600", **SMALL)
    with bridge(embedded.env, "--no-open") as opened:
        http, signed = opened.http, opened.signed
        assert http.base_url.host == "127.0.0.1"
        assert http.get("/v1/whoami", headers=signed).json()["operator"]
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": b"Bearer \xff"}):
            assert http.post(f"/v1/jobs/{job.id}/cancel", headers=headers).status_code == 401
        for path in ("/dashboard/", "/v1/whoami"):
            assert http.get(path, headers={**signed, "host": "rebound.test"}).status_code == 400
        asking = {"origin": "http://other.test", "access-control-request-method": "GET"}
        assert "access-control-allow-origin" not in http.options("/v1/jobs", headers=asking).headers
        for path in ("/metrics", "/dashboard/..%2Fv1/whoami"):
            assert http.get(path).status_code == 404
        assert_one_message(embedded.cli("dashboard", "--port", http.base_url.port), "cannot listen")
        with http.stream("GET", f"/v1/jobs/{job.id}/logs?follow=true", headers=signed) as log:
            events = log.iter_lines()
            assert json.loads(next(events))["stream"] == "alive"
            opened.process.send_signal(signal.SIGINT)
            assert opened.process.wait(scaled(30)) == 0
        assert b"Traceback" not in opened.process.stderr.read()
    assert not job.status().done
    job.cancel()


def test_what_is_no_id_is_refused(embedded):
    assert_one_message(embedded.cli("dashboard", "job_<script>"), "is not the id")


@pytest.mark.full
def test_a_servers_token_stays_with_the_command(tmp_path):
    with Cluster(tmp_path) as cluster:
        server = cluster.add_server()
        assert_one_message(cluster.cli("dashboard", token="wrong"), "the token is unknown")
        token = cluster.add_tenant("acme")
        with bridge(clean_environment(url=server.url, token=token), "--no-open") as opened:
            assert token not in opened.link
            assert opened.http.get("/v1/whoami", headers=opened.signed).json()["tenant"] == "acme"
            assert opened.http.get("/v1/workers", headers=opened.signed).status_code == 403
            server.stop()
            away = opened.http.get("/v1/whoami", headers=opened.signed)
            assert (away.status_code, "cannot reach" in away.json()["detail"]) == (503, True)


@pytest.mark.full
async def test_what_an_approver_reads_is_what_runs_and_it_shows_in_volumes_and_usage(tmp_path):
    script = "echo approved $((6 * 7)) | tee /data/answer"
    (folder := tmp_path / "src" / ("deep" * 30)).mkdir(parents=True)
    (folder / "déploy.sh").write_text(script)
    with S3Server(tmp_path / "s3") as s3, Cluster(tmp_path, s3=s3) as cluster:
        server, worker = cluster.add_server(), cluster.add_worker()
        token = cluster.add_tenant("acme", policy={"hold": [{"what": "job"}]})
        approver = cluster.call("POST", "/v1/tokens", json={"tenant": "acme", "roles": ["approve"]})["token"]
        with cluster.client(token=token) as sdk:
            job = sdk.submit("sh src/*/*.sh", inputs=[tmp_path / "src"], volumes=["data:/data"], **SMALL)
            async with chromium() as browser, new_page(browser) as page:
                await page.goto(f"{server.url}/dashboard/#/jobs/{job.id}?token={approver}")
                await page.get_by_text(f"{folder.name}/déploy.sh").click()
                await expect(page.locator(".spec pre")).to_have_text(script)
                await confirm(page, "Approve job")
                assert job.wait().stdout == b"approved 42\n"
                await page.get_by_role("link", name="Volumes").click()
                await expect(rows(page).get_by_role("cell")).to_contain_text(["data", "Volume", "12 B"])
                await page.get_by_role("link", name="Usage").click()
                await expect(rows(page).first).to_contain_text("base")
                await expect(rows(page).first.locator(".meter span")).to_be_visible()

                busy = sdk.submit("echo started; sleep 600", **SMALL)
                with cluster.client(token=approver) as other:
                    other.approve(busy.id)
                wait_for_output(busy, b"started")
                worker.signal(signal.SIGTERM)
                await page.goto(f"{server.url}/dashboard/#/workers?token={cluster.token}")
                await expect(page.get_by_role("region", name="Hosts")).to_contain_text("told to stop")
                busy.cancel()
