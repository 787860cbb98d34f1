"""What the tests of the command line and the embedded fleet share."""

import subprocess
from contextlib import contextmanager

from tests.support.cluster import SANDFLEET, processes_in

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
EMULATION = "jobs run under emulation"


def notices(done):
    """The lines of standard error, less the one that a starting fleet prints on a host without KVM."""
    return [line for line in done.stderr.decode().splitlines() if EMULATION not in line]


def assert_one_message(done, *causes):
    assert len(notices(done)) == 1, done.stderr.decode()
    (message,) = notices(done)
    assert message.startswith("sandfleet: ")
    assert all(cause in message for cause in causes), message
    assert (done.returncode, done.stdout) == (125, b"")


@contextmanager
def running(embedded, *arguments):
    """The command line as a live process, with pipes for its output."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*SANDFLEET, *arguments], env=embedded.env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def pids_of(embedded, part):
    """`part` is `supervisor`, `redis`, `server` or `worker`."""
    marks = {"supervisor": ".embedded.supervisor ", "redis": "redis-server "}
    mark = marks.get(part, f"-m sandfleet_cli {part} ")
    return {pid for pid, argv in processes_in(embedded.home).items() if mark in argv}
