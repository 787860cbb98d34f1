"""Visit preview URLs and artifact links. Whatever their host name is, the connection goes to 127.0.0.1."""

import socket
import ssl
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.processes import scaled

GUEST_APP = Path(__file__).with_name("guest_app.py")


class _ToLoopback(httpx.HTTPTransport):
    def __init__(self, port):
        super().__init__(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self._port = port

    def handle_request(self, request):
        url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port or request.url.port)
        sent = httpx.Request(
            request.method, url, headers=request.headers, stream=request.stream, extensions=request.extensions
        )
        return super().handle_request(sent)


def visitor(port=None):
    """With `port`, it stands for a proxy that ends TLS and passes requests on to that port."""
    return httpx.Client(transport=_ToLoopback(port), timeout=scaled(60), trust_env=False)


def start_app(box, *ports):
    box.write("/tmp/guest_app.py", GUEST_APP.read_text())
    started = box.exec(f"python3 /tmp/guest_app.py {' '.join(map(str, ports))} >/dev/null 2>&1")
    assert started.exit_code == 0


@contextmanager
def websocket(url, port=None, **headers):
    """A socket after its handshake, and the status of that."""
    url = httpx.URL(url)
    fields = {"host": url.netloc.decode(), "connection": "Upgrade", "upgrade": "websocket", **headers}
    fields |= {"sec-websocket-key": "dGhlIHNhbXBsZSBub25jZQ==", "sec-websocket-version": "13"}
    with socket.create_connection(("127.0.0.1", port or url.port), scaled(60)) as connection:
        lines = ["GET /socket HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode())
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += (byte := connection.recv(1))
            assert byte, head
        yield connection, int(head.split()[1])


def echoed(connection, data):
    connection.sendall(data)
    back = b""
    while len(back) < len(data) and (more := connection.recv(1 << 16)):
        back += more
    return back == data


def has_ended(connection):
    """Waits for that, and fails at the socket's timeout."""
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True
