"""Sandfleet as its users run it: the embedded fleet, or servers and workers as separate processes."""

import json
import os
import re
import secrets
import signal
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from sandfleet import Client
from sandfleet.models.local import config
from sandfleet_workers.jail import cgroups
from tests.support.bases import borrow_bases, lend_bases
from tests.support.processes import Service, free_port, scaled, wait_until
from tests.support.redis import RedisServer

SANDFLEET = [sys.executable, "-m", "sandfleet_cli"]
# A small guest on the BusyBox template, which starts soonest.
SMALL = {"template": "base", "memory": "128M", "disk": "256M"}
SMALL_FLAGS = ["-t", "base", "--memory", "128M", "--disk", "256M"]


def variables(**settings):
    return {f"SANDFLEET_{name.upper()}": str(value) for name, value in settings.items()}


def clean_environment(**settings):
    """Ours, less what could point the product at a real fleet or a real cloud."""
    foreign = ("SANDFLEET_", "AWS_", "OTEL_", "TRACEPARENT", "TRACESTATE", "CI", "GITHUB_")
    kept = ("SANDFLEET_DEADLINE_SCALE", "SANDFLEET_MIRROR", "SANDFLEET_FIRECRACKER", "SANDFLEET_JAILER")
    ours = {name: value for name, value in os.environ.items() if name in kept or not name.startswith(foreign)}
    own = variables(**{"cache": config.cache(), "config": os.devnull, "prewarm": ",", **settings})
    return {**ours, "AWS_EC2_METADATA_DISABLED": "true", **own}


def sandfleet(*arguments, env, check=False, timeout=300, **options):
    """Run the command line to its end. Its output is bytes."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    argv = [*SANDFLEET, *map(str, arguments)]
    done = subprocess.run(argv, env=env, capture_output=True, timeout=scaled(timeout), **options)
    assert not check or done.returncode == 0, done.stderr.decode()
    return done


def processes_in(folder):
    """The live processes that work in `folder` or were given it, as {pid: command line}."""
    found, wanted = {}, os.fsencode(folder)
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            argv = (entry / "cmdline").read_bytes()
            homes = [
                v for v in (entry / "environ").read_bytes().split(b"\0") if v.startswith(b"SANDFLEET_HOME=")
            ]
            places = [os.readlink(os.fsencode(entry / "cwd")), *(home.partition(b"=")[2] for home in homes)]
            # Firecracker's jailer leaves it another root, and only the name of its folder.
            if named := re.search(rb"\0--id\0sandfleet-(\w+)\0", argv):
                places += map(os.fsencode, Path(folder).glob(f"**/vms/{named[1].decode()}"))
            if argv and any((place + b"/").startswith(wanted + b"/") for place in places):
                found[int(entry.name)] = argv.replace(b"\0", b" ").decode(errors="replace")
    return found


def vms_in(home):
    """The process ids of the VMMs of the worker with this home, pooled ones too."""
    found = processes_in(Path(home) / "worker")
    return {pid for pid, argv in found.items() if "qemu-system" in argv or "--api-sock" in argv}


def _end_strays(folder):
    """Only a failed test or a killed worker leaves any. They are ours: nothing else uses the folder."""
    for pid in processes_in(folder):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for vm in Path(folder).glob("**/worker/machines/vms/*"):
        cgroups.remove_recorded(vm)


class Embedded:
    """An embedded fleet in a home of its own. It starts on demand."""

    def __init__(self, home, *, share_bases=False, **settings):
        self.home, self.share_bases = Path(home), share_bases
        self.env = clean_environment(home=self.home, **settings)

    def __enter__(self):
        if self.share_bases:
            borrow_bases(self.home)
        return self

    def __exit__(self, *_):
        try:
            self.cli("down")
            if self.share_bases:
                lend_bases(self.home)
        finally:
            _end_strays(self.home)

    def cli(self, *arguments, **options):
        return sandfleet(*arguments, env=self.env, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", check=True, **options).stdout)

    def client(self, kind=Client):
        """A client of this fleet, which is started first, with these settings and not ours."""
        self.cli("up", check=True)
        ours = dict(os.environ)
        try:
            os.environ.clear()
            os.environ.update(self.env)
            return kind()
        finally:
            os.environ.clear()
            os.environ.update(ours)


class _Part(Service):
    def __init__(self, cluster, name, settings, prefix):
        super().__init__(cluster.folder / name)
        self.cluster, self.name, self.prefix = cluster, name, list(prefix)
        self.home = self.folder / "home"
        self.settings = {"home": self.home, **settings}

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=60):
        return self._process.wait(scaled(timeout))

    def events(self):
        """Its log so far."""
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def _environment(self):
        return {**self.cluster.env, **variables(**self.settings)}


class Server(_Part):
    def __init__(self, cluster, name, settings, prefix=(), tls=None):
        super().__init__(cluster, name, settings, prefix)
        self.port, self.tls = free_port(), tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            self.settings |= {"tls_cert": tls.cert, "tls_key": tls.key}

    def http(self, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.tls:
            trust.load_verify_locations(self.tls.ca)
        return httpx.Client(
            base_url=self.url, headers=headers, verify=trust, timeout=scaled(60), trust_env=False
        )

    def _command(self):
        return [*self.prefix, *SANDFLEET, "server", "--listen", f"127.0.0.1:{self.port}"]

    def _answers(self):
        with suppress(httpx.TransportError), self.http() as http:
            return http.get("/healthz").is_success
        return False


class Worker(_Part):
    """Starting it returns when it is consuming."""

    def vms(self):
        return vms_in(self.home)

    def stop(self):
        """At once, as a test's end wants it. Send SIGTERM to see it drain."""
        if self.running:
            self.signal(signal.SIGQUIT)
        super().stop()
        if self.cluster.share_bases:
            lend_bases(self.home)

    def _command(self):
        if self.cluster.share_bases and not self.home.exists():
            borrow_bases(self.home)
        self._seen = self.log.read_text().count('"consuming"') if self.log.exists() else 0
        return [*self.prefix, *SANDFLEET, "worker", "--name", self.name]

    def _answers(self):
        return self.log.read_text().count('"consuming"') > self._seen


