"""A name server and a few servers on loopback, which stand for the world outside a fleet."""

import json
import os
import random
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

from sandfleet_workers.network.namespace import network_obstacle
from tests.support.tls import make_certificates

GREETING = b"220 ready\n"
_BLOCK = bytes(1 << 16)


def need_network():
    if cause := network_obstacle():
        assert os.environ.get("CI") != "true" or os.geteuid(), cause
        pytest.skip(f"guests can have no network here: {cause}")


def loopback_address():
    """One of our own, on which the web's ports are free."""
    return "127." + ".".join(str(random.SystemRandom().randrange(2, 250)) for _ in range(3))


class Running:
    daemon_threads = allow_reuse_address = True
    request_queue_size = 256

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # clients of these tests hang up at will

    @property
    def port(self):
        return self.server_address[1]


class Names(Running, socketserver.UDPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.addresses, self.asked = {}, []

    def finish_request(self, request, client):
        query = dns.message.from_wire(request[0])
        [question] = query.question
        self.asked.append(name := question.name.to_text(omit_final_dot=True))
        reply = dns.message.make_response(query)
        if name not in self.addresses:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 300, "IN", "A", self.addresses[name]))
        request[1].sendto(reply.to_wire(), client)


class Echo(Running, socketserver.ThreadingTCPServer):
    """Speaks first, as mail and database servers do."""

    def __init__(self, address):
        super().__init__((address, 0), None)
        self.connections = 0

    def finish_request(self, request, _):
        self.connections += 1
        request.sendall(GREETING)
        while data := request.recv(65536):
            request.sendall(data)


class _Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        if self.path.startswith("/bytes/"):
            size = int(self.path.removeprefix("/bytes/"))
            self._head(size)
            for start in range(0, size, len(_BLOCK)):
                self.wfile.write(_BLOCK[: size - start])
            return
        text = json.dumps(dict(self.headers)) if self.path == "/headers" else self.server.server_address[0]
        self._head(len(text) + 1)
        self.wfile.write(f"{text}\n".encode())

    do_POST = do_GET

    def _head(self, size):
        self.send_response(200)
        self.send_header("content-length", str(size))
        self.end_headers()

    def log_message(self, *_):
        pass


class Web(Running, ThreadingHTTPServer):
    """`/headers` gives the request's, `/bytes/N` so many zeros, and any other path the server's address."""

    def __init__(self, address, port=0, tls=None, handler=_Page):
        self.requests, self._context = [], None
        super().__init__((address, port), handler)
        if tls:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(tls.cert, tls.key)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # without looking its own name up

    def finish_request(self, request, client):
        if not self._context:
            return super().finish_request(request, client)
        with self._context.wrap_socket(request, server_side=True) as secured:
            return super().finish_request(secured, client)


class Proxy(Running, socketserver.ThreadingTCPServer):
    """Answers CONNECT for the names that it is given, and keeps each request's head."""

    def __init__(self, addresses):
        super().__init__(("127.0.0.1", 0), None)
        self.addresses, self.heads = addresses, []

    def finish_request(self, request, _):
        self.heads.append(head := request.recv(65536).decode())
        host, port = head.split()[1].split(":")
        if host not in self.addresses:
            return request.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        with socket.create_connection((self.addresses[host], int(port))) as server:
            request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=_copy, args=[request, server], daemon=True).start()
            return _copy(server, request)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class Internet(ExitStack):
    """All the `names` share an address. `liar.test` is there too, with no certificate."""

    def __init__(self, folder, names=("a.test", "b.test", "api.test")):
        super().__init__()
        self.address = loopback_address()
        self.tls = make_certificates(folder, *names)
        self.names = self.enter_context(Names())
        self.names.addresses = dict.fromkeys((*names, "liar.test"), self.address)
        self.http = self.enter_context(Web(self.address, 80))
        self.https = self.enter_context(Web(self.address, 443, self.tls))
        self.echo = self.enter_context(Echo(self.address))
        self.settings = {
            "egress_allow": "127.0.0.0/8",
            "egress_resolvers": f"127.0.0.1:{self.names.port}",
            "egress_proxy": "none",
            "egress_ca_file": self.tls.ca,
        }
