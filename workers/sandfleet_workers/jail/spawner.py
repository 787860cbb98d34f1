"""The worker's end of the spawner. One serves the whole process, and ends when that does."""

import atexit
import errno
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

from sandfleet_workers.jail import spawner_main


class _Spawner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._link: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def spawn(self, request: Mapping[str, object], fds: Mapping[int | str, int]) -> tuple[int, int]:
        """Return the new child's process id and user. Blocks for about a millisecond."""
        message = json.dumps({**request, "fds": list(fds)}).encode()
        if len(message) > spawner_main.MAX_REQUEST:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
        with self._lock:
            if self._link and self._link[0].poll() is not None:
                self.close()
            _, connection = self._link = self._link or _start()
            try:
                socket.send_fds(connection, [message], list(fds.values()))
                answer = json.loads(connection.recv(256))
            except (ConnectionError, ValueError):
                self.close()
                raise OSError(errno.EPIPE, "the process that starts jailed programs has ended") from None
        if "errno" in answer:
            raise OSError(answer["errno"], f"no namespaces can be made ({os.strerror(answer['errno'])})")
        return answer["pid"], answer["user"]

    def close(self) -> None:
        if self._link:
            (process, connection), self._link = self._link, None
            connection.close()
            process.kill()
            process.wait()


def _start() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        utf8 = f"utf8={sys.getfilesystemencoding() == 'utf-8':d}"
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", utf8, spawner_main.__file__],
            cwd="/",
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        return process, ours.dup()


_spawner = _Spawner()
atexit.register(_spawner.close)
spawn = _spawner.spawn
