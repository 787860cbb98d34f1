"""The guest's end of its NIC. Every guest has the same addresses, since each has a network to itself."""

import contextlib
import fcntl
import os
import socket
import struct

from ..system import kernel

# From the range that is set aside for benchmarks, which no real host and few private networks use.
GATEWAY, GUEST = "198.18.0.1", "198.18.0.2"
GATEWAY_MAC, GUEST_MAC = "02:53:46:00:00:01", "02:53:46:00:00:02"
MTU = 65520

_NIC = "eth0"
_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_SIOCSIFMTU, _SIOCSIFHWADDR, _SIOCSARP = 0x8922, 0x8924, 0x8955
_IFF_UP = 1
_ETHERNET = 1
_COMPLETE_AND_PERMANENT = 6
_UP_BY_GATEWAY = 3


def has_nic() -> bool:
    return os.path.exists(f"/sys/class/net/{_NIC}")


def bring_up() -> None:
    with socket.socket() as control:
        switch_on(control, "lo")
        if has_nic():
            with contextlib.suppress(FileNotFoundError):
                kernel.write(f"/proc/sys/net/ipv6/conf/{_NIC}/disable_ipv6", b"1")
            configure(control, _NIC, GUEST, "255.255.255.252", GUEST_MAC)
            pin_neighbour(control, _NIC, GATEWAY, GATEWAY_MAC)
            anywhere = _address("0.0.0.0")
            route = struct.pack("8x16s16s16sH62x", anywhere, _address(GATEWAY), anywhere, _UP_BY_GATEWAY)
            fcntl.ioctl(control, _SIOCADDRT, route)


def switch_on(control: socket.socket, device: str) -> None:
    _set(control, device, _SIOCSIFFLAGS, struct.pack("H", _IFF_UP))


def configure(control: socket.socket, device: str, address: str, mask: str, mac: str) -> None:
    _set(control, device, _SIOCSIFHWADDR, _hardware(mac))
    _set(control, device, _SIOCSIFMTU, struct.pack("i", MTU))
    _set(control, device, _SIOCSIFADDR, _address(address))
    _set(control, device, _SIOCSIFNETMASK, _address(mask))
    switch_on(control, device)


def pin_neighbour(control: socket.socket, device: str, address: str, mac: str) -> None:
    """With that, no clone's first packet waits for ARP."""
    entry = (_address(address), _hardware(mac), _COMPLETE_AND_PERMANENT, device.encode())
    fcntl.ioctl(control, _SIOCSARP, struct.pack("16s16si16x16s", *entry))


def _set(control: socket.socket, device: str, request: int, value: bytes) -> None:
    fcntl.ioctl(control, request, struct.pack("16s24s", device.encode(), value))


def _address(text: str) -> bytes:
    return struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(text))


def _hardware(mac: str) -> bytes:
    return struct.pack("H6s", _ETHERNET, bytes.fromhex(mac.replace(":", "")))