class Cluster:
    """Servers and workers around a real Redis, by default its own, and a folder or `s3` as their store.

    Keywords are settings. `prefix` is put before a part's command, to run it in a namespace, say.
    """

    def __init__(self, folder, *, redis=None, s3=None, share_bases=True, **settings):
        self.share_bases = share_bases
        self.folder = Path(folder)
        self._stack = ExitStack()
        self._own_redis = redis is None
        self.redis = redis or RedisServer(self.folder / "redis")
        self.store_url = s3.url(secrets.token_hex(4)) if s3 else (self.folder / "objects").as_uri()
        defaults = {"accel": "tcg", "pool_size": 0, "retry_backoff": 0.1, "log_format": "json", "disk": "64G"}
        defaults["priming"] = False
        defaults["require_jail"] = False  # workers still use every layer that works
        shared = {
            "redis_url": self.redis.url,
            "store_url": self.store_url,
            "fleet_key": secrets.token_hex(32),
        }
        self.env = {**clean_environment(**{**defaults, **shared, **settings}), **(s3.env if s3 else {})}
        self.servers, self.workers = [], []

    def __enter__(self):
        with ExitStack() as stack:
            if self._own_redis:
                stack.enter_context(self.redis)
            self.token = sandfleet("token", "bootstrap", env=self.env, check=True).stdout.decode().strip()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_server(self, *, prefix=(), tls=None, **settings):
        return self._add(self.servers, Server(self, f"server-{len(self.servers) + 1}", settings, prefix, tls))

    def add_worker(self, name=None, *, prefix=(), **settings):
        return self._add(
            self.workers, Worker(self, name or f"worker-{len(self.workers) + 1}", settings, prefix)
        )

    def _add(self, parts, part):
        parts.append(part)
        self._stack.callback(_end_strays, part.folder)
        self._stack.callback(part.stop)
        return part.start()

    def client(self, server=0, *, token=None, kind=Client, **options):
        server = self.servers[server]
        return kind(server.url, token=token or self.token, ca_file=server.tls and server.tls.ca, **options)

    def call(self, method, path, **request):
        """A request by the operator, which must succeed."""
        server = next(server for server in self.servers if server.running)
        with server.http(self.token) as http:
            response = http.request(method, path, **request)
        assert response.is_success, response.text
        return response.json()

    def cli(self, *arguments, token=None, **options):
        env = clean_environment(url=self.servers[0].url, token=token or self.token)
        return sandfleet(*arguments, env=env, **options)

    def add_tenant(self, name, **rules):
        """Return a token of the new tenant."""
        self.call("PATCH", f"/v1/tenants/{name}", json=rules)
        return self.call("POST", "/v1/tokens", json={"tenant": name})["token"]

    def worker_status(self, name):
        return next(
            (found for found in self.call("GET", "/v1/workers")["workers"] if found["name"] == name), None
        )


def wait_for_output(job, text, timeout=120):
    """Wait until the job's latest attempt has printed `text`."""
    wait_until(
        lambda: text in b"".join(chunk.data for chunk in job.logs()), f"{job} to print {text}", timeout
    )
