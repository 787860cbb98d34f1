"""A TCP relay on loopback, which stands for a network that fails or is slow."""

import socket
import threading
import time
from contextlib import suppress

_CATCH_UP = 0.02  # seconds of unused capacity that may be spent at once, as a sleep always overruns


class Direction:
    """Counts the bytes that all connections carry one way, and holds them to `rate` bytes a second."""

    def __init__(self, rate):
        self.bytes, self._rate, self._free_at, self._lock = 0, rate, 0.0, threading.Lock()

    def carry(self, size):
        with self._lock:
            self.bytes += size
            if not self._rate:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _CATCH_UP) + size / self._rate
            delay = self._free_at - now
        time.sleep(max(delay, 0))


class Relay:
    def __init__(self, port, *, record=False, rate=None):
        self.requests, self.replies = Direction(rate), Direction(rate)
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._connected = threading.Event()
        self._connected.set()
        self._doomed = None
        self.lost = []
        self.recorded = bytearray() if record else None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.connect()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        """Nothing passes, and neither side is told."""
        self._connected.clear()

    def connect(self):
        self._connected.set()

    def lose_reply(self, start):
        """Hang up instead of passing on the next bytes that begin like this."""
        self._doomed = start

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pump, args=[far, near, self.replies], daemon=True)
            back.start()
            self._pump(near, far, self.requests)
            back.join()

    def _pump(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(65536):
                self._connected.wait()
                if self._doomed and data.startswith(self._doomed):
                    self._doomed = None
                    self.lost.append(data)
                    break
                if self.recorded is not None:
                    self.recorded += data
                direction.carry(len(data))
                sink.sendall(data)
        self._connected.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
