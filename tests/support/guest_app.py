"""A web application for a guest, to be seen through a preview URL. It returns once it listens.

python3 guest_app.py PORT...
"""

import base64
import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote_to_bytes

BLOCK = bytes(range(256)) * 256


class App(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        name, _, query = self.path.partition("?")
        if self.headers["upgrade"] == "websocket":
            self.echo_bytes()
        elif name == "/raw":  # the query is the whole answer
            self.wfile.write(unquote_to_bytes(query))
        elif name == "/blocks":
            self.begin(int(query) * len(BLOCK))
            for _ in range(int(query)):
                self.wfile.write(BLOCK)
        elif name == "/silence":
            self.rfile.read()
        else:
            digest = hashlib.sha256(self.body()).hexdigest()
            headers = {name.lower(): value for name, value in self.headers.items()}
            seen = json.dumps({"line": self.requestline, "headers": headers, "body": digest}).encode()
            self.begin(len(seen))
            self.wfile.write(seen)

    do_POST = do_PUT = do_GET

    def begin(self, size):
        self.send_response(200)
        self.send_header("content-length", str(size))
        self.send_header("content-type", "text/plain")
        self.send_header("access-control-allow-origin", "*")
        self.end_headers()

    def body(self):
        if not self.headers["transfer-encoding"]:
            return self.rfile.read(int(self.headers["content-length"] or 0))
        whole = b""
        while size := int(self.rfile.readline(), 16):
            whole += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return whole

    def echo_bytes(self):
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("connection", "upgrade")
        self.send_header("upgrade", "websocket")
        self.send_header(
            "sec-websocket-accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.end_headers()
        self.close_connection = True
        while (data := self.rfile.read1(1 << 16)) and data != b"bye":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    servers = [ThreadingHTTPServer(("127.0.0.1", int(port)), App) for port in sys.argv[1:]]
    if os.fork():
        os._exit(0)
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
