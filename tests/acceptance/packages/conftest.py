"""A fleet whose upstream is a mirror with paths of its own, and a server that poses as the public registries.

A job whose `allow` grants the public names reaches that server directly, and so stands for a laptop.
"""

import json
import re
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from sandfleet_store.runtime.settings import Settings
from sandfleet_templates.stock import ensure_stock
from sandfleet_workers.network.packages.upstreams import host_apt, tool_defaults
from tests.support.cluster import Cluster
from tests.support.internet import Names, Web, loopback_address, need_network
from tests.support.registries import Files, Registries, npm_tarball, publish_npm, publish_python, wheel
from tests.support.tls import make_certificates

CHECKOUT = Path(__file__).parents[3]


class World(ExitStack):
    def __init__(self, folder):
        super().__init__()
        settings = Settings.load()
        ensure_stock("code", settings.cache, mirror=settings.mirror)
        self.pypi, self.node = tool_defaults.pip(settings), tool_defaults.corepack(settings)
        self.debian = httpx.URL(dict(reversed(host_apt.built_in()))["debian"]).host
        hosts = [*(httpx.URL(url).host for url in (*self.pypi, *self.node)), "downloads.test"]
        self.laptop = {"allow": hosts}
        self.mirror = self.enter_context(Registries())
        address, tls = loopback_address(), make_certificates(folder, *hosts)
        self.public = Web(address, 443, tls, Files)
        self.public.files, self.public.login = {}, None
        self.enter_context(self.public)
        names = self.enter_context(Names())
        names.addresses = dict.fromkeys(hosts, address)
        self.settings = self.mirror.settings | {
            "egress_allow": "127.0.0.0/8",
            "egress_resolvers": f"127.0.0.1:{names.port}",
            "egress_ca_file": tls.ca,
            "registries": json.dumps(self._added()),
        }

    def add_wheel(self, name, version, requires=()):
        file, data = f"{name}-{version}-py3-none-any.whl", wheel(name, version, requires=requires)
        publish_python(self.public.files, "/simple", f"{self.pypi.files}packages", name, file, data)
        publish_python(self.mirror.files, "/simple", f"{self.mirror.url}/store/python", name, file, data)
        return data

    def add_npm(self, name, version, data=None):
        data = data or npm_tarball(name, version)
        publish_npm(self.public.files, self.node.npm.rstrip("/"), name, version, data)
        return publish_npm(self.mirror.files, f"{self.mirror.url}/npm", name, version, data)

    def _added(self):
        """As docs/reference/packages.md has them."""
        page = (CHECKOUT / "docs/reference/packages.md").read_text()
        example = tomllib.loads(re.search(r"```toml\n(\[\[registries.*?)```", page, re.DOTALL)[1])
        for sites in example["registries"].values():
            for site in sites:
                site["upstream"] = f"{self.mirror.url}/{httpx.URL(site['url']).host}"
        return example["registries"]


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    need_network()
    with World(tmp_path_factory.mktemp("world")) as world:
        yield world


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, world):
    with Cluster(tmp_path_factory.mktemp("registries"), **world.settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=4, memory="6G")
        yield cluster


@pytest.fixture
def fleet(cluster):
    with cluster.client() as client:
        yield client
