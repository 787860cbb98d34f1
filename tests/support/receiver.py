"""A webhook receiver on loopback."""

import ssl
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.internet import Running


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received[self.path].append((dict(self.headers), body))
        answers = self.server.answers[self.path]
        self.send_response(answers.pop(0) if answers else 200)
        self.send_header("location", "/elsewhere")
        self.send_header("content-length", "0")
        self.end_headers()

    do_GET = do_POST  # where a redirect may lead

    def log_message(self, *_):
        pass


class Receiver(Running, ThreadingHTTPServer):
    """Keeps the headers and body of each request by path. A path gets its `answers` in turn, then 200."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.received, self.answers = defaultdict(list), defaultdict(list)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.cert, tls.key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
