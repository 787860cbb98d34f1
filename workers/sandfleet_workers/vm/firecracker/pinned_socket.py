"""Reaches the sockets on which a Firecracker listens."""

import errno
import os
import socket
import stat


class PinnedSocket:
    """A listening socket, pinned before the guest first runs.

    Its folder belongs to the VMM. A compromised one could put a link in its place, and have the worker
    connect to any socket of the host.
    """

    def __init__(self, pid: int, name: str) -> None:
        self._inode = os.open(f"/proc/{pid}/cwd/{name}", os.O_PATH | os.O_NOFOLLOW)
        if not stat.S_ISSOCK(os.fstat(self._inode).st_mode):
            self.close()
            raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK), name)

    def connect(self) -> socket.socket:
        """Never waits: the kernel accepts for the VMM, even a stopped one."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(f"/proc/self/fd/{self._inode}")
        except OSError:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        os.close(self._inode)
