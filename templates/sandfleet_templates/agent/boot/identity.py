"""The files that tell one machine from another. They are in memory, so naming a clone needs no disk."""

import contextlib
import os
import socket
from collections.abc import Callable

from .init_layer import InitLayer

OWN_ADDRESS = "127.0.1.1"  # of the host name, as in Debian

_FIRST_NAME = b"sandfleet"  # what a template's services see when they start
_MAX_NAMES = 16
_MAX_HOSTS = 1 << 20  # taken from the image
_MAX_READ = 2 * _MAX_HOSTS
# As in Ubuntu, localhost is 127.0.0.1 alone. Given both, a server such as Node's would bind only ::1.
_STANDARD_HOSTS = b"""\
127.0.0.1\tlocalhost
::1\tip6-localhost ip6-loopback
fe00::\tip6-localnet
ff00::\tip6-mcastprefix
ff02::1\tip6-allnodes
ff02::2\tip6-allrouters
"""


def initial_hosts(own: bytes) -> bytes:
    """The standard entries, and then those of the image's `own` file that name anything else."""
    standard, hosts = set(_STANDARD_HOSTS.split()), [renamed_hosts(b"", _FIRST_NAME)]
    for line in own.splitlines():
        words = line.partition(b"#")[0].split()
        if names := [name for name in words[1:] if name not in standard]:
            hosts.append(b"%s\t%s\n" % (words[0], b" ".join(names)))
    return b"".join(hosts)


def renamed_hosts(hosts: bytes, name: bytes) -> bytes:
    """The latest names before it still resolve, since running programs remember them."""
    start = OWN_ADDRESS.encode() + b"\t"
    before, found, rest = (b"\n" + (hosts or _STANDARD_HOSTS)).partition(b"\n" + start)
    line, _, after = rest.partition(b"\n")
    names = list(dict.fromkeys([name, *line.partition(b"#")[0].split()]))
    generated = [each for each in names if each.startswith(_FIRST_NAME + b"-")]
    kept = [each for each in names if each not in generated[_MAX_NAMES:]]
    before = before if found else before.rstrip(b"\n")
    return (b"%s\n%s%s\n%s" % (before, start, b" ".join(kept), after))[1:]


class GuestIdentity:
    def __init__(self, layer: InitLayer, image: str, etc: str) -> None:
        own = f"{image}{etc}/hosts"
        hosts = initial_hosts(_read(own) if os.path.isfile(own) and not os.path.islink(own) else b"")
        hosts = hosts[: hosts.rindex(b"\n", 0, _MAX_HOSTS) + 1]
        self._hosts = layer.add_file(f"{etc}/hosts", hosts)
        self._hostname = layer.add_file(f"{etc}/hostname", _FIRST_NAME + b"\n")
        self.machine_id = os.memfd_create("machine-id")  # unless a file is mounted for it
        socket.sethostname(_FIRST_NAME.decode())

    def rename(self, name: bytes, machine_id: bytes) -> None:
        _update("/etc/hostname", self._hostname, lambda _: name + b"\n")
        _update("/etc/hosts", self._hosts, lambda hosts: renamed_hosts(hosts, name))
        socket.sethostname(name.decode())
        _overwrite(self.machine_id, machine_id + b"\n")


def _update(path: str, in_layer: int, change: Callable[[bytes], bytes]) -> None:
    """Change the layer's file. If a command has replaced that with its own, change the command's."""
    with contextlib.suppress(OSError):  # a command may have put anything there, or filled the disk
        if len(old := _read(path)) == _MAX_READ:
            return
        _overwrite(in_layer, content := change(old))
        if _read(path) != content:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
            try:
                _overwrite(fd, content)
            finally:
                os.close(fd)


def _overwrite(fd: int, content: bytes) -> None:
    os.ftruncate(fd, os.pwrite(fd, content, 0))


def _read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return b""
    try:
        return os.read(fd, min(os.fstat(fd).st_size, _MAX_READ))
    finally:
        os.close(fd)
