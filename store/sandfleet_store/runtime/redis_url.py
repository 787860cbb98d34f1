"""One URL for Redis, turned into a client for the ledger and into settings for Celery.

redis://[[user]:password@]host[:port][/db]
rediss://[[user]:password@]host[:port][/db][?ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE]
unix://[[user]:password@]/path[?db=N]
sentinel://[[user]:password@]host[:port],.../master_name[/db][?sentinel_password=...&tls=true]
"""

import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from redis.asyncio import Connection, Redis, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import Sentinel

from sandfleet.errors import InvalidRequest

from . import redis_pool
from .redis_pool import OUTAGE as OUTAGE

_POOL_SIZE = 128
_POOL_WAIT = 60.0
_IDLE_BEFORE_PING = 10
_SHORTEST_READ_TIMEOUT = 2.0  # leaves room for a blocking read of one second
_SENTINEL_TIMEOUT = 2.0  # a silent sentinel only delays asking the next one
_BROKER_TIMEOUT = 5.0

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = {
    "redis": ("db",),
    "rediss": ("db", *_TLS_FILES),
    "unix": ("db",),
    "sentinel": ("db", "sentinel_password", "tls", *_TLS_FILES),
}
_URL = re.compile(r"(\w+)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?")


@dataclass(frozen=True)
class _Target:
    scheme: str
    hosts: list[tuple[str, int]]
    name: str  # the socket's path, or the master's name
    db: int
    tls: dict[str, Any]  # redis-py's ssl_* arguments; empty without TLS
    username: str | None
    password: str | None = field(repr=False)
    sentinel_password: str | None = field(repr=False)


def connect(url: str, *, timeout: float = 5.0) -> Redis:
    """Return a client that connects on first use and never sends a command twice.

    A call that raises one of `OUTAGE` may or may not have taken effect.
    """
    target = _parse_usable(url)
    options = _connection_options(timeout) | target.tls
    options |= {"db": target.db, "username": target.username, "password": target.password}
    options["redis_connect_func"] = redis_pool.connect_to_master
    if target.scheme == "unix":
        return Redis.from_pool(redis_pool.AddressPool(redis_pool.UnixConnection, path=target.name, **options))
    if target.scheme == "sentinel":
        options["ssl"] = bool(target.tls)
        sentinels = _sentinels(target, timeout)
        return Redis.from_pool(redis_pool.SentinelPool(target.name, sentinels, **options))  # type: ignore[no-untyped-call]
    [(host, port)] = target.hosts
    kind = redis_pool.TlsConnection if target.tls else redis_pool.TcpConnection
    return Redis.from_pool(redis_pool.AddressPool(kind, host=host, port=port, **options))


def broker_settings(url: str) -> dict[str, Any]:
    """Return the Celery configuration for the same Redis. It contains the password."""
    target = _parse_usable(url)
    timeouts = {"socket_timeout": _BROKER_TIMEOUT, "socket_connect_timeout": _BROKER_TIMEOUT}
    transport: dict[str, Any] = {
        **timeouts,  # kombu has none by default, and would wait on a silent Redis for ever
        "socket_keepalive": True,
        "health_check_interval": _IDLE_BEFORE_PING,
    }
    if target.scheme == "sentinel":
        transport["master_name"] = target.name
        transport["sentinel_kwargs"] = {
            **dict.fromkeys(timeouts, _SENTINEL_TIMEOUT),
            **target.tls,
            "ssl": bool(target.tls),
            "password": target.sentinel_password,
        }
    return {
        "broker_url": _broker_url(target),
        "broker_transport_options": transport,
        "broker_use_ssl": target.tls or False,
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        # A demoted master answers READONLY, which Celery takes for a fatal channel error.
        "broker_channel_error_retry": True,
        # Otherwise every reconnect lowers the number of messages that a worker will take.
        "worker_enable_prefetch_count_reduction": False,
    }


def redact(url: str) -> str:
    """Return the URL without its passwords and options, for logs and errors. Never raises."""
    try:
        target = _parse(url)
    except InvalidRequest:
        return "(an invalid Redis URL)"  # any part of it could be a misplaced password
    login = _login(target.username, target.password and "***", safe="*")
    if target.scheme == "unix":
        return f"unix://{login}{target.name}?db={target.db}"
    master = f"/{target.name}" if target.name else ""
    return f"{target.scheme}://{login}{','.join(map(address, target.hosts))}{master}/{target.db}"


def servers(url: str) -> list[tuple[str, int]]:
    """The hosts and ports that the URL names: one Redis, several sentinels, or none for a socket."""
    return _parse(url).hosts


