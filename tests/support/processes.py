"""Ports, deadlines and child processes for tests and benchmarks."""

import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

_port_claims = []


def scaled(seconds):
    """Stretch a deadline by SANDFLEET_DEADLINE_SCALE, for slow or busy hosts."""
    return seconds * float(os.environ.get("SANDFLEET_DEADLINE_SCALE", "1"))


def wait_until(predicate, what, timeout=30.0):
    """Return the predicate's first true value, or raise TimeoutError naming `what`."""
    deadline = time.monotonic() + scaled(timeout)
    pause = 0.005
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {scaled(timeout):g} s in vain for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def free_port():
    """Return a port that stays ours even while its server is down.

    It lies outside the range that the kernel gives to outgoing connections, and an abstract
    socket named after it keeps other test runs away until this process ends.
    """
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = range(10000, low) or range(high + 1, 65536) or range(1024, low)
    for port in random.SystemRandom().sample(ports, min(len(ports), 200)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0sandfleet-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("", port))
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            return port
    raise RuntimeError("Found no free port outside net.ipv4.ip_local_port_range.")


class Service:
    """A server in a child process, which can be stopped and started again on the same data."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "server.log"
        self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def pid(self):
        return self._process.pid

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self):
        """Start the server unless it runs, and wait until it answers."""
        if self.running:
            return self
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command(),
                cwd=self.folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._started, f"{type(self).__name__} to answer (see {self.log})", 60)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """End the server in good order."""
        if self.running:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)  # a test may have stalled it
            try:
                self._process.wait(scaled(30))
            finally:
                self.kill()

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _started(self):
        if not self.running:
            raise RuntimeError(f"{type(self).__name__} ended at start:\n{self.log.read_text()[-2000:]}")
        return self._answers()

    def _environment(self):
        return None

    def _command(self):
        raise NotImplementedError

    def _answers(self):
        raise NotImplementedError
