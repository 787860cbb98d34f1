"""Runs in a customer's sandbox, in place of a server such as Vite's.

It serves the folder `site` on port 8000, and reloads the page over a WebSocket when a file changes.
It goes into the background once it listens, so that the sandbox can freeze.
"""

import base64
import errno
import hashlib
import os
import select
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# A socket that reconnected by itself would never let the sandbox sleep. So this one waits for the editor.
RELOADER = b"""<script>
const socket = new WebSocket(`${location.origin.replace("http", "ws")}/reload`);
socket.onopen = () => document.documentElement.dataset.live = "yes";
socket.onmessage = () => location.reload();
socket.onclose = () => addEventListener("message", () => location.reload());
</script>"""
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def versions():
    with suppress(FileNotFoundError):  # one was removed just now
        return {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    return None


class Site(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/reload":
            self.tell_of_next_change()
        elif self.path == "/":
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(Path("index.html").read_bytes() + RELOADER)
        else:
            super().do_GET()

    def tell_of_next_change(self):
        before = versions()
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.protocol_version = "HTTP/1.1"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof).decode())
        self.end_headers()
        while not select.select([self.connection], [], [], 0.5)[0]:  # until the browser leaves
            if (now := versions()) != before:
                before = now
                self.wfile.write(b"\x81\x06reload")

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        super().end_headers()


try:
    server = ThreadingHTTPServer(("127.0.0.1", 8000), Site)
except OSError as error:
    if error.errno != errno.EADDRINUSE:  # otherwise it runs already
        raise
else:
    os.chdir("site")
    if not os.fork():
        server.serve_forever()
