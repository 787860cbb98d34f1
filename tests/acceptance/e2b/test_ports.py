"""A sandbox's ports at the names that `get_host` makes."""

import httpx
import pytest
from e2b import Sandbox

from tests.support.e2b import BUSYBOX
from tests.support.processes import scaled, wait_until

# It answers with the request's head.
ECHO = r"""
echo 'printf "HTTP/1.0 200 OK\r\n\r\n"; while read -r l && [ ${#l} -gt 1 ]; do echo "$l"; done' >echo.sh
while :; do nc -l -p 8000 -e sh echo.sh; done
"""


def visit(server, host, token=None):
    headers = {"host": host} | ({"e2b-traffic-access-token": token} if token else {})
    return httpx.get(server.url, headers=headers, timeout=scaled(20), trust_env=False)


def answer(server, host, token=None):
    return wait_until(lambda: (got := visit(server, host, token)).is_success and got.text, "the port")


def test_on_a_real_fleet_a_port_needs_its_own_sandboxs_traffic_token(front, create, box):
    server, served = front.servers[0], create(network={"mask_request_host": "app.test:${PORT}"})
    served.commands.run(ECHO, background=True, timeout=0)
    host = served.get_host(8000)
    assert host == f"8000-{served.sandbox_id}.localhost:{server.port}"
    seen = answer(server, host, served.traffic_access_token)
    assert "host: app.test:8000" in seen.lower()
    assert served.traffic_access_token not in seen
    for wrong in (None, box.traffic_access_token, served._envd_access_token):
        assert visit(server, host, wrong).status_code == 403
    served.kill()
    gone = visit(server, host, served.traffic_access_token)
    assert (gone.status_code, gone.json()["sandboxId"]) == (502, served.sandbox_id)


@pytest.mark.full
def test_the_operator_can_make_ports_public_or_close_them(front):
    public, closed = front.add_server(e2b_ports="public"), front.add_server(e2b_ports="closed")
    options = {**BUSYBOX, "api_url": public.url, "lifecycle": {"on_timeout": "pause", "auto_resume": True}}
    private = {"allow_public_traffic": False}
    with Sandbox.create(**options) as box, Sandbox.create(**options, network=private) as other:
        box.commands.run(ECHO, background=True, timeout=0)
        assert "GET / " in answer(public, box.get_host(8000))
        assert visit(public, other.get_host(8000)).status_code == 403
        assert visit(closed, other.get_host(8000), other.traffic_access_token).status_code == 403
        assert visit(front.servers[0], box.get_host(8000)).status_code == 403
        box.pause()
        assert "GET / " in answer(public, box.get_host(8000))
    public.stop()
    closed.stop()
