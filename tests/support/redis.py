"""Real Redis servers for tests and benchmarks."""

from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import Service, free_port, scaled, wait_until
from tests.support.relay import Relay


class RedisServer(Service):
    """One redis-server. `tls` takes `Certificates`, and then clients must show one too."""

    def __init__(
        self,
        folder,
        *,
        unix=False,
        tls=None,
        password=None,
        bind="127.0.0.1",
        appendonly=True,
        replica_of=None,
        cluster=False,
        program="redis-server",
    ):
        super().__init__(folder)
        self.socket = self.folder.absolute() / "redis.sock" if unix else None
        self.port = None if unix else free_port()
        self.tls = tls
        self.password = password
        self.bind = bind
        self.appendonly = appendonly
        self.replica_of = replica_of
        self.cluster = cluster
        self.program = program

    @property
    def url(self):
        login = _login(self.password)
        if self.socket:
            return f"unix://{login}{quote(str(self.socket))}?db=0"
        if self.tls:
            return f"rediss://{login}{self.bind}:{self.port}/0?{_query(_tls_files(self.tls))}"
        return f"redis://{login}{self.bind}:{self.port}/0"

    def client(self):
        """Return a blocking client, for looking behind the product's back."""
        options = {"password": self.password, "socket_timeout": scaled(10), "retry": Retry(NoBackoff(), 0)}
        if self.socket:
            return redis.Redis(unix_socket_path=str(self.socket), **options)
        if self.tls:
            options |= {"ssl": True, "ssl_check_hostname": False, **_tls_files(self.tls)}
        return redis.Redis(self.bind, self.port, **options)

    def _command(self):
        # Redis and Sentinel rewrite this file as roles change, so a restart keeps it.
        config = self.folder.absolute() / f"redis-{self.port or 'unix'}.conf"
        if not config.exists():
            lines = [*self._listener_config(), *self._role_config()]
            config.write_text(
                "".join(f"{name} {' '.join(map(_quoted, values))}\n" for name, *values in lines)
            )
        return [self.program, str(config)]

    def _listener_config(self):
        if self.password:
            yield "requirepass", self.password
        if self.socket:
            yield "port", 0
            yield "unixsocket", self.socket
            return
        yield "bind", self.bind
        yield "protected-mode", "no"  # it would refuse clients in a test's network namespace
        yield "port", 0 if self.tls else self.port
        if self.tls:
            yield "tls-port", self.port
            yield "tls-ca-cert-file", self.tls.ca
            yield "tls-cert-file", self.tls.cert
            yield "tls-key-file", self.tls.key
            yield "tls-replication", "yes"

    def _role_config(self):
        yield "save", ""
        yield "appendonly", "yes" if self.appendonly else "no"
        yield "appendfsync", "always"
        yield "repl-diskless-sync-delay", 0
        if self.password:
            yield "masterauth", self.password
        if self.cluster:
            yield "cluster-enabled", "yes"
            yield "cluster-port", free_port()
        if self.replica_of:
            yield "replicaof", self.replica_of.bind, self.replica_of.port

    def _answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except (redis.ConnectionError, redis.TimeoutError):
            return False


def wait_for_replica(master):
    """Until a replica has all that was written so far."""
    with master.client() as client:
        client.publish("sandfleet-test-barrier", "")  # WAIT covers only its own connection's writes
        wait_until(lambda: client.wait(1, 1000), "the replica to acknowledge")


class _Sentinel(RedisServer):
    def __init__(self, folder, master, password, down_after):
        super().__init__(folder, tls=master.tls, password=password, bind=master.bind)
        self._master = master
        self._down_after = down_after

    def _command(self):
        return [*super()._command(), "--sentinel"]

    def _role_config(self):
        name = SentinelGroup.name
        yield "sentinel", "monitor", name, self._master.bind, self._master.port, 2
        yield "sentinel", "down-after-milliseconds", name, int(scaled(self._down_after) * 1000)
        yield "sentinel", "failover-timeout", name, int(scaled(3000))
        if self._master.password:
            yield "sentinel", "auth-pass", name, self._master.password


