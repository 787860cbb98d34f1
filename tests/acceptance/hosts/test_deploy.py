"""Quick checks of the deployment files. In place of Docker, the services run directly, on loopback.

tests/testhost/deploy runs them under Docker and systemd.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import redis

from sandfleet import Client
from sandfleet_templates.system import PROGRAMS
from tests.support.cluster import SMALL, clean_environment, processes_in
from tests.support.internet import need_network
from tests.support.processes import Service, free_port, scaled
from tests.support.s3 import TOOLS, find_tool

ROOT = Path(__file__).resolve().parents[3]
INFRA = ROOT / "infra"
BIN = Path(sys.executable).parent
PATH = os.pathsep.join(map(str, [BIN, INFRA, os.environ["PATH"], TOOLS]))
DOCKERFILE = (INFRA / "Dockerfile").read_text()
SECRETS = ["REDIS_PASSWORD", "S3_SECRET_KEY", "SANDFLEET_FLEET_KEY"]
EMULATED = {"SANDFLEET_ACCEL": "tcg", "SANDFLEET_POOL_SIZE": "0"}


def tool(name):
    return find_tool(name) or pytest.skip(f"{name} is not installed; infra/test installs it where it can")


def run(*argv, env=None, check=True):
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=scaled(600))
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def assignments(text):
    return dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))


def render(project, **variables):
    """The compose file, with the `.env` in `project`."""
    argv = [tool("docker-compose"), "-f", ROOT / "docker-compose.yml", "--project-directory", project]
    env = {"HOME": str(project), **variables}
    return run(*argv, "config", "--format", "json", env=env, check=False)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    run(INFRA / "make-env", folder / ".env")
    return folder


@pytest.fixture(scope="module")
def services(project):
    done = render(project)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_make_env_adds_only_what_is_missing_and_keeps_it_private(tmp_path):
    (file := tmp_path / ".env").write_text("REDIS_PASSWORD=mine")
    run(INFRA / "make-env", file)
    first = file.read_text()
    run(INFRA / "make-env", file)
    values = assignments(first)
    assert file.read_text() == first
    assert file.stat().st_mode & 0o777 == 0o600
    assert values["REDIS_PASSWORD"] == "mine"
    assert len(values["S3_SECRET_KEY"]) == 64
    assert values["S3_SECRET_KEY"] != values["SANDFLEET_FLEET_KEY"]


@pytest.mark.parametrize("missing", SECRETS)
def test_a_missing_secret_is_an_error_that_says_how_to_make_it(tmp_path, missing):
    done = render(tmp_path, **{name: "x" * 32 for name in SECRETS if name != missing})
    assert done.returncode != 0
    assert re.search(f"{missing} .*infra/make-env", done.stderr)


def test_only_the_server_is_published_and_only_on_loopback(services):
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])]
    assert published == [("server", "127.0.0.1")]


def test_scaled_workers_share_the_cache_but_no_name_or_home(services):
    worker, image = services["worker"], image_environment()
    sources = {volume["target"]: volume.get("source") for volume in worker["volumes"]}
    assert sources == {image["SANDFLEET_HOME"]: None, image["SANDFLEET_CACHE"]: "cache"}
    assert not {"hostname", "container_name", "SANDFLEET_NAME"} & {*worker, *worker["environment"]}


def test_the_image_has_every_package_that_setup_would_install():
    last_stage = DOCKERFILE.rpartition("\nFROM ")[2]
    installed = re.search(r"apt-get install ([^&]*)", last_stage)[1].split()
    assert set(PROGRAMS.values()) <= set(installed)


def unit_text(name):
    return (INFRA / f"systemd/sandfleet-{name}.service").read_text().replace("/opt/sandfleet/bin", str(BIN))


@pytest.mark.parametrize("name", ["server", "worker"])
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path, name):
    (unit := tmp_path / f"sandfleet-{name}.service").write_text(unit_text(name))
    # A misspelt option is only a warning, and the host's own units may have some too.
    assert unit.name not in run(tool("systemd-analyze"), "verify", unit).stderr


def test_alerts_are_valid_and_fire_when_they_should():
    run(tool("promtool"), "check", "rules", INFRA / "alerts.yml")
    run(tool("promtool"), "test", "rules", INFRA / "alerts.test.yml")


def image_environment():
    return dict(re.findall(r"^ENV (SANDFLEET_\w+)=(.*)$", DOCKERFILE, re.MULTILINE))


def with_only(capabilities, argv):
    if os.geteuid():
        return [*argv, "--without-jail"]
    kept = "".join(f",+{name.lower()}" for name in capabilities)
    return ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}", *argv]


class Process(Service):
    def __init__(self, folder, argv, env, probe=None):
        super().__init__(folder)
        self.argv, self.env, self.probe = argv, env, probe

    def wait(self):
        return self._process.wait(scaled(60))

    def _command(self):
        return self.argv

    def _environment(self):
        return self.env

    def _answers(self):
        return run(*self.probe, env=self.env, check=False).returncode == 0


class Host:
    """Stands in for Docker. Addresses move to free ports on loopback, and folders under ours."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.parts = folder, stack, {}
        self.ports = {port: str(free_port()) for port in ("6379", "8333", "8700", "8701")}

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def up(self, name, services):
        service = services[name]
        for needed in service.get("depends_on", {}):
            if needed not in self.parts:
                self.up(needed, services)
        # `flush` mounts the volume of `s3`.
        argv = self._moved("s3" if name == "flush" else name, service["command"])
        (self.folder / "s3/data").mkdir(parents=True, exist_ok=True)
        if name == "redis":
            argv += ["--bind", "127.0.0.1"]
        if name == "s3":
            argv = [tool("weed"), *argv, *self._inner_s3_ports()]
        if name == "worker":
            argv = with_only(service["cap_add"], argv)
        image = image_environment() if "build" in service else {}
        probe = service.get("healthcheck", {}).get("test", [])[1:]
        return self._start(name, argv, image | service["environment"], self._moved(name, probe))

    def _start(self, name, argv, variables, probe):
        ours = {
            key: value for key, value in clean_environment().items() if not key.lower().endswith("_proxy")
        }
        env = ours | dict(zip(variables, self._moved(name, variables.values()), strict=True)) | EMULATED
        env |= {"PATH": PATH, "HOME": str(self.folder / name), "SANDFLEET_CACHE": ours["SANDFLEET_CACHE"]}
        env["SANDFLEET_NAME"] = name  # in place of a host name of its own
        part = self.parts[name] = Process(self.folder / name, argv, env, probe)
        (part.folder / "data").mkdir(exist_ok=True)
        if probe:
            self.stack.enter_context(part)
        else:
            run(*argv, env=env)
        return part

    def _moved(self, name, words):
        def move(word):
            word = re.sub(r"\b0\.0\.0\.0\b|(?<=[@/])(redis|s3)(?=:\d)", "127.0.0.1", word)
            word = re.sub(r"\b\d{4}\b", lambda port: self.ports.get(port[0], port[0]), word)
            return re.sub(
                r"(?<![^=])/(data|var/lib/[\w-]+)$", lambda _: str(self.folder / name / "data"), word
            )

        return [move(word) for word in words]

    def _inner_s3_ports(self):
        names = [f"{part}.{kind}" for part in ("master", "volume", "filer") for kind in ("port", "port.grpc")]
        ports = {name: free_port() for name in [*names, "s3.port.grpc"]}
        self.stack.callback(_remove_sockets, [self.ports["8333"], *ports.values()])
        return [f"-{name}={port}" for name, port in ports.items()]


