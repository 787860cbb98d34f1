"""The guest's end of the wire to the host: vsock if the VM has it, else a virtio-serial port."""

import os
import socket
import time
from collections.abc import Callable

from .system import kernel

VSOCK_PORT = 583  # below 1024, so that only root could ever bind it

_DEVICES = "/sys/bus/virtio/devices"
_VSOCK = b"0x0013"
_PORTS = "/sys/class/virtio-ports"


def has_vsock() -> bool:
    return any(kernel.read(f"{_DEVICES}/{name}/device").strip() == _VSOCK for name in os.listdir(_DEVICES))


def open_serial() -> int:
    """Wait for the host's port, which the kernel learns of some time after boot."""
    while True:
        for name in os.listdir(_PORTS):
            try:
                if kernel.read(f"{_PORTS}/{name}/name").strip() == b"sandfleet":
                    return os.open(f"/dev/{name}", os.O_RDWR | os.O_NONBLOCK)
            except FileNotFoundError:
                pass
        time.sleep(0.005)


def listen() -> socket.socket:
    """A snapshot ends every vsock connection, but no listener. So the host connects, and reconnects."""
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
    listener.listen()
    listener.setblocking(False)
    return listener


def answer(listener: socket.socket, attach: Callable[[int], None]) -> None:
    try:
        connection, (caller, _) = listener.accept()
    except OSError:
        return
    with connection:
        if caller == socket.VMADDR_CID_HOST:  # and not a command, through the guest's own loopback
            connection.setblocking(False)
            attach(connection.detach())