class _MovableRelay(Relay):
    def lead_to(self, port):
        """New connections go there, and open ones stay where they are, as after a change of DNS."""
        self._target = ("127.0.0.1", port)


class ForwardedPair:
    """A master and a replica behind one address, as a managed service has them, with no sentinel."""

    def __init__(self, folder):
        self.old = RedisServer(Path(folder) / "old")
        self.new = RedisServer(Path(folder) / "new", replica_of=self.old)

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.old)
            stack.enter_context(self.new)
            self._relay = stack.enter_context(_MovableRelay(self.old.port))
            self.url = f"redis://127.0.0.1:{self._relay.port}/0"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def swap_roles(self):
        """The old master stays up and keeps its connections. It gets no more writes from the new one."""
        with self.old.client() as old, self.new.client() as new:
            wait_for_replica(self.old)
            old.client_pause(int(scaled(60_000)), all=False)
            offset = old.info("replication")["master_repl_offset"]
            wait_until(lambda: new.info("replication")["master_repl_offset"] >= offset, "the last writes")
            new.replicaof("no", "one")
            old.replicaof("127.0.0.1", free_port())
            old.client_unpause()

    def move_address(self):
        self._relay.lead_to(self.new.port)


class SentinelGroup:
    """A master, a replica and three sentinels, which fail over once it is silent for `down_after` s."""

    name = "sandfleet"

    def __init__(
        self, folder, *, tls=None, password=None, sentinel_password=None, bind="127.0.0.1", down_after=2.0
    ):
        folder = Path(folder)
        first = RedisServer(folder / "a", tls=tls, password=password, bind=bind)
        second = RedisServer(folder / "b", tls=tls, password=password, bind=bind, replica_of=first)
        self.servers = [first, second]
        self.sentinels = [
            _Sentinel(folder / f"sentinel{n}", first, sentinel_password, down_after) for n in range(3)
        ]

    def __enter__(self):
        with ExitStack() as stack:
            for server in self.servers:
                stack.enter_context(server)
            # A sentinel that misses the replica at its first look takes ten seconds to look again.
            wait_until(self._replicating, "the replica to catch up")
            for sentinel in self.sentinels:
                stack.enter_context(sentinel)
            wait_until(self._watching, "the sentinels to find each other and the replica", 60)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def url(self):
        server, sentinel = self.servers[0], self.sentinels[0]
        options = {"sentinel_password": sentinel.password} if sentinel.password else {}
        if server.tls:
            options |= {"tls": "true", **_tls_files(server.tls)}
        hosts = ",".join(f"{each.bind}:{each.port}" for each in self.sentinels)
        return f"sentinel://{_login(server.password)}{hosts}/{self.name}/0?{_query(options)}".removesuffix(
            "?"
        )

    def kill_master(self):
        """Kill the master once the replica has all that was written so far, and return it."""
        master = self.wait_for_master()
        wait_until(self._replicating, "the replica to catch up")
        wait_for_replica(master)
        master.kill()
        return master

    def wait_for_master(self):
        """Return the running server that all running sentinels call the master."""
        return wait_until(self._agreed_master, "the sentinels to agree on a master", 90)

    def _agreed_master(self):
        ports = {view["port"] for view in self._ask(lambda client: client.sentinel_master(self.name))}
        return next((server for server in self.servers if server.running and ports == {server.port}), None)

    def _replicating(self):
        for server in self.servers:
            with server.client() as client:
                if client.info("replication").get("master_link_status") == "up":
                    return True
        return False

    def _watching(self):
        views = self._ask(lambda client: client.sentinel_master(self.name))
        return all(view["num-other-sentinels"] == 2 and view["num-slaves"] == 1 for view in views)

    def _ask(self, question):
        for sentinel in self.sentinels:
            if sentinel.running:
                with sentinel.client() as client:
                    yield question(client)


def _login(password):
    return f":{quote(password, safe='')}@" if password else ""


def _query(options):
    return urlencode(options, quote_via=quote)


def _tls_files(tls):
    return {"ssl_ca_certs": str(tls.ca), "ssl_certfile": str(tls.cert), "ssl_keyfile": str(tls.key)}


def _quoted(value):
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
