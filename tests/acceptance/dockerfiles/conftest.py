import gzip
import os
import subprocess
from http.server import BaseHTTPRequestHandler

import pytest

from tests.support.buildah import base_image
from tests.support.cluster import Cluster
from tests.support.dockerfile_cases import BASE, DOWNLOAD, PACKED, SECRET
from tests.support.internet import Internet, Web, need_network
from tests.support.oci import needs_image_tools, tool
from tests.support.templates import template

MODIFIED = "Sun, 09 Sep 2001 01:46:40 GMT"


class _Site(BaseHTTPRequestHandler):
    """Files, a redirect, and the repositories in the server's `folder`."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.server.requests.append((path, self.headers.get("authorization")))
        files = {"/file.txt": DOWNLOAD, "/t.tgz": gzip.compress(PACKED, mtime=0)}
        if ".git/" in path:
            self._git(path, query)
        elif path.startswith("/moved/"):
            self._answer(302, {"location": path.removeprefix("/moved")})
        else:
            self._answer(200 if path in files else 404, {"last-modified": MODIFIED}, files.get(path, b""))

    do_POST = do_GET

    def _git(self, path, query):
        env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": self.server.folder, "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
        env["CONTENT_TYPE"] = self.headers.get("content-type", "")
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = subprocess.run(["git", "http-backend"], env=env, input=sent, capture_output=True).stdout
        head, _, body = answer.partition(b"\r\n\r\n")
        headers = dict(line.split(": ") for line in head.decode().splitlines())
        self._answer(int(headers.pop("Status", "200")[:3]), headers, body)

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    need_network()
    with Internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture(scope="package")
def repositories(tmp_path_factory):
    """repository.git has the tag v1, and one more commit."""
    top = tmp_path_factory.mktemp("repositories")
    (work := top / "repository.git/docs").mkdir(parents=True)
    git = ["git", "-C", work.parent, "-c", "user.name=a", "-c", "user.email=a@example.test"]
    tool(*git, "init", "--initial-branch=main")
    (work / "tool").write_text("#!/bin/sh\n")
    (work / "tool").chmod(0o755)
    (work / "link").symlink_to("page")
    for version in ("1", "2"):
        (work / "page").write_text(version)
        tool(*git, "add", ".")
        tool(*git, "commit", "-m", version)
    tool(*git, "tag", "-a", "-m", "first", "v1", "HEAD~")
    return top


@pytest.fixture(scope="package")
def site(internet, repositories):
    with Web(internet.address, handler=_Site) as site:
        site.folder = repositories
        yield site


@pytest.fixture(scope="package")
def secure_site(internet, repositories):
    with Web(internet.address, tls=internet.tls, handler=_Site) as site:
        site.folder = repositories
        yield site


@pytest.fixture(scope="package")
def layout(tmp_path_factory):
    if needs_image_tools.args[0]:
        pytest.skip(needs_image_tools.kwargs["reason"])
    return base_image(tmp_path_factory.mktemp("base") / "layout")


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, internet, layout):
    with Cluster(tmp_path_factory.mktemp("dockerfiles"), **internet.settings) as cluster:
        cluster.add_server()
        cluster.add_worker(slots=4, memory="6G", disk="1T")
        template(cluster, "import", BASE, layout.folder)
        with cluster.client() as fleet:
            fleet.set_secret("STORED", SECRET)
        yield cluster


@pytest.fixture
def fleet(cluster):
    with cluster.client() as client:
        yield client
