"""`sandfleet e2b env` on the embedded fleet."""

import shlex

import httpx
import pytest
from e2b import AuthenticationException, Sandbox, SandboxException

from tests.support.cluster import Embedded
from tests.support.e2b import BUSYBOX, point_sdks_at
from tests.support.processes import scaled


def variables(fleet):
    lines = fleet.cli("e2b", "env", "--no-build", check=True).stdout.decode().splitlines()
    return dict(shlex.split(line)[1].split("=", 1) for line in lines)


@pytest.mark.full
def test_the_front_is_on_loopback_with_a_key_from_env_until_off(tmp_path, monkeypatch):
    with Embedded(tmp_path, share_bases=True, pool_size=0, e2b_wait=scaled(120)) as fleet:
        with fleet.client() as client:
            assert not client.e2b().enabled
        given = variables(fleet)
        url, key = given["E2B_API_URL"], given["E2B_API_KEY"]
        assert (url.rpartition(":")[0], given["E2B_SANDBOX_URL"]) == ("http://127.0.0.1", url)
        point_sdks_at(monkeypatch, url, key)
        for path, status in (("/v2/sandboxes", 401), ("/v1/sandboxes", 404)):
            assert httpx.get(url + path, trust_env=False).status_code == status
        box = Sandbox.create(**BUSYBOX, timeout=3600, request_timeout=scaled(180))
        box.commands.run("echo kept >file")

        fleet.cli("down", check=True)
        assert variables(fleet) == given
        assert box.commands.run("cat file").stdout == "kept\n"

        fleet.cli("e2b", "off", check=True)
        with pytest.raises(SandboxException, match="front is off"):
            box.get_info()
        assert variables(fleet)["E2B_API_KEY"] != key
        with pytest.raises(AuthenticationException):
            box.get_info()


def test_on_another_fleet_it_prints_its_address_and_the_token(front):
    printed = front.cli("e2b", "env", "--no-build", check=True).stdout.decode()
    assert f"E2B_API_URL={front.servers[0].url}\n" in printed
    key = printed.partition("E2B_API_KEY=")[2].strip()
    assert (key[:4], Sandbox.kill("sbx" + "0" * 25, api_key=key)) == ("e2b_", False)
    assert b"setting `e2b`" in front.cli("e2b", "off").stderr
