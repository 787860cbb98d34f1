"""The gateway's sockets in a VM's namespace, which a flooding guest cannot use to keep the worker busy."""

import asyncio
import ctypes
import socket
import struct
from collections.abc import Callable, Container, Iterable
from contextlib import suppress

from ..namespace import GuestNetwork
from .name_service import LONGEST_QUERY

DNS_PORT = 53
ANYWHERE = "0.0.0.0"
_IP_PKTINFO, _SO_ATTACH_FILTER = 8, 26
_WINDOW = 0.1
_QUERIES, _ARRIVALS = 40, 100  # in one window; the kernel queues or drops the rest
_BUFFER = 512 * 1024

# Classic BPF, each as (operation, jump if true, jump if false, value). Only what they pass wakes the worker.
_SKIP_IP_HEADER, _KEEP, _DROP = (0xB1, 0, 0, 0), (0x06, 0, 0, 64), (0x06, 0, 0, 0)
_LOAD_TCP_FLAGS, _KEEP_SYN_RST_ACK = (0x50, 0, 0, 13), (0x54, 0, 0, 0x16)
_FILTERS = {
    # Of the flags SYN, RST and ACK, only SYN is set.
    socket.IPPROTO_TCP: [_SKIP_IP_HEADER, _LOAD_TCP_FLAGS, _KEEP_SYN_RST_ACK, (0x15, 0, 1, 2), _KEEP, _DROP],
    # It is not for the name service.
    socket.IPPROTO_UDP: [_SKIP_IP_HEADER, (0x48, 0, 0, 2), (0x15, 1, 0, DNS_PORT), _KEEP, _DROP],
}


class _ThrottledReader:
    """Calls `take` for each thing that arrives, up to `most` times in a window."""

    def __init__(self, sock: socket.socket, take: Callable[[], None], most: int) -> None:
        self.socket, self._take, self._most = sock, take, most
        self._loop = asyncio.get_running_loop()
        self._left, self._window_ends = 0, 0.0
        self._pause: asyncio.TimerHandle | None = None
        self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self.socket.fileno(), self._on_ready)

    def _on_ready(self) -> None:
        if self._loop.time() >= self._window_ends:
            self._left, self._window_ends = self._most, self._loop.time() + _WINDOW
        self._left -= 1
        with suppress(OSError):
            self._take()
        if self._left <= 0:
            self._loop.remove_reader(self.socket.fileno())
            self._pause = self._loop.call_at(self._window_ends, self._watch)

    def drain(self) -> None:
        with suppress(OSError):
            for _ in range(self._most):
                self._take()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()


class GuestSockets:
    def __init__(self, network: GuestNetwork) -> None:
        self._network = network
        self._readers: list[_ThrottledReader] = []
        self._listening: set[tuple[str, int]] = set()

    def answer_queries(self, answer: Callable[[bytes], bytes | None]) -> None:
        """At every address, so that a program with a name server of its own choice works too."""

        def take() -> None:
            query, [(level, kind, asked)], _, sender = sock.recvmsg(LONGEST_QUERY, socket.CMSG_SPACE(12))
            if reply := answer(query):
                sock.sendmsg([reply], [(level, kind, bytes(4) + asked[8:12] + bytes(4))], 0, sender)

        sock = self._open(socket.SOCK_DGRAM, 0, take, _QUERIES)
        sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        sock.bind((ANYWHERE, DNS_PORT))

    def watch_refusals(self, protocol: int, refused: Callable[[str, int], None]) -> None:
        """The kernel itself refuses what nothing listens for. A raw socket sees that it was tried."""

        def take() -> None:
            packet = sock.recv(64)
            at = (packet[0] & 15) * 4 + 2
            address, port = socket.inet_ntoa(packet[16:20]), int.from_bytes(packet[at : at + 2])
            if protocol != socket.IPPROTO_TCP or not self._listens(address, port):
                refused(address, port)

        sock = self._open(socket.SOCK_RAW, protocol, take, _ARRIVALS)
        steps = _FILTERS[protocol]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        sock.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program))
        )

    def listen(self, address: str, port: int, accepted: Callable[[socket.socket], None]) -> None:
        if self._listens(address, port):
            return
        sock = self._open(socket.SOCK_STREAM, 0, lambda: accepted(sock.accept()[0]), _ARRIVALS)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):  # `reset` sends from the same place
            sock.setsockopt(socket.SOL_SOCKET, option, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):  # the link is short, and the memory the host's
            sock.setsockopt(socket.SOL_SOCKET, option, _BUFFER)
        sock.bind((address, port))
        sock.listen(256)
        self._listening.add((address, port))

    def keep_listeners(self, wanted: Container[tuple[str, int]]) -> None:
        """Close the others."""
        for reader in [each for each in self._readers if each.socket.type == socket.SOCK_STREAM]:
            if (place := reader.socket.getsockname()) not in wanted:
                self._readers.remove(reader)
                self._listening.discard(place)
                reader.close()

    def reset(self, connections: Iterable[tuple[str, int, int]]) -> None:
        """End connections that a restored guest still has open, and on which it might wait for ever.

        It answers a SYN on such a connection with an ACK, and the kernel answers that with a reset.
        """
        for address, port, guest_port in connections:
            with suppress(OSError), self._network.socket(socket.AF_INET, socket.SOCK_STREAM) as sock:
                sock.setblocking(False)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                sock.bind((address, port))
                sock.connect((self._network.guest, guest_port))

    def drain(self) -> None:
        """Take what is waiting, so that a report has the guest's last tries too."""
        for reader in list(self._readers):  # a lookup adds listeners
            if reader.socket.type != socket.SOCK_STREAM:
                reader.drain()

    def close(self) -> None:
        while self._readers:
            self._readers.pop().close()

    def _listens(self, address: str, port: int) -> bool:
        return (address, port) in self._listening or (ANYWHERE, port) in self._listening

    def _open(self, kind: int, protocol: int, take: Callable[[], None], most: int) -> socket.socket:
        sock = self._network.socket(socket.AF_INET, kind, protocol)
        sock.setblocking(False)
        self._readers.append(_ThrottledReader(sock, take, most))
        return sock