def _remove_sockets(ports):
    for port in ports:
        for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket.unlink(missing_ok=True)


def _end_vms(folder):
    for pid in processes_in(folder):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def host(project, services):
    with ExitStack() as stack:
        stack.callback(_end_vms, project)
        host = Host(project, stack)
        host.up("worker", services)
        yield host


@pytest.fixture(scope="module")
def token(host):
    return run("sandfleet", "token", "bootstrap", env=host.parts["server"].env).stdout.strip()


def get(url):
    return httpx.get(url, trust_env=False, timeout=scaled(30))


def test_the_workers_capabilities_are_enough_for_a_network_and_a_freeze(host, token):
    need_network()
    with Client(host.url("8700"), token=token) as fleet:
        fields = {"network": {"allow": ["a.test"]}, "after": "freeze", "priority": "low", **SMALL}
        parent = fleet.run("nslookup -type=A a.test > found", **fields)
        assert b"198.19." in fleet.run("cat found", from_=parent.id).stdout


def test_redis_is_durable_and_neither_it_nor_s3_serves_without_a_login(host):
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with redis.from_url(host.parts["server"].env["SANDFLEET_REDIS_URL"], decode_responses=True) as client:
        assert client.config_get(*wanted) == wanted
    stranger = {"PATH": PATH}
    assert "NOAUTH" in run(*host.parts["redis"].probe, env=stranger, check=False).stderr
    assert get(f"{host.url('8333')}/sandfleet").status_code == 403


def test_the_stores_files_are_written_synchronously(host, token):
    files = [path for path in (host.folder / "s3/data").rglob("*") if path.suffix in (".log", ".dat", ".idx")]
    assert files
    assert all("S" in line.split()[0] for line in run("lsattr", *files).stdout.splitlines())


def test_a_second_start_finds_the_bucket(host):
    bucket = host.parts["bucket"]
    assert "sandfleet exists" in run(*bucket.argv, env=bucket.env).stdout
