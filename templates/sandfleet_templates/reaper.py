"""Runs the command in its arguments, and ends all of its processes once standard input closes.

A script, started by `process.run`. The caller holds the other end of that pipe, so the kernel closes
it however the caller dies. The parent-death signal would not do: it follows the spawning thread,
and reaches no grandchild.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 20  # mmdebstrap removes its tree on SIGTERM


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def end_with_caller(group: int) -> None:
    os.read(0, 1)
    signal_group(group, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    signal_group(group, signal.SIGKILL)


def main(argv: list[str]) -> int:
    # The group's leader is reaped last, so that the group's id cannot pass to another process.
    leader = subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE, process_group=0)
    try:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, process_group=leader.pid)
    except OSError as error:
        print(f"cannot start {argv[0]}: {error.strerror}", file=sys.stderr)
        return 126
    threading.Thread(target=end_with_caller, args=[leader.pid], daemon=True).start()
    code = child.wait()
    signal_group(leader.pid, signal.SIGKILL)
    leader.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
