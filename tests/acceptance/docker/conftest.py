"""A fleet in a world on loopback, which has a container registry, package registries and web servers."""

import json
from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster
from tests.support.containers import busybox_image, with_host_programs
from tests.support.internet import Internet, need_network
from tests.support.package_cache import HOSTS
from tests.support.registries import SUITE, Registries
from tests.support.token_registry import TokenRegistry

KEY, PLAIN = "the-brokered-key", 'a "plain" $value\\n\nof two lines'
# A whole distribution would take minutes to unpack under emulation.
_TOOLS = ("/usr/bin/curl", "/usr/bin/apt-get", "/usr/lib/apt/methods/http", "/usr/lib/apt/methods/store")
_TOOLS += ("/usr/bin/dpkg", "/usr/share/dpkg/cputable", "/usr/share/dpkg/tupletable")
_APT_FILES = {
    "etc/apt/sources.list": f"deb [trusted=yes] http://any.test/debian {SUITE} main\n",
    "etc/ssl/certs/ca-certificates.crt": "",
    **dict.fromkeys(("var/lib/dpkg/status", "var/lib/apt/lists/lock", "var/cache/apt/archives/lock"), ""),
}


class World(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.internet = self.enter_context(Internet(folder / "internet"))
        self.mirror = self.enter_context(Registries())
        self.mirror.add_wheel("tiny", "1.0")
        self.mirror.add_deb("tiny", "1.0")
        self.hub = self.enter_context(TokenRegistry(folder))
        self.busybox = busybox_image(folder / "busybox")
        for name in ("busybox:1", "busybox:2", "other:1"):
            self.hub.push(self.busybox, name)
        self.hub.push(with_host_programs(busybox_image(folder / "tools", _APT_FILES), *_TOOLS), "tools:1")
        self.settings = self.mirror.settings | self.internet.settings
        self.settings["registries"] = json.dumps(self.hub.settings(url="https://images.test")["registries"])
        self.settings["package_hosts"] = json.dumps(HOSTS)


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    need_network()
    with World(tmp_path_factory.mktemp("world")) as world:
        yield world


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, world):
    with Cluster(tmp_path_factory.mktemp("docker"), **world.settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=4, memory="6G")
        yield cluster


@pytest.fixture(scope="package")
def fleet(cluster):
    """All tests are one tenant's, since each tenant has a base snapshot of its own."""
    cluster.add_tenant("team", policy={"packages": {"deny": ["hub:busybox==2"]}})
    admin = cluster.call("POST", "/v1/tokens", json={"tenant": "team", "roles": ["admin"]})["token"]
    with cluster.client(token=admin) as client:
        client.set_secret("PLAIN", PLAIN)
        client.set_secret("KEY", KEY, hosts=["api.test"])
        yield client
