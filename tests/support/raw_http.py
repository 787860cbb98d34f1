"""HTTP over bare sockets to a server on loopback, for clients that misbehave or must cost little."""

import asyncio
import json
import re
import select
import socket
from contextlib import suppress


def request(method, path, token=None, body=b"", *, length=None):
    head = [f"{method} {path} HTTP/1.1", "host: fleet.test", "content-type: application/json"]
    head += [f"content-length: {length or len(body)}", *([f"authorization: Bearer {token}"] if token else [])]
    return "\r\n".join([*head, "", ""]).encode() + body


class Connection:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port):
        return cls(*await asyncio.open_connection("127.0.0.1", port, limit=2**22))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._writer.transport.abort()

    async def ask(self, request):
        """The status, and the body as it was sent."""
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        if length := re.search(rb"content-length: (\d+)", head):
            return int(head[9:12]), await self._reader.readexactly(int(length[1]))
        return int(head[9:12]), await self._reader.readuntil(b"\r\n0\r\n\r\n")


def stalled_socket(port, sent):
    """It sends this, and then neither sends nor reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**18)
    client.connect(("127.0.0.1", port))
    with suppress(ConnectionError):
        client.sendall(sent)
    return client


def is_dropped(client):
    """Whether the server has closed it. This reads nothing."""
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


def invalid_bodies():
    """Paths below /v1 with bodies of about 900 KB, by what is wrong with them."""
    keys = {f"{n:016x}": 1 for n in range(43_000)}
    hosts = {"job": {"command": "true", "network": {"allow": ["a-long-name.test"] * 256}}}
    bodies = {
        "very many wrong items": ("/jobs", {"command": [None] * 180_000}),
        "many wrong items": ("/jobs", {"command": [["abcde"]] * 49_000 + ["x" * 400_000]}),
        "a wrong last item": ("/jobs", {"command": ["abcdefg"] * 90_000 + [None]}),
        "many empty lists": ("/sandboxes", {"secrets": [[]] * 300_000}),
        "many unknown keys": ("/sandboxes", keys),
        "many wrong values": ("/jobs", {"command": "true", "env": dict.fromkeys(keys)}),
        "many wrong ids": ("/jobs/wait", {"ids": ["x" * 900] * 1000}),
        "many wrong jobs": ("/jobs/check", {"items": [{"job": {"x" * 1800: 1}}] * 500}),
        "a wrong last job": ("/jobs/check", {"items": [hosts] * 180 + [None]}),
        "a wrong recipe": (
            "/templates/app/builds",
            {"recipe": {"dockerfile": "", "start": [[]] * 1000, "args": keys}},
        ),
    }
    found = {
        name: (path, json.dumps(body, separators=(",", ":")).encode())
        for name, (path, body) in bodies.items()
    }
    return found | {"deep nesting": ("/batches", b"[" * 90_000 + b" " * 810_000)}
