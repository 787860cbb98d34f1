"""A VM's own network: a namespace that holds a loopback and one tap, and has no uplink.

Every IPv4 address but the guest's is local there. So the guest reaches the sockets that the worker makes
inside, at whatever address it dials, and all else is refused at once. The namespace has no name: it lasts
as long as its descriptors and sockets do, even if the worker is killed.
"""

import contextlib
import errno
import fcntl
import io
import os
import socket as sockets
import struct
from collections.abc import Iterator

from sandfleet_templates.agent.boot import network
from sandfleet_templates.agent.system import kernel

TAP = "tap0"

_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # Ethernet frames, with virtio's header in place of the tap's own
_SETTINGS = {
    "ipv6/conf/default/disable_ipv6": b"1",
    "ipv6/conf/lo/disable_ipv6": b"1",
    "ipv4/icmp_ratemask": b"0",  # or only the first few datagrams to a closed port would be refused
    "ipv4/icmp_echo_ignore_all": b"1",  # or every address in the world would seem to answer a ping
    # A new namespace inherits these from the host. Either would let the guest pass for the loopback.
    **{
        f"ipv4/conf/{devices}/{name}": b"0"
        for devices in ("all", "default")
        for name in ("route_localnet", "accept_local")
    },
}
_RTM_NEWROUTE, _CREATE_AND_ANSWER = 24, 0x405
_LOCAL_TABLE, _STATIC = 255, 4
_UNICAST_ON_LINK, _LOCAL_ON_HOST = (253, 1), (254, 2)  # a route's scope and type
_RTA_DST, _RTA_OIF = 1, 4


class GuestNetwork:
    """Making one blocks for a few milliseconds, and closing it for some more."""

    gateway = network.GATEWAY
    guest = network.GUEST

    def __init__(self) -> None:
        with contextlib.ExitStack() as stack, _returning_to_own_namespace():
            kernel.unshare(kernel.CLONE_NEWNET)
            self.namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
            stack.callback(os.close, self.namespace)
            for name, value in _SETTINGS.items():
                with contextlib.suppress(OSError):  # a kernel without IPv6, or a container's read-only /proc
                    kernel.write(f"/proc/sys/net/{name}", value)
            self._tap = stack.enter_context(io.FileIO(os.open(_TUN, os.O_RDWR | os.O_NONBLOCK)))
            self.tap = self._tap.fileno()
            fcntl.ioctl(self.tap, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _TAP_FLAGS))
            _configure_devices()
            self._descriptors = stack.pop_all()
        self._gone = False

    def give_tap_to(self, user: int) -> None:
        """For a VMM that opens it by name. It then lasts as long as the namespace. Blocks."""
        fcntl.ioctl(self._tap, _TUNSETOWNER, user)
        fcntl.ioctl(self._tap, _TUNSETPERSIST, 1)
        self._tap.close()

    def socket(self, family: int, type: int, proto: int = 0) -> sockets.socket:
        """A socket inside the namespace, which the caller must close. Takes microseconds."""
        if self._gone:
            raise OSError(errno.ENETDOWN, "the VM and its network are gone")
        with _returning_to_own_namespace():
            kernel.setns(self.namespace)
            return sockets.socket(family, type, proto)

    def disconnect(self) -> None:
        """Refuse further sockets. Call it on their thread before `close` runs on another."""
        self._gone = True

    def close(self) -> None:
        self.disconnect()
        self._descriptors.close()


def tap_traffic(pid: int) -> tuple[int, int]:
    """The bytes that have come from the guest and gone to it, in the namespace of this process."""
    with open(f"/proc/{pid}/net/dev") as devices:
        counts = devices.read().partition(f"{TAP}:")[2].split()
    return (int(counts[0]), int(counts[8])) if counts else (0, 0)


def network_obstacle() -> str | None:
    """Why guests can have no NIC here. Blocks."""
    try:
        GuestNetwork().close()
    except OSError as error:
        if os.geteuid():
            return "only root can make a guest's network; run the worker as root"
        if error.filename == _TUN:
            return f"{_TUN} does not open ({error.strerror}); load the module tun, or pass the device in"
        return (
            f"a network namespace with a tap cannot be made ({error.strerror}); "
            "give the worker CAP_SYS_ADMIN and CAP_NET_ADMIN"
        )
    return None


@contextlib.contextmanager
def _returning_to_own_namespace() -> Iterator[None]:
    """Bring this thread back to its namespace afterwards. Other threads never leave theirs."""
    own = os.open(_OWN_NAMESPACE, os.O_RDONLY)
    try:
        kernel.setns(own)  # where there is no way back, fail before leaving
        try:
            yield
        finally:
            kernel.setns(own)
    finally:
        os.close(own)


def _configure_devices() -> None:
    with sockets.socket() as control, sockets.socket(sockets.AF_NETLINK, sockets.SOCK_RAW) as routes:
        network.switch_on(control, "lo")
        network.configure(control, TAP, network.GATEWAY, "255.255.255.255", network.GATEWAY_MAC)
        _add_route(routes, network.GUEST, 32, _UNICAST_ON_LINK, TAP)
        _add_route(routes, "0.0.0.0", 0, _LOCAL_ON_HOST, "lo")
        network.pin_neighbour(control, TAP, network.GUEST, network.GUEST_MAC)


def _add_route(routes: sockets.socket, address: str, prefix: int, kind: tuple[int, int], device: str) -> None:
    body = struct.pack("8B4x", sockets.AF_INET, prefix, 0, 0, _LOCAL_TABLE, _STATIC, *kind)
    body += struct.pack("HH4s", 8, _RTA_DST, sockets.inet_aton(address))
    body += struct.pack("HHI", 8, _RTA_OIF, sockets.if_nametoindex(device))
    routes.send(struct.pack("IHH8x", 16 + len(body), _RTM_NEWROUTE, _CREATE_AND_ANSWER) + body)
    if code := -struct.unpack_from("i", routes.recv(4096), 16)[0]:
        raise OSError(code, os.strerror(code))
