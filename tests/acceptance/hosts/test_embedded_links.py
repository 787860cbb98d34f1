"""Previews and artifact links on the embedded fleet, which has no settings for them."""

import time

import httpx
import pytest

from tests.support.cluster import SMALL, Embedded, processes_in
from tests.support.processes import wait_until
from tests.support.visitors import visitor

SERVE = "mkdir /www; echo hello >/www/index.html; httpd -p 8000 -h /www"
QUIET = 3


def test_they_work_on_a_port_that_serves_nothing_else(sdk):
    job = sdk.submit("echo data >out", artifacts=["out"], **SMALL)
    with sdk.sandbox(**SMALL) as box, visitor() as http:
        box.exec(SERVE)
        url = httpx.URL(box.url(8000))
        assert (url.host.endswith(".localhost"), http.get(url).text) == (True, "hello\n")
        job.wait()
        assert httpx.get(job.artifact_url("out", expires="1m"), trust_env=False).text == "data\n"
        for host in ("127.0.0.1", "localhost", "embedded"):  # the API would ask its owner for no token
            assert http.get(url.copy_with(host=host, path="/v1/status")).status_code == 404


@pytest.mark.full
def test_a_url_outlasts_a_restart_and_keeps_an_idle_fleet_up_until_it_is_revoked(tmp_path):
    with Embedded(tmp_path, share_bases=True, pool_size=0, idle_stop=0) as fleet, visitor() as http:
        with fleet.client() as client:
            box = client.sandbox(**SMALL)
            box.exec(SERVE)
            url = box.url(8000)
        fleet.cli("down", check=True)
        with Embedded(tmp_path, pool_size=0, idle_stop=QUIET).client() as client:
            time.sleep(3 * QUIET)  # nothing must happen, so there is no event to wait for
            assert http.get(url).text == "hello\n"
            client.get_sandbox(box.id).freeze()
            client.get_sandbox(box.id).revoke_urls()
        wait_until(lambda: not processes_in(tmp_path), "the fleet to stop", 60)