def _connection_options(timeout: float) -> dict[str, Any]:
    # A connection made by a pool has no retries unless it is given some.
    return {
        "max_connections": _POOL_SIZE,
        "timeout": _POOL_WAIT,
        "socket_connect_timeout": timeout,
        "socket_timeout": max(timeout, _SHORTEST_READ_TIMEOUT),
        "health_check_interval": _IDLE_BEFORE_PING,
        "protocol": 2,
        "driver_info": None,  # after a stall, a ping between the two commands that send it gets their reply
    }


def _sentinels(target: _Target, timeout: float) -> Sentinel:
    options = _connection_options(min(timeout, _SENTINEL_TIMEOUT)) | target.tls
    options["password"] = target.sentinel_password
    options["connection_class"] = SSLConnection if target.tls else Connection
    sentinels = Sentinel([])
    sentinels.sentinels = [
        Redis.from_pool(redis_pool.RedisPool(host=host, port=port, **options)) for host, port in target.hosts
    ]
    return sentinels


def _broker_url(target: _Target) -> str:
    login = _login(target.username, target.password)
    if target.scheme == "unix":
        return f"redis+socket://{login}{quote(target.name)}?virtual_host={target.db}"
    return ";".join(f"{target.scheme}://{login}{address(host)}/{target.db}" for host in target.hosts)


def _login(username: str | None, password: str | None, safe: str = "") -> str:
    if not username and not password:
        return ""
    return f"{quote(username or '', safe='')}:{quote(password or '', safe=safe)}@"


def address(host: tuple[str, int]) -> str:
    name, port = host
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def _invalid(problem: str) -> InvalidRequest:
    # No part of the URL is quoted: an unescaped password can end up in any of them.
    return InvalidRequest(
        f"The Redis URL is invalid: {problem}. In a password, write '/' as %2F, '?' as %3F, "
        "'&' as %26 and '%' as %25."
    )


def _parse_usable(url: str) -> _Target:
    target = _parse(url)
    for option in _TLS_FILES:
        if option in target.tls and not os.access(target.tls[option], os.R_OK):
            raise InvalidRequest(f"Cannot read {target.tls[option]}, the {option} of the Redis URL.")
    return target


def _parse(url: str) -> _Target:
    """redis-py reads the login and each server. It knows no sentinel://, so the URL is first split here.

    The checks are for mistakes that it would accept, such as a missing host or a misspelt database.
    """
    # Unescaped, a '+' in an option would become a space, and a '#' would end the URL.
    match = _URL.fullmatch(url.strip().replace("+", "%2B").replace("#", "%23"))
    if not match or match[1] not in _OPTIONS:
        raise _invalid("it must start with redis://, rediss://, unix:// or sentinel://")
    scheme, login, hosts, path, query = match.groups("")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if not options.keys() <= set(_OPTIONS[scheme]):
        raise _invalid(f"the only options of {scheme}:// are {', '.join(_OPTIONS[scheme])}")
    name, db = "", path.strip("/")
    if scheme == "unix":
        if hosts or not db:
            raise _invalid("it needs a socket with an absolute path, as in unix:///run/redis.sock")
        name, db = path, ""
    elif scheme == "sentinel":
        name, _, db = db.partition("/")
        if not name or "@" in name:
            raise _invalid("it needs the master's name, as in sentinel://host:26379/name")
    if not re.fullmatch(r"[0-9]{1,9}", db := db or options.get("db", "0")):
        raise _invalid("the database must be a number")
    if login and ":" not in login:
        raise _invalid("a password needs a colon before it, as in redis://:password@host")
    listed = {"unix": [], "sentinel": hosts.split(",")}.get(scheme, [hosts])
    account = parse_url(f"redis://{quote(login, safe='%:')}@")
    return _Target(
        scheme=scheme,
        hosts=[_parse_server(each, 26379 if scheme == "sentinel" else 6379) for each in listed],
        name=unquote(name),
        db=int(db),
        tls=_parse_tls(scheme, options),
        username=account.get("username"),
        password=account.get("password"),
        sentinel_password=options.get("sentinel_password"),
    )


def _parse_server(text: str, default_port: int) -> tuple[str, int]:
    with suppress(KeyError, ValueError):
        server = parse_url(f"redis://{text}")
        if re.fullmatch(r"[\w.:-]+", server["host"]) and (port := server.get("port", default_port)):
            return server["host"], port
    raise _invalid("a server must be written as host or host:port, with a port between 1 and 65535")


def _parse_tls(scheme: str, options: dict[str, str]) -> dict[str, Any]:
    files = {name: options[name] for name in _TLS_FILES if name in options}
    wanted = options.get("tls", "true" if scheme == "rediss" else "false")
    if wanted not in ("true", "false"):
        raise _invalid("tls must be true or false")
    if wanted == "false":
        if files:
            raise _invalid("certificates are of no use without tls=true")
        return {}
    if "ssl_keyfile" in files and "ssl_certfile" not in files:
        raise _invalid("ssl_keyfile needs ssl_certfile")
    return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **files}
